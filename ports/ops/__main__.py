"""`python -m ports.ops > docs/ops.md` lists what has a reader, from the registry."""

from ports.ops import FAMILIES
from ports.ops.complex_torch import SUFFIX
from ports.ops.registry import READERS, TORCH_READERS

# Steps that the tracer makes up, which no model calls.
TRACERS_OWN = {"dropping", "registered", "begin_loop", "end_loop", "fill_turns", "join_turns"}
TRACERS_OWN |= {"cached", "past_length", "token_positions"}
PAGE = """\
# Layers and functions with a counterpart

These are written as the other framework's own layer or function, or as a small helper. Much else is
[traced through or decomposed](support.md) into them. An option that has no exact port is refused by
name, even where its layer is listed. `python -m ports.ops` writes this page from the registry.

## From Keras

| family | layers | TensorFlow ops |
|---|---|---|
{keras}

## From PyTorch

In-place forms, tensor methods and operators count as the function.

| family | functions |
|---|---|
{torch}
"""


def page() -> str:
    keras, torch = [], []
    for title, family in FAMILIES.items():
        files = {module.__name__ for module in family}
        kinds = sorted(kind for kind, read in READERS.items() if read.function.__module__ in files)
        layers = ", ".join(kind for kind in kinds if kind[0].isupper())
        ops = ", ".join(kind.removeprefix("tf.") for kind in kinds if kind.startswith("tf."))
        if layers or ops:
            keras.append(f"| {title} | {layers} | {ops} |")
        names = {name for name, read in TORCH_READERS.items() if read.__module__ in files}
        public = {name.removesuffix(SUFFIX) for name in names - TRACERS_OWN if name[0] != "_"}
        if functions := ", ".join(f"`{name}`" for name in sorted(public)):
            torch.append(f"| {title} | {functions} |")
    return PAGE.format(keras="\n".join(keras), torch="\n".join(torch))


if __name__ == "__main__":
    print(page(), end="")
