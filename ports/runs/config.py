"""A run's settings: flags over a config file over the model's recipe."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from ports.errors import PortsError, listed
from ports.frameworks.trainer import Preprocessing, Setup
from ports.runs.data import NAMED
from ports.runs.recipes import DEFAULT_MODEL, RECIPES, Recipe

FORMAT = 1
MODEL_SETTINGS = {"image_size", "filters_1", "filters_2", "kernel_size_1", "kernel_size_2"}
# The settings that leave the training itself as it was. Data may move: its fingerprint is checked.
CHANGEABLE_ON_RESUME = {
    "epochs",
    "device",
    "data",
    "data_dir",
    "eval_batch_size",
    "checkpoint_interval",
    "log_interval",
}
MAX_LAYER_INPUTS = 2_000_000  # times 128 units is 1 GB of weights; one ONNX file holds 2

Count = Annotated[int, Field(ge=1, le=10**9)]
Size = Annotated[int, Field(ge=1, le=1024)]


class RunConfig(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    framework: Literal["torch", "keras"]
    model: str = DEFAULT_MODEL
    data: str = "sample"
    data_dir: Path | None = None
    epochs: Count
    batch_size: Count
    eval_batch_size: Count = 256
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    loader: Literal["cached", "stock"] = "cached"
    checkpoint_interval: Count = 1
    log_interval: Count = 100
    image_size: Size
    filters_1: Size
    filters_2: Size
    kernel_size_1: Size
    kernel_size_2: Size

    # Paths are stored absolute, so that a run can be resumed and evaluated from anywhere.
    @field_validator("data")
    @classmethod
    def _locate_data(cls, data: str) -> str:
        return data if data in NAMED else str(Path(data).expanduser().resolve())

    @field_validator("data_dir")
    @classmethod
    def _locate_data_dir(cls, folder: Path | None) -> Path | None:
        return folder and folder.expanduser().resolve()

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        side = self.image_size
        for number, kernel in enumerate((self.kernel_size_1, self.kernel_size_2), start=1):
            pooled = (side if self.recipe.padded else side - kernel + 1) // 2
            if pooled < 1 or kernel > side:
                raise ValueError(
                    f"kernel_size_{number} = {kernel} is too large: with image_size "
                    f"{self.image_size}, conv {number} and its 2x2 pool get a {side}x{side} input"
                )
            side = pooled
        widest = max(self.filters_2 * side**2, self.filters_1 * self.kernel_size_2**2)
        if widest > MAX_LAYER_INPUTS:
            raise ValueError(
                f"a layer would sum {widest:,} inputs, and the limit is {MAX_LAYER_INPUTS:,}: "
                "lower image_size or the filter counts"
            )
        return self

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.model]

    @property
    def preprocessing(self) -> Preprocessing:
        recipe = self.recipe
        return Preprocessing(
            self.image_size, recipe.channels, recipe.resize, recipe.mean, recipe.std
        )

    def fixed_settings(self) -> dict[str, Any]:
        return self.model_dump(exclude=CHANGEABLE_ON_RESUME)

    def setup(self, num_classes: int) -> Setup:
        return Setup(
            model=self.model,
            settings={"num_classes": num_classes, **self.model_dump(include=MODEL_SETTINGS)},
            preprocessing=self.preprocessing,
            augmentation=self.recipe.augmentation,
            optimizer=self.recipe.optimizer,
            lr=self.lr,
            device=self.device,
            log_interval=self.log_interval,
        )


class Destination(BaseModel, extra="forbid"):
    """Where a run goes. These can be set like its config, but are no part of it."""

    out: Path | None = None
    resume: bool = False
    force: bool = False
    track: list[Literal["wandb", "tensorboard"]] = []

    @field_validator("track", mode="before")
    @classmethod
    def _one_or_many(cls, track: object) -> object:
        return [track] if isinstance(track, str) else track


class Record(BaseModel, extra="forbid"):
    """What a run's `config.yaml` holds beside its config."""

    format: int = FORMAT
    class_names: list[str]
    data_fingerprint: str
    versions: dict[str, str]


Schema = TypeVar("Schema", bound=BaseModel)


def validated(schema: type[Schema], values: Mapping[str, Any]) -> Schema:
    """`schema`, filled from those of `values` that belong to it."""
    own = {key: v for key, v in values.items() if key in schema.model_fields and v is not None}
    try:
        return schema.model_validate(own)
    except ValidationError as error:
        problems = [_describe(problem) for problem in error.errors()]
        raise PortsError("These settings cannot be used:", *listed(problems)) from error


def _describe(problem: Mapping[str, Any]) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    key, value = problem["loc"][0], problem["input"]
    shown = f" = {value}" if isinstance(value, str | int | float) else ""
    return f"{key}{shown}: {problem['msg']}"


def refuse_unknown_keys(values: Mapping[str, Any]) -> None:
    known = [*RunConfig.model_fields, *Destination.model_fields]
    # A run's own config.yaml may be given again, to repeat it.
    allowed = [*known, *Record.model_fields] if "format" in values else known
    if problems := [with_suggestion(key, known) for key in values if key not in allowed]:
        raise PortsError("Unknown settings:", *listed(problems), f"Known: {', '.join(known)}.")


def with_suggestion(key: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches("lr" if key == "learning_rate" else key, known, 1)
    return f"{key} (did you mean {close[0]}?)" if close else key


def resolve(values: Mapping[str, Any]) -> RunConfig:
    """The config that `values` ask for, with the recipe's defaults where they are silent."""
    given = {key: value for key, value in values.items() if value is not None}
    if "framework" not in given:
        raise PortsError("Choose a framework: --framework torch or --framework keras.")
    model = given.get("model", DEFAULT_MODEL)
    if not isinstance(model, str) or model not in RECIPES:
        shown = f" {model}" if isinstance(model, str) else ""
        raise PortsError(f"Unknown model{shown}. Choose from {', '.join(RECIPES)}.")
    return validated(RunConfig, RECIPES[model].defaults | given)
