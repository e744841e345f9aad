"""The flags that the commands on the user's own models share."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ports.errors import PortsError, explained

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A Keras file, a SavedModel, a run or converted folder, or file.py:name.",
    ),
]
Weights = Annotated[Path | None, Option(help="The model's weights.")]
Args = Annotated[str | None, Option(help="For file.py:name, its arguments as JSON.")]
InputShape = Annotated[
    list[str] | None,
    Option(help="Such as 3,224,224 or ?,16:int64, without the batch. One for each input."),
]
Example = Annotated[
    Path | None, Option(help="Real inputs to check on: .npy, .npz, or .txt (a text a line).")
]
CustomObjects = Annotated[
    Path | None, Option(help="A .py file of custom Keras layers, Lambda replacements and ports.")
]
Map = Annotated[Path | None, Option("--map", help='JSON like {"keras_layer": "torch.module"}.')]
Logits = Annotated[
    bool, Option("--logits", help="Compare before a final softmax or sigmoid that one model lacks.")
]
Optimizer = Annotated[
    str | None, Option(help="For PyTorch: file.py:name, a function of the model.")
]
Loss = Annotated[str | None, Option(help="For PyTorch: file.py:name, of outputs and targets.")]
OptimizerState = Annotated[Path | None, Option(help="A file with the optimizer's state dict.")]
Scheduler = Annotated[str | None, Option(help="file.py:name, a function of the optimizer.")]
StepsPerEpoch = Annotated[int, Option(min=1, help="Batches to each step of the scheduler.")]
Clip = Annotated[str | None, Option(help="file.py:name, which clips the model's gradients.")]
ClassWeight = Annotated[str | None, Option(help='For Keras: as in fit, like {"0": 1, "1": 5}.')]
Targets = Annotated[Path | None, Option(help="A .npy file of targets, for a loss of your own.")]
Trust = Annotated[bool, Option("--trust", help="Allow a file that carries code.")]
Force = Annotated[bool, Option("--force", help="Replace what exists.")]


@dataclass(frozen=True)
class ModelFlags:
    """How to open one model, and what it takes."""

    weights: Weights = None
    args: Args = None
    input_shape: InputShape = None
    example: Example = None
    custom_objects: CustomObjects = None

    def keywords(self) -> dict[str, Any]:
        """As the library takes them."""
        return asdict(self) | {"args": _parsed(self.args)}


@dataclass(frozen=True)
class PairFlags:
    """The same for two models."""

    keras_weights: Weights = None
    torch_weights: Weights = None
    keras_args: Args = None
    torch_args: Args = None
    input_shape: InputShape = None
    example: Example = None
    custom_objects: CustomObjects = None
    mapping: Map = None

    def keywords(self) -> dict[str, Any]:
        parsed = {"keras_args": _parsed(self.keras_args), "torch_args": _parsed(self.torch_args)}
        return asdict(self) | parsed


@dataclass(frozen=True)
class SetupFlags:
    """What a model's file does not hold of its training."""

    optimizer: Optimizer = None
    loss: Loss = None
    optimizer_state: OptimizerState = None
    scheduler: Scheduler = None
    steps_per_epoch: StepsPerEpoch = 1
    clip: Clip = None
    class_weight: ClassWeight = None
    targets: Targets = None


@dataclass(frozen=True)
class ReportFiles:
    json_file: Annotated[Path | None, Option("--json", help="Write the report here.")] = None
    html: Annotated[Path | None, Option(help="Write the report as a page.")] = None


def _parsed(args: str | None) -> dict[str, Any] | None:
    if not args:
        return None
    with explained("--args is not JSON"):
        parsed = json.loads(args)
    if not isinstance(parsed, dict):
        raise PortsError("""--args must be a JSON object, such as '{"classes": 4}'.""")
    return parsed
