"""A PyTorch loss or step, in the simplest form that holds: stock terms, or else a graph.

That is the graph of a function of the model's inputs and outputs where this is enough, and
otherwise that of the whole step.
"""

import dataclasses
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import ModelError, users_code
from ports.frameworks.torch.calls import tensors_in
from ports.frameworks.torch.copies import copy_sharing_parameters, on_the_cpu
from ports.frameworks.torch.function_graph import read_function
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.steady import steady
from ports.frameworks.torch.training import losses
from ports.frameworks.torch.training.read_step import read_step
from ports.frameworks.torch.training.steps import Step, numbers_held, refilled
from ports.frameworks.torch.training.targets import NoTargetsError, Search
from ports.graph.core import Graph, Value
from ports.graph.objective import MAX_CONSTANT, LossTarget, Objective, packed
from ports.graph.targets import examples_of, probe_rows
from ports.graph.training import LossKind, Scores, Term, UnportableError
from ports.ops.activation import Activation
from ports.ops.masked_rows import keep_all_rows
from ports.ops.sampling import draws
from ports.report.causes import Cause


@dataclass
class Loss:
    step: Step
    terms: list[Term | None]  # for each output
    objective: Objective | None = None  # in place of any terms

    def on_model(self, model: nn.Module, inputs: list[Any], targets: list[Any], like: Any) -> Any:
        """`like` has the structure of the model's outputs."""
        if self.objective:
            given = packed([target.key for target in self.objective.targets], targets)
        else:
            given = losses.shaped_as(like, targets)
        return self.step.on_model(model, inputs, given)


@dataclass
class LossReader:
    source: Source
    graph: Graph
    arrays: list[np.ndarray]  # inputs that the model takes
    example: Any  # of the targets, if the user gave one
    # The outputs in inference, as the model gives them.
    structure: Any = field(init=False)

    def __post_init__(self) -> None:
        if self.graph.signature.is_one_batch and not self.graph.signature.batch:
            rows = len(probe_rows(np.empty((1, *self._sizes()), np.dtype([]))))
            self.arrays = [x.take(range(rows), 0, mode="wrap") for x in self.arrays]
        self.structure = self.source.outputs(self.arrays)

    def _sizes(self) -> set[int]:
        shapes = [*(x.shape for x in self.arrays), *(y.shape for y in self.graph.outputs)]
        return {size for shape in shapes for size in shape[1:] if size and size < 20}

    def of_function(self, step: Step) -> Loss:
        """Of the outputs and the targets. Most are stock, and need no trace."""
        before = numbers_held(step.written)
        try:
            return self._stock(step, []) or self.traced([step])
        finally:  # this is the better reason, also where the trace fails
            if numbers_held(step.written) != before:
                raise UnportableError("its loss changes from one call to the next")

    def _stock(self, step: Step, inputs: list[Any]) -> Loss | None:
        """Where Keras's own classes, or those like them, compute the same."""
        if _differs_in_training(self.graph):
            return None

        def loss(outputs: Any, targets: Any) -> Any:
            return step.on_outputs(self.source.model, inputs, outputs, targets)

        with suppress(UnportableError, ModelError):
            examples = examples_of(self.example)
            terms = losses.exact_terms(loss, self.structure, self.graph.outputs, examples)
            if not any(map(_skips_the_head, terms, self.graph.outputs)):
                return Loss(step, terms)
        return None

    def traced(self, steps: list[Step]) -> Loss:
        """`steps` are the ways in which the user's code may take a batch."""
        self.model = on_the_cpu(self.source.model).train()
        failures = []
        for is_whole in (True,) if _differs_in_training(self.graph) else (False, True):
            for step in steps:
                try:
                    return self._read(step, is_whole)
                except NoTargetsError as error:
                    failures.append(f"{_title(step)} {error}")
        raise UnportableError(failures[-len(steps)])

    def inputs(self) -> list[torch.Tensor]:
        return [*map(torch.tensor, self.arrays)]

    def _real(self, function: Any, *arguments: Any) -> Any:
        """`function(model, inputs, *arguments)` in training, on a copy, and alike each time."""
        model = copy_sharing_parameters(self.model)
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)
            with steady(model), users_code():
                return function(model, self.inputs(), *arguments)

    def _read(self, step: Step, is_whole: bool) -> Loss:
        outputs = self._real(self.source.call)
        outputs = refilled(
            outputs, [y.detach().requires_grad_(y.is_floating_point()) for y in tensors_in(outputs)]
        )
        stand_in = copy_sharing_parameters(self.model)

        def loss(targets: Any) -> Any:
            if is_whole:
                return step.on_model(stand_in, self.inputs(), targets)
            fresh = refilled(outputs, [y.clone() for y in tensors_in(outputs)])
            return step.on_outputs(stand_in, self.inputs(), fresh, targets)

        ends = [y.numpy() for y in tensors_in(self.structure)]
        declared = [value.shape for value in self.graph.outputs]
        models = [self.source.original] if is_whole else [self.source.original, stand_in]
        forbidden = {id(parameter) for model in models for parameter in model.parameters()}
        search = Search(loss, self.arrays, ends, declared, outputs, forbidden)
        targets = search.find(self.example, step.takes_targets)
        keys, arrays = [target.key for target in targets], search.made_up(targets)

        def given() -> Any:
            return packed(keys, [*map(torch.tensor, arrays)])

        self._real(step.check, given())
        if not is_whole:
            with warnings.catch_warnings(action="ignore"), users_code():
                ours = loss(given())
            if not torch.allclose(ours, self._real(step.on_model, given()), 1e-6, 0, True):
                raise NoTargetsError("uses more of the model than its outputs")
        return self._graph_of(step, stand_in, targets, arrays, is_whole)

    def _graph_of(
        self,
        step: Step,
        model: nn.Module,
        targets: list[LossTarget],
        arrays: list[np.ndarray],
        is_whole: bool,
    ) -> Loss:
        graph, keys = self.graph, [target.key for target in targets]
        ends = [*graph.inputs, *(() if is_whole else graph.outputs)]
        values = [*map(_as_input, ends, _names(graph))]
        values += (_target_value(*pair, graph) for pair in zip(targets, arrays, strict=True))
        count = len(graph.inputs)

        def on_outputs(*tensors: Any) -> Any:
            outputs = refilled(self.structure, [*tensors[count : len(ends)]])
            given = packed(keys, [*tensors[len(ends) :]])
            return _scalar(step.on_outputs(model, [*tensors[:count]], outputs, given))

        def on_model(copied: nn.Module, *tensors: Any) -> Any:
            return _scalar(
                step.on_model(copied, [*tensors[:count]], packed(keys, [*tensors[count:]]))
            )

        if is_whole:
            read = read_step(on_model, self.source.model, values, _title(step), step.written)
        else:
            read = read_function(on_outputs, values, _title(step), step.written)
            if any(node.op.updates_in_training for node in read.all_nodes()):
                raise NoTargetsError("has layers")
        if any(draws(node.op) for node in read.all_nodes()):
            raise UnportableError(f"{_title(step)} draws random numbers")
        keep_all_rows(read)
        read.name = _name(step)
        used = {*read.consumers(), *read.outputs}
        pairs = zip(read.inputs, [*ends, *targets], strict=True)
        objective = Objective(read, {value: end for value, end in pairs if value in used}, targets)
        read.inputs = [*objective.takes]
        if is_whole:
            _add_what_the_model_lacks(objective, graph)
        return self._simplest(step, objective)

    def _simplest(self, step: Step, objective: Objective) -> Loss:
        read, ends, outputs = objective.graph, [*objective.takes.values()], self.graph.outputs
        if not read.weights() and {*ends} <= {*outputs, *objective.targets}:
            keys = [target.key for target in objective.targets]
            is_alike = len(keys) == len(outputs) and (keys == [None]) == self._is_bare
            if is_alike and (stock := self._stock(step, self.inputs())):
                return stock
            is_plain = self._is_bare and keys == [None] and ends == [*outputs, *objective.targets]
            sizes = (x.constant.size for x in read.consumers() if x.constant is not None)
            is_small = max(sizes, default=0) <= MAX_CONSTANT
            if is_plain and is_small and not read.has_sizes_that_follow_values:
                term = Term(LossKind.TRACED, function=read, target=objective.targets[0])
                return Loss(step, [term])
        return Loss(step, [None] * len(outputs), objective)

    @property
    def _is_bare(self) -> bool:
        return isinstance(self.structure, torch.Tensor)


def _differs_in_training(graph: Graph) -> bool:
    return any(note.cause is Cause.TRAINING_BRANCH for note in graph.notes)


def _skips_the_head(term: Term | None, output: Value) -> bool:
    """Keras's stock losses would take the logits behind a final softmax or sigmoid."""
    op = output.node.op if output.node else None
    has_head = isinstance(op, Activation) and op.name in ("softmax", "sigmoid")
    return bool(term and has_head and term.takes in (Scores.LOGITS, Scores.LOG_PROBABILITIES))


def _add_what_the_model_lacks(objective: Objective, model: Graph) -> None:
    def names(graph: Graph) -> set[str]:
        return {at.name for weight in graph.weights() for at in weight.root.locations}

    known = names(model)
    weights = objective.graph.weights()
    objective.own_weights = [w for w in weights if w.root.locations[0].name not in known]
    owners = {name.rpartition(".")[0] or name for name in names(objective.graph)}
    objective.settled = [
        note
        for note in model.notes
        if (note.cause is Cause.UNUSED_WEIGHTS and note.layer in owners)
        or (note.cause is Cause.TRAINING_BRANCH and "statistics" not in note.message)
    ]


def _name(step: Step) -> str:
    code = getattr(step.written, "func", step.written)  # of a `functools.partial`
    name = getattr(code, "__name__", type(code).__name__)
    return "loss" if name == "<lambda>" else name


def _title(step: Step) -> str:
    return (
        f"its {_name(step)}"
        if _name(step) in ("loss", "training_step")
        else f"the loss {_name(step)}"
    )


def _scalar(loss: torch.Tensor) -> torch.Tensor:
    return loss.sum() if loss.dim() else loss


def _names(graph: Graph) -> list[str]:
    outputs = graph.output_keys or ["outputs"] * len(graph.outputs)
    return [*(value.name or "inputs" for value in graph.inputs), *outputs]


def _as_input(value: Value, name: str) -> Value:
    return Value(value.shape, value.dtype, name, examples=value.examples)


def _target_value(target: LossTarget, array: np.ndarray, graph: Graph) -> Value:
    """An open axis of its own gets lengths that no other has."""
    output = graph.outputs[target.output]
    value = target.value(output.shape, target.key if isinstance(target.key, str) else "targets")
    examples = (
        tuple(size or length + 17 * turn for size, length in zip(shape, array.shape, strict=True))
        for turn, shape in enumerate(target.value(each).shape for each in output.examples)
    )
    return dataclasses.replace(value, examples=tuple(examples))
