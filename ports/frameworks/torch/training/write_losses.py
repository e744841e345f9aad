"""A Keras setup's losses and penalties, as functions of a PyTorch port's `training.py`."""

import functools
import operator
from collections import defaultdict

from ports.codegen.names import Namespace, identifier
from ports.codegen.tree import (
    NONE,
    Assign,
    Comprehension,
    Expression,
    Function,
    Name,
    Parameter,
    Return,
    Starred,
    Statement,
    Tuple,
    With,
    call,
    expression,
    operation,
)
from ports.frameworks import writing
from ports.frameworks.torch.training import write_step, write_terms
from ports.frameworks.torch.training.write_precision import in_policy
from ports.frameworks.torch.training.write_terms import inputs_in_order
from ports.frameworks.torch.write import head_of
from ports.frameworks.torch.write_function import write_function
from ports.graph.core import Graph
from ports.graph.orders import Order
from ports.graph.training import LossKind, Reduction, Setup, SetupPart, Term, UnportableError
from ports.ops.activation import Activation

MODEL, INPUTS, OUTPUTS, TARGETS = Name("model"), Name("inputs"), Name("outputs"), Name("targets")
SAMPLE_WEIGHT, ADDED, ANY = Name("sample_weight"), Name("added"), Name("Any")
MODEL_PARAMETER, TENSOR = Parameter("model", Name("nn.Module")), Name("torch.Tensor")
BATCH_PARAMETERS = (
    Parameter("inputs", ANY),
    Parameter("targets", ANY),
    Parameter("sample_weight", ANY, NONE),
)
# What training.py has at its top, and what its functions call their variables.
TAKEN_NAMES = (
    "added", "compute_loss", "evaluate", "fit", "inputs", "learning_rate", "load", "loss",
    "loss_and_outputs", "losses", "make_optimizer", "mask", "model", "optimizer", "outputs",
    "parts", "penalty", "sample_weight", "targets", "train_step",
)  # fmt: skip


def supplied(setup: Setup) -> list[Parameter]:
    """What the loss's functions take by keyword, since it could not be carried."""
    is_missing = SetupPart.LOSS in setup.missing and SetupPart.STEP not in setup.missing
    return [Parameter("loss", Name("Callable")[..., TENSOR])] if is_missing else []


def class_weights(setup: Setup) -> list[Parameter]:
    """They are an argument, since `evaluate` goes without them."""
    weights = {term.class_weight for term in setup.terms if term and term.class_weight}
    return [Parameter("class_weight", default=expression(each)) for each in weights]


def loss_functions(setup: Setup, port: writing.Port, with_outputs: bool = False) -> list[Function]:
    """`compute_loss`, after the functions that it calls.

    `with_outputs` adds `loss_and_outputs`, which gives the loss and what `forward` would. Where
    several outputs have a loss, it also gives each of those by the output's place, unweighted.
    """
    writer = LossWriter(setup, port)
    total, parts = writer.total(keeps_parts=with_outputs)
    required = [Parameter("*"), *supplied(setup)] if supplied(setup) else []
    parameters = (MODEL_PARAMETER, *BATCH_PARAMETERS, *class_weights(setup), *required)
    if not with_outputs:
        body = (*writer.body, Return(total))
        about = writer.about
        return [*writer.functions, Function("compute_loss", parameters, body, TENSOR, about)]
    results = (total, writer.finished_outputs(), *([Name("parts")] if parts else []))
    body = (*writer.body, Return(Tuple(results)))
    returns = Name("tuple")[(TENSOR, *[ANY] * len(results[1:]))]
    passed = {each.name: Name(each.name) for each in (*class_weights(setup), *supplied(setup))}
    both = call("loss_and_outputs", MODEL, INPUTS, TARGETS, SAMPLE_WEIGHT, **passed)
    return [
        *writer.functions,
        Function("loss_and_outputs", parameters, body, returns, writer.about),
        Function("compute_loss", parameters, (Return(both[0]),), TENSOR),
    ]


def mask_of(setup: Setup, graph: Graph, place: int) -> Expression | None:
    """Keras's mask of that output, from `inputs` once they are in order."""
    if place not in setup.masks:
        return None
    return call(_mask_name(graph, place), _passed(graph))


def of_output(packed: Expression, place: int, graph: Graph) -> Expression:
    """One output, or its targets, out of all of them."""
    if graph.output_keys:
        return packed[graph.output_keys[place]]
    return packed[place] if len(graph.outputs) > 1 else packed


def _passed(graph: Graph) -> Expression:
    return Starred(INPUTS) if len(graph.inputs) > 1 else INPUTS


def _mask_name(graph: Graph, place: int) -> str:
    return f"output_mask_{place}" if len(graph.outputs) > 1 else "output_mask"


def _sum(summands: list[Expression]) -> Expression:
    return functools.reduce(operator.add, summands)


class LossWriter:
    """Gathers the statements of `compute_loss`, and the functions that they call."""

    def __init__(self, setup: Setup, port: writing.Port) -> None:
        self.setup, self.port, self.graph = setup, port, port.plan.graph
        self.body: list[Statement] = []
        self.functions: list[Function] = []
        self.outputs: Expression | None = None  # where a model's own loss has computed them
        self.taken = {*TAKEN_NAMES, *(_mask_name(self.graph, place) for place in setup.masks)}

    @property
    def about(self) -> str:
        """What cannot be seen in the code."""
        if supplied(self.setup):
            return "`loss(outputs, targets)` gives a loss for each sample, or one for them all."
        targets = (term.target for term in self.setup.terms if term and term.target)
        forms = dict.fromkeys(target.description for target in targets)
        return f"The targets are {', and '.join(forms)}." if forms else ""

    def total(self, keeps_parts: bool = False) -> tuple[Expression, bool]:
        """The whole loss, and whether each output's is in `parts`."""
        graph, terms = self.graph, self.setup.terms
        if step := self.setup.step:
            strict = self.setup.minds_unit_axis
            self.body, loss, self.outputs = write_step.own_loss(step, self.port, strict)
            self.functions += penalty_function(self.setup, self.port)
            return loss, False
        forward = MODEL.attribute("logits") if any(map(head_of, graph.outputs)) else MODEL
        running: Statement = Assign(OUTPUTS, call(forward, _passed(graph)))
        if graph.added_losses:
            running = With(call("AddedLosses", MODEL), (running,), ADDED)
        self.body += [*inputs_in_order(graph), *in_policy(running, OUTPUTS, self.setup)]
        for place, mask in self.setup.masks.items():
            name, about = _mask_name(graph, place), "The positions that are not padding."
            written = write_function(mask, name, self.port.input_orders, docstring=about)
            self.functions.append(written.code)

        losses = {place: self._loss(term, place) for place, term in enumerate(terms) if term}
        if has_parts := keeps_parts and len(losses) > 1:
            self.body.append(Assign(Name("parts"), expression(losses)))
            losses = {place: Name("parts")[place] for place in losses}
        summands = [
            losses[place] if term.weight == 1 else term.weight * losses[place]
            for place, term in enumerate(terms)
            if term
        ]
        summands += [*self._supplied_loss(), *self.models_own()]
        if not summands:
            raise UnportableError("it was compiled without a loss")
        return _sum(summands), has_parts

    def models_own(self) -> list[Expression]:
        """What Keras has in `model.losses`."""
        summands: list[Expression] = [call("sum", ADDED)] if self.graph.added_losses else []
        if functions := penalty_function(self.setup, self.port):
            self.functions += functions
            summands.append(call("penalty", MODEL))
        return summands

    def finished_outputs(self) -> Expression:
        """As `forward` gives them."""
        if self.outputs:
            return self.outputs
        graph, orders = self.graph, self.port.output_orders
        heads = [*map(self._head, range(len(orders)))]
        if not any(heads):
            return OUTPUTS
        scores = (of_output(OUTPUTS, place, graph) for place in range(len(orders)))
        ends = zip(scores, heads, orders, strict=True)
        results = [head.code(y, order) if head else y for y, head, order in ends]
        return writing.packed(results, graph.output_keys)

    def _head(self, place: int) -> Activation | None:
        head = head_of(self.graph.outputs[place])
        return head.op if head and isinstance(head.op, Activation) else None

    def _supplied_loss(self) -> list[Expression]:
        if not supplied(self.setup):
            return []
        losses = call("loss", self.finished_outputs(), TARGETS)
        mask = mask_of(self.setup, self.graph, 0) if len(self.graph.outputs) == 1 else None
        return [write_terms.reduced(Reduction.MEAN, losses, SAMPLE_WEIGHT, mask)]

    def _loss(self, term: Term, place: int) -> Expression:
        graph, order = self.graph, self.port.output_orders[place]
        scores, target = of_output(OUTPUTS, place, graph), of_output(TARGETS, place, graph)
        y = write_terms.as_taken(term, scores, self._head(place), order)
        masks = [mask] if (mask := mask_of(self.setup, graph, place)) else []
        if term.kind is LossKind.TRACED:
            losses = self._traced(term, scores, y, target, order, masks)
        else:
            target = write_terms.fitted_target(term, target, scores, order)
            losses = write_terms.for_each_position(term, y, target, order)
            if term.ignored is not None:
                masks.append(operation("!=", target, int(term.ignored)))
        losses = write_terms.with_class_weights(term, losses, target, order)

        is_one_for_each_sample = term.kind is not LossKind.TRACED and len(order) <= 2
        is_plain = term.reduction is not Reduction.WEIGHTED_MEAN and not masks
        if is_one_for_each_sample and is_plain and len(graph.outputs) == 1:
            self.body += write_terms.weighing_each_sample(losses, SAMPLE_WEIGHT)
            return write_terms.LOSSES.method(term.reduction.value)
        weights: Expression = SAMPLE_WEIGHT
        if len(graph.outputs) > 1:
            key = graph.output_keys[place] if graph.output_keys else place
            weights = call("weights_of_output", SAMPLE_WEIGHT, key)
        elif losses != write_terms.LOSSES:
            self.body.append(Assign(write_terms.LOSSES, losses))
            losses = write_terms.LOSSES
        mask = operation("&", *masks) if masks[1:] else next(iter(masks), None)
        return write_terms.reduced(term.reduction, losses, weights, mask)

    def _traced(
        self,
        term: Term,
        scores: Expression,
        y: Expression,
        target: Expression,
        order: Order,
        masks: list[Expression],
    ) -> Expression:
        """The loss may give a mask of its own, which is added to `masks`."""
        assert term.function and term.target
        function, orders = term.function, (term.target_order(order), order)
        written = write_function(function, function.name, orders, self.taken).code
        self.functions.append(written)
        self.taken.add(written.name)
        y_true = function.inputs[0]
        if y_true in function.consumers() or y_true in function.outputs:
            target = write_terms.as_read(target, y_true, orders[0], self.setup.minds_unit_axis)
        losses: Expression = call(written.name, target, y)
        if len(function.outputs) == 1:
            return losses
        names = Namespace(self.taken)
        results = [Name(names.claim(identifier(name, name))) for name in ("values", "counted")]
        self.taken.update(name.text for name in results)
        self.body.append(Assign(Tuple(tuple(results)), losses))
        masks.append(results[1])
        return results[0]


def penalty_function(setup: Setup, port: writing.Port) -> list[Function]:
    """If any weight has a regulariser."""
    if penalties := _penalties(setup, port):
        return [Function("penalty", (MODEL_PARAMETER,), (Return(_sum(penalties)),), TENSOR)]
    return []


def _penalties(setup: Setup, port: writing.Port) -> list[Expression]:
    """One summand for all the tensors that are penalised alike."""
    groups: dict[tuple[float, str], list[str]] = defaultdict(list)
    for weight, penalty in setup.penalties.items():
        for amount, method in (penalty.l1, "abs"), (penalty.l2, "square"):
            if amount:
                groups[float(amount), method] += (each.name for each in port.locations[weight])
    w, summands = Name("w"), []
    for (amount, method), paths in groups.items():
        tensors = expression([MODEL.attribute(path) for path in dict.fromkeys(paths)])
        sizes = Comprehension(w.method(method).method("sum"), w, tensors, is_list=False)
        summands.append(amount * call("sum", sizes))
    return summands
