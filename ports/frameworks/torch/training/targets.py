"""The targets that a PyTorch loss takes, found by calling it on the usual forms."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ports.errors import ModelError, our_code, users_code
from ports.frameworks.structures import flatten, output_keys
from ports.graph.core import Shape
from ports.graph.objective import Key, LossTarget, packed
from ports.graph.targets import PASS_TARGETS, Target, candidates, examples_of, like_example
from ports.graph.training import UnportableError

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
NAN_TESTS = {"isnan", "isfinite", "nan_to_num", "nanmean", "nansum"}
MAX_TRIALS, MAX_MARKERS = 256, 4


class NoTargetsError(UnportableError):
    """The loss takes none of the forms."""


class Probe(torch.overrides.TorchFunctionMode):
    """Listens to one call of a loss, on a batch whose size no other axis has."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.pairings = 0  # of every row with every other, which is how a wrong form broadcasts
        self.markers: dict[float, None] = {}
        self.parameters: set[int] = set()  # that it computes with, by identity

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        with our_code():
            name, given = func.__name__.strip("_"), flatten([args, kwargs])
            shapes = [x.shape for x in given if isinstance(x, torch.Tensor)]
            if isinstance(result, torch.Tensor):
                self.parameters.update(id(x) for x in given if isinstance(x, torch.nn.Parameter))
                self.pairings += result.shape.count(self.rows) > 1
            if name.endswith("_loss"):  # these reduce what they broadcast
                self.pairings += len({*map(len, shapes[:2])}) > 1 and "nll" not in name
            found = [x for x in given if type(x) in (int, float)] if name in COMPARISONS else []
            found += [-1] if 0 in found else []
            found += [math.nan] if name in NAN_TESTS else []
            found += [kwargs["ignore_index"]] if "ignore_index" in kwargs else []
            self.markers |= dict.fromkeys(found)
        return result


@dataclass
class Search:
    """For the targets of one batch."""

    loss: Callable[[Any], Any]  # of the targets alone
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]  # those of the model's graph
    declared: list[Shape]  # their shapes there
    structure: Any  # the outputs as the loss gets them
    forbidden: set[int]  # parameters that a trace would take for constants, by identity

    def __post_init__(self) -> None:
        self.rows, self.failures = len(self.inputs[0]), list[str]()

    def find(self, given: Any, counts: bool = True) -> list[LossTarget]:
        """`given` is the user's example, if any. Without `counts`, the loss is given no targets."""
        for forms in self._structures(given) if counts else [[]]:
            accepted = []
            for choice in itertools.islice(itertools.product(*forms), MAX_TRIALS):
                value, probe = self._try(choice, self.made_up(choice))
                if value is not None and (
                    given is not None or self._needs_its_types(choice, value)
                ):
                    accepted.append(((probe.pairings, math.isnan(value)), choice, value, probe))
                    if not any(accepted[-1][0]):
                        break
            if accepted:
                _, choice, value, probe = min(accepted, key=lambda each: each[0])
                return self._described(choice, value, probe)
        advice = "" if given is not None else f"; {PASS_TARGETS}"
        why = max(self.failures, key=self.failures.count, default="the targets do not fit")
        raise NoTargetsError(f"fails on the targets that were tried ({why.rstrip('.')}){advice}")

    def made_up(self, targets: tuple[LossTarget, ...] | list[LossTarget]) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [target.made_up(self.outputs[target.output], random) for target in targets]

    def _try(
        self, targets: tuple[LossTarget, ...], arrays: list[np.ndarray]
    ) -> tuple[float | None, Probe]:
        given = packed([target.key for target in targets], [*map(torch.tensor, arrays)])
        probe = Probe(self.rows)
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
                torch.manual_seed(0)
                with probe, users_code():
                    loss = self.loss(given)
        except ModelError as error:
            if isinstance(error.__cause__, UnportableError):
                raise error.__cause__ from None
            self.failures.append(str(error))
            return None, probe
        if probe.parameters & self.forbidden:
            raise NoTargetsError("holds parameters of the model; get them from it in each call")
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            self.failures += ["it does not give one number that has a gradient"] * MAX_TRIALS
            return None, probe
        return loss.item(), probe

    def _with(
        self, targets: tuple[LossTarget, ...], place: int, change: Callable[[np.ndarray], Any]
    ) -> float | None:
        arrays = self.made_up(targets)
        arrays[place] = change(arrays[place])
        return self._try(targets, arrays)[0]

    def _needs_its_types(self, targets: tuple[LossTarget, ...], value: float) -> bool:
        """Where floats do as well as integers the port takes floats, so that it rounds nothing."""
        for place, target in enumerate(targets):
            if target.dtype == "int64":
                other = self._with(targets, place, lambda array: array.astype(np.float32))
                if other is not None and not _are_close(other, value):
                    raise UnportableError(
                        f"its loss reads integers otherwise than floats; {PASS_TARGETS}"
                    )
                if other is not None:
                    return False
        return True

    def _described(
        self, targets: tuple[LossTarget, ...], value: float, probe: Probe
    ) -> list[LossTarget]:
        changes = (
            lambda array: array[..., None],
            lambda array: array[:, None],
            lambda array: array.squeeze(),
        )
        markers, found = tuple(probe.markers)[:MAX_MARKERS], []
        for place, target in enumerate(targets):
            others = (self._with(targets, place, change) for change in changes)
            is_safe = all(other is None or _are_close(other, value) for other in others)
            found.append(dataclasses.replace(target, markers=markers, any_unit_axes=is_safe))
        return found

    def _structures(self, given: Any) -> Iterator[list[list[LossTarget]]]:
        """For each way to hold the targets, the forms that each target may have."""
        tensors = [y for y in flatten(self.structure) if y is not None]
        own: list[Key] = [*(output_keys(self.structure) or range(len(tensors)))]
        is_bare = isinstance(self.structure, torch.Tensor)
        if examples := examples_of(given):
            keys: list[Key] = [*_keys_of(given)]
            ways: list[list[Key]] = [keys, [None], own, [*range(len(examples))]]
            for way in (way for way in ways if len(way) == len(examples)):
                yield [[*map(self._like, [x], [key])] for key, x in zip(way, examples, strict=True)]
            return
        if not is_bare:
            pairs = enumerate(zip(own, tensors, strict=False))
            yield [self._forms(y, key, place) for place, (key, y) in pairs]
        forms = [form for place, y in enumerate(tensors) for form in self._forms(y, None, place)]
        as_input = Target("shaped as the input", (0, *[None] * (self.inputs[0].ndim - 1)))
        as_input = dataclasses.replace(as_input, sizes=self.inputs[0].shape[1:])
        yield [[*forms, LossTarget(**vars(as_input))]]

    def _like(self, example: np.ndarray, key: Key) -> LossTarget:
        """It follows the output whose axes explain most of its own."""
        forms = [like_example(example, shape) for shape in self.declared]
        place = min(range(len(forms)), key=lambda place: forms[place].axes.count(None))
        return LossTarget(**vars(forms[place]), output=place, key=key)

    def _forms(self, tensor: torch.Tensor, key: Key, place: int) -> list[LossTarget]:
        """Class numbers come first, since a cross-entropy takes probabilities too."""
        shape = tuple(tensor.shape)
        alike = [index for index, y in enumerate(self.outputs) if y.shape == shape]
        output = place if place in alike else next(iter(alike), 0)
        declared = self.declared[output] if alike else (None, *shape[1:])
        usual = {
            (form.axes, form.classes): form
            for axis in (1, -1)
            for form in candidates(declared, axis)
        }
        forms = [LossTarget(**vars(form), output=output, key=key) for form in usual.values()]
        if not alike:  # it is given in training only, so the graph has no such output
            forms = [_of_fixed_sizes(form, shape) for form in forms]
        labels = [form for form in forms if form.classes]
        floats = [dataclasses.replace(form, as_floats=True) for form in labels]
        return [*labels, forms[0], *floats, *(form for form in forms[1:] if not form.classes)]


def _of_fixed_sizes(form: LossTarget, output: tuple[int, ...]) -> LossTarget:
    sizes = form.value(output).shape[1:]
    return dataclasses.replace(form, axes=(0, *[None] * len(sizes)), sizes=sizes)


def _keys_of(given: Any) -> list[str]:
    if isinstance(given, str | Path):
        given = np.load(given)
    return [*given] if isinstance(given, Mapping) else []


def _are_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5) or (math.isnan(a) and math.isnan(b))
