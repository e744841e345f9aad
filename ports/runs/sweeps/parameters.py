"""The `parameters` of a sweep file: for each run setting, the values to search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from optuna import Trial
from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError, model_validator

from ports.runs.config import RunConfig
from ports.runs.recipes import RECIPES

Value = int | float | str
MAX_VALUES = 1000
MAX_EXPONENT = 100


@dataclass(frozen=True)
class Choice:
    values: tuple[Value, ...]

    def suggest(self, trial: Trial, name: str) -> Any:
        return trial.suggest_categorical(name, self.values)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    whole: bool
    log: bool
    q: float | None

    def suggest(self, trial: Trial, name: str) -> Value:
        if self.whole and not self.q:
            return trial.suggest_int(name, int(self.low), int(self.high), log=self.log)
        drawn = trial.suggest_float(name, self.low, self.high, log=self.log)
        return self._multiple(round(drawn / self.q)) if self.q else drawn

    def listed(self) -> Choice:
        """Every value, for a grid."""
        if self.log or not (self.whole or self.q):
            raise ValueError("a grid needs `values` here; or use method random or bayes")
        first, last = (end / (self.q or 1) for end in (self.low, self.high))
        if last - first >= MAX_VALUES:
            raise ValueError(f"a grid takes up to {MAX_VALUES:,} values of a setting")
        return Choice(tuple(map(self._multiple, range(round(first), round(last) + 1))))

    def _multiple(self, count: int) -> Value:
        value = count * (self.q or 1)
        return int(value) if self.whole else float(f"{value:.12g}")  # 3 * 0.1 is not 0.3


class Parameter(BaseModel, extra="forbid"):
    """An entry as it is written."""

    value: str | None = None
    values: Annotated[list[str], Field(min_length=1, max_length=MAX_VALUES)] | None = None
    min: FiniteFloat | None = None
    max: FiniteFloat | None = None
    q: Annotated[FiniteFloat, Field(gt=0)] | None = None
    distribution: (
        Literal[
            "constant",
            "categorical",
            "int_uniform",
            "uniform",
            "q_uniform",
            "log_uniform_values",
            "q_log_uniform_values",
            "log_uniform",
            "q_log_uniform",
        ]
        | None
    ) = None

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, entry: object) -> object:
        if isinstance(entry, dict):
            return entry
        return {"values": entry} if isinstance(entry, list) else {"value": entry}

    def space(self, name: str) -> Choice | Range:
        given = self.model_dump(exclude_none=True, exclude={"distribution"}).keys()
        kind = self.distribution or ""
        if self.value is not None and given == {"value"} and kind in ("", "constant"):
            return _choice(name, [self.value])
        if self.values and given == {"values"} and kind in ("", "categorical"):
            return _choice(name, self.values)
        if given - {"q"} != {"min", "max"} or kind in ("constant", "categorical"):
            raise ValueError(
                "give one of `value`, `values`, or `min` and `max`, and a distribution that fits it"
            )
        assert self.min is not None and self.max is not None
        return _range(name, kind, self.min, self.max, self.q)


def _choice(name: str, texts: Sequence[str]) -> Choice:
    return Choice(tuple(dict.fromkeys(_setting(name, text) for text in texts)))


def _range(name: str, kind: str, low: float, high: float, q: float | None) -> Range:
    number = RunConfig.model_fields[name].annotation
    if number not in (int, float) or (number is float and kind == "int_uniform"):
        raise ValueError(f"it cannot be drawn from a range{kind and f' by {kind}'}; list `values`")
    if low > high:
        raise ValueError(f"min ({low:g}) is above max ({high:g})")
    if q and kind and not kind.startswith("q_"):
        raise ValueError(f"{kind} takes no `q`")
    q = q or (1 if kind.startswith("q_") else None)
    if number is int and q and q % 1:
        raise ValueError("`q` must be a whole number")
    if kind.endswith("log_uniform"):
        if 0 < low < 1 or high > MAX_EXPONENT:
            raise ValueError(f"for {kind}, min and max are powers of e; write {kind}_values")
        low, high = (
            round(math.exp(end)) if number is int else math.exp(end) for end in (low, high)
        )
    log = "log" in kind
    if log and low <= 0:
        raise ValueError("a log scale needs a min above 0")
    _setting(name, high)
    if low or number is int:  # a rate is often drawn from 0 upwards, and 0 itself never comes
        _setting(name, low)
    return Range(low, high, number is int, log, q)


def _setting(name: str, given: Value) -> Value:
    """`given` as a run would read it. Whether settings fit each other is left to the trial."""
    field = RunConfig.model_fields[name]
    adapter: TypeAdapter[Any] = TypeAdapter(field.rebuild_annotation())
    try:
        value = adapter.dump_python(adapter.validate_python(given), mode="json")
    except ValidationError as error:
        raise ValueError(f"{given}: {error.errors()[0]['msg']}") from None
    if name == "model" and value not in RECIPES:
        raise ValueError(f"{value} is not one of {', '.join(RECIPES)}")
    return value
