"""A sweep file, in W&B's format."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    FiniteFloat,
    ValidationError,
    field_validator,
    model_validator,
)

from ports.errors import PortsError, listed
from ports.runs.config import Count, RunConfig, with_suggestion
from ports.runs.folder import METRICS
from ports.runs.sweeps.folder import Goal
from ports.runs.sweeps.parameters import Choice, Parameter, Range, Value
from ports.runs.yaml_file import read_mapping

MAX_TRIALS = 10_000
DEFAULT_TRIALS = 20  # W&B would go on for ever
UNUSED = ("program", "command", "project", "entity")  # these are for W&B's own agent
LOCAL = ("data", "data_dir", "device")  # may differ between workers: the data is checked by content


class Metric(BaseModel, extra="forbid"):
    name: str = "val_loss"
    goal: Goal | None = None
    target: FiniteFloat | None = None

    @field_validator("name")
    @classmethod
    def _recorded(cls, name: str) -> str:
        if name not in METRICS:
            raise ValueError(f"a run records only {', '.join(METRICS)}")
        return name

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.name.endswith("accuracy") and not 0 <= (self.target or 0) <= 1:
            raise ValueError("accuracy runs from 0 to 1, and so must its target")
        return self

    @property
    def direction(self) -> Goal:
        return self.goal or ("maximize" if self.name.endswith("accuracy") else "minimize")

    def reached(self, value: float) -> bool:
        if self.target is None:
            return False
        return value >= self.target if self.direction == "maximize" else value <= self.target


class EarlyTerminate(BaseModel, extra="forbid"):
    type: Literal["hyperband"]
    min_iter: Count | None = None
    max_iter: Count | None = None
    s: Annotated[int, Field(ge=1, le=30)] | None = None
    eta: Annotated[int, Field(ge=2, le=1000)] = 3

    @model_validator(mode="after")
    def _has_a_start(self) -> Self:
        if not (self.min_iter or (self.max_iter and self.s)):
            raise ValueError("give `min_iter`, or `max_iter` and `s`")
        return self

    @property
    def first_epoch(self) -> int:
        return self.min_iter or max(1, (self.max_iter or 0) // self.eta ** (self.s or 0))


class SweepFile(BaseModel, extra="forbid"):
    name: Annotated[str, Field(max_length=200)] | None = None
    description: str | None = None
    method: Literal["grid", "random", "bayes"]
    metric: Metric = Metric()
    parameters: dict[str, Parameter]
    early_terminate: EarlyTerminate | None = None
    run_cap: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None


@dataclass(frozen=True)
class Plan:
    file: SweepFile
    name: str
    fixed: dict[str, Value]
    swept: dict[str, Choice | Range]

    @property
    def trials(self) -> int:
        if self.file.method != "grid":
            return self.file.run_cap or DEFAULT_TRIALS
        size = math.prod(len(self.values(name)) for name in self.swept)
        return min(size, self.file.run_cap or size)

    def values(self, name: str) -> tuple[Value, ...]:
        """The values that the file lists for a setting."""
        space = self.swept.get(name)
        if isinstance(space, Choice):
            return space.values
        return (self.fixed[name],) if name in self.fixed else ()

    def grid_point(self, index: int) -> dict[str, Value]:
        """The last setting changes fastest."""
        point = {}
        for name in reversed(self.swept):
            index, position = divmod(index, len(self.values(name)))
            point[name] = self.values(name)[position]
        return point

    def definition(self) -> dict[str, Any]:
        """What every worker of one study must agree on."""
        pruning = self.file.early_terminate
        return {
            "method": self.file.method,
            "metric": [self.file.metric.name, self.file.metric.direction],
            "early_terminate": pruning and pruning.model_dump(),
            "the swept settings, or their order": list(self.swept),
            **{name: value for name, value in self.fixed.items() if name not in LOCAL},
            **{name: asdict(space) for name, space in self.swept.items()},
        }


def read_plan(path: Path, flags: Mapping[str, Value], say: Callable[[str], None]) -> Plan:
    """The sweep in the file, with the settings in `flags` fixed."""
    content = read_mapping(path)
    try:
        file = SweepFile.model_validate({k: v for k, v in content.items() if k not in UNUSED})
    except ValidationError as error:
        raise _refusal(path, [_describe(problem) for problem in error.errors()]) from error

    spaces, problems = {}, []
    known = RunConfig.model_fields
    for name, parameter in file.parameters.items():
        try:
            if name not in known:
                raise ValueError(f"not a run setting. They are {', '.join(known)}")
            space = parameter.space(name)
            on_grid = file.method == "grid"
            spaces[name] = space.listed() if on_grid and isinstance(space, Range) else space
        except ValueError as error:
            shown = name if name in known else with_suggestion(name, known)
            problems.append(f"parameters.{shown}: {error}")
    if "framework" not in file.parameters:
        problems.append(
            "parameters: add `framework: {value: torch}`, or `{values: [keras, torch]}`"
        )
    if problems:
        raise _refusal(path, problems)

    if "data" in flags:
        spaces.pop("data_dir", None)  # it went with the file's data
    fixed = {
        n: s.values[0] for n, s in spaces.items() if isinstance(s, Choice) and not s.values[1:]
    }
    fixed |= flags
    swept = {name: space for name, space in spaces.items() if name not in fixed}
    plan = Plan(file, file.name or path.stem, fixed, swept)
    if not swept and plan.trials > 1:
        raise _refusal(path, ["parameters: none has several values, so all trials would be alike"])
    if plan.trials > MAX_TRIALS:
        problem = f"the grid has {plan.trials:,} points, and the limit is {MAX_TRIALS:,}"
        raise _refusal(path, [problem])
    if unused := [key for key in UNUSED if key in content]:
        say(f"Not using {', '.join(unused)}: each trial is a ports run, set by `parameters` alone.")
    return plan


def _refusal(path: Path, problems: list[str]) -> PortsError:
    return PortsError(f"{path} cannot be used:", *listed(problems))


def _describe(problem: Mapping[str, Any]) -> str:
    place, given = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        if place in RunConfig.model_fields:
            return f"{place}: a run setting goes under `parameters`"
        known = [] if "." in place else SweepFile.model_fields
        return f"{with_suggestion(place, known)}: this key is not supported"
    shown = f" = {given[:60]}" if isinstance(given, str) else ""
    if problem["type"] in ("model_type", "dict_type"):
        return f"{place}{shown}: it needs indented `key: value` lines under it"
    return f"{place}{shown}: {problem['msg'].removeprefix('Value error, ')}"
