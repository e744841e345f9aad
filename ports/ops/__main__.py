"""`python -m ports.ops > docs/support.md` writes the support table from the registry."""

from ports.ops import FAMILIES
from ports.ops.registry import READERS, TORCH_READERS

PAGE = """\
# What is supported

`python -m ports.ops` writes this page from the converter's registry. An option that has no exact
port is refused by name, even where its layer is listed.

## From Keras

A layer that is not listed is traced through, and converts if it is made of listed layers and ops.
That covers merges, reshapes, padding and cropping, global pools, `EinsumDense`, `Rescaling`,
`Normalization`, `Resizing`, `TimeDistributed`, masking, `keras.ops` nodes and custom layers.

| family | layers | TensorFlow ops |
|---|---|---|
{keras}

## From PyTorch

A module converts if the functions and tensor methods that it calls are listed, or are written in
Python from listed ones, as `F.normalize` is. In-place forms and operators count as the function.

| family | functions |
|---|---|
{torch}
"""


def page() -> str:
    keras, torch = [], []
    for family in FAMILIES:
        title = family.__name__.rpartition(".")[2]
        own = sorted(k for k, r in READERS.items() if r.function.__module__ == family.__name__)
        layers = ", ".join(kind for kind in own if kind[0].isupper())
        ops = ", ".join(kind[3:] for kind in own if kind.startswith("tf."))
        if layers or ops:
            keras.append(f"| {title} | {layers} | {ops} |")
        names = (name for name, read in TORCH_READERS.items() if read.__module__ == family.__name__)
        functions = ", ".join(f"`{name}`" for name in sorted(names)).replace(
            "`dropping`", "stochastic depth"
        )
        if functions:
            torch.append(f"| {title} | {functions} |")
    return PAGE.format(keras="\n".join(keras), torch="\n".join(torch))


if __name__ == "__main__":
    print(page(), end="")
