"""Effects that a port cannot have: most kinds of state, changed weights, and random branches."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from ports.checking.inputs import Domain
from ports.checking.memory import Memory
from ports.checking.state import Finder, enter_state
from ports.errors import ModelError, PortsError
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.host import borrowed
from ports.frameworks.rehearsal import Arrays, Rehearsal
from ports.frameworks.slots import Kind, State
from ports.frameworks.source import Source
from ports.frameworks.structures import in_order
from ports.graph.core import Graph, Note
from ports.graph.signature import Signature
from ports.graph.text import as_input, plain_input
from ports.ops.norm import BatchNorm
from ports.ops.spectral_norm import updated_in_training
from ports.report.causes import Cause
from ports.sources.given import Given
from ports.sources.sizes import for_tracing

ROWS = 2
MAX_GUESSES = 24  # of inputs, for each batch size that state may have
BY_HAND = "Add that to the port by hand."


@dataclass
class Effects:
    notes: list[Note] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    overrides_gradients: bool = False  # somewhere, and perhaps with the true ones


def rehearsal_of(source: Source) -> Rehearsal:
    return ADAPTERS[source.framework].rehearsal(source)


def _has_own_code(source: Source) -> bool:
    return source.framework in ADAPTERS and ADAPTERS[source.framework].has_own_code(source)


@contextmanager
def stateless(source: Source, given: Given, carries: bool = False) -> Iterator[None]:
    """Around reading a source. Refuses one whose outputs in inference depend on earlier calls:
    afterwards, so that a reader can first list all that it refuses. With `carries`, the state that
    a port can carry is entered in the source instead.

    A Keras model is run live, so what its layers note down in our calls is undone once it is read,
    and again when the library call returns.
    """
    refusal, state = _examined(source, given, carries) if _has_own_code(source) else (None, None)
    if state:
        with borrowed() as on_return:
            on_return.callback(state.restore)
    yield
    if state:
        state.restore()
    if refusal:
        raise refusal


def refuse_rare_updates(signature: Signature) -> None:
    """A trace also shows state that our calls left as it was."""
    if signature.unread_state:
        raise PortsError(
            f"The model updates {signature.unread_state[0]} when it is called, so its outputs may "
            "depend on earlier calls. Only a conversion can follow that, and only in a buffer or a "
            "non-trainable weight.",
            "Pass the state in and out as tensors.",
        )


def _first_memory(source: Source, rehearsal: Rehearsal, given: Given) -> Memory | None:
    for arrays in _guesses(source, given):
        with suppress(ModelError):
            return Memory(rehearsal, arrays, training=False, carried=source.state)
    return None


def carry_state(source: Source, rehearsal: Rehearsal, given: Given) -> Memory | None:
    """Enter in the source the state that a port can carry.

    Gives what calls leave beside that state, or None if nothing was entered.
    """
    rest = None
    guesses = itertools.islice(_guesses(source, given), MAX_GUESSES)
    for names, batch in Finder(rehearsal, guesses).candidates():
        enter_state(source, names, batch)
        rest = _first_memory(source, rehearsal, given)
        if rest and not _refusal(rest):
            break
    if not rest:
        enter_state(source, [], None)
    return rest


def _examined(
    source: Source, given: Given, carries: bool
) -> tuple[PortsError | None, State | None]:
    """Any refusal, and what our calls may change of the caller's model."""
    rehearsal = rehearsal_of(source)
    memory = _first_memory(source, rehearsal, given)
    # A model that rejects our inputs may have state for another batch size.
    if not memory or (carries and _refusal(memory)):
        memory = carry_state(source, rehearsal, given) or memory
    if source.state and not carries:
        source.state = []
        memory = _first_memory(source, rehearsal, given)  # at the batch size that was found
        enter_state(source, [], None)
    changed, refusal = (memory.changes, _refusal(memory)) if memory else ({}, None)
    if ADAPTERS[source.framework].runs_a_copy:
        return refusal, None
    weights = [slot for slot in changed if slot.kind is Kind.WEIGHT]
    if weights and not refusal:
        refusal = PortsError(
            f"{weights[0].layer} changes its weight {weights[0].name} when it is called.",
            "Call the model once beforehand, so that the weight has settled.",
        )
    unchanged = rehearsal.state.saved.keys() - changed.keys()
    rehearsal.state.release(slot for slot in unchanged if slot.kind in (Kind.WEIGHT, Kind.VALUES))
    return refusal, rehearsal.state


def _guesses(source: Source, given: Given) -> Iterator[Arrays]:
    """Inputs for a model that has not been read yet."""
    values, random = source.inputs, np.random.default_rng(0)
    if given.arrays:
        examples = zip(in_order(given.arrays, values), values, strict=True)
        batch = values[0].shape[0]
        rows = None if any(value.rows_of for value in values) else ROWS  # a graph stays whole
        yield [
            as_input(x[np.arange(batch) % len(x)] if batch else x[:rows], value).copy()
            for x, value in examples
        ]
    for shapes in next(for_tracing(values, given)):
        pairs = zip(values, shapes, strict=True)
        yield [Domain(value.dtype).draw(shape, random) for value, shape in pairs]
        # For one that takes ids as floats.
        yield [plain_input(shape, value.dtype) for value, shape in zip(values, shapes, strict=True)]


def _refusal(memory: Memory) -> PortsError | None:
    if not (acting := memory.acting(training=False)):
        return None
    return PortsError(
        f"{acting[0].layer} changes {acting[0].name} when it is called, so its outputs depend on "
        "earlier calls. That cannot be exported or compared, and is ported only from buffers, "
        "non-trainable weights and stateful recurrent layers that keep their shapes.",
        "Pass the state in and out as tensors. If only the first call sets it, call the model once "
        "beforehand.",
    )


def refuse_state_on_a_side(source: Source, pairs: list[tuple[Arrays, Arrays]]) -> None:
    """A side of a branch that ordinary inputs never take may leave something for later calls.

    `pairs` are the inputs of a call, and of a later one.
    """
    if not (pairs and _has_own_code(source)):
        return
    rehearsal = rehearsal_of(source)
    for arrays, later in pairs:
        with suppress(ModelError):
            memory = Memory(rehearsal, arrays, False, carried=source.state, later_inputs=later)
            if refusal := _refusal(memory):
                raise refusal


def find(source: Source, rehearsal: Rehearsal, graph: Graph, arrays: Arrays) -> Effects:
    """On inputs that suit the model, which `stateless` could only guess at."""
    found = Effects()
    if not _has_own_code(source):
        return found
    norms = [node.op for node in graph.all_nodes() if isinstance(node.op, BatchNorm)]
    locations = [weight.locations for op in norms for weight in (op.mean, op.variance)]
    locations += [weight.locations for weight in updated_in_training(graph)]
    # The port updates these too.
    statistics = {id(rehearsal.tensors[location.name]) for (location,) in locations}
    try:
        inference = Memory(rehearsal, arrays, training=False, carried=source.state)
        if refusal := _refusal(inference):
            raise refusal
        for layer in inference.journal.drawing:
            found.not_compared.append(
                f"other outcomes of what {layer} draws at random in inference"
            )
        memory = Memory(rehearsal, arrays, True, statistics, source.state)
    except ModelError:  # checking the gradients says that it cannot run in training
        return found
    found.overrides_gradients = any(step.overrides_gradient for step in memory.journal.steps)
    for layer, message in dict.fromkeys(_in_training(memory)):
        found.notes.append(Note(Cause.TRAINING_BRANCH, layer, message, BY_HAND))
    return found


def _in_training(memory: Memory) -> Iterator[tuple[str, str]]:
    for layer in memory.journal.drawing:
        yield layer, "It draws random numbers in training; the port does not."
    for slot in memory.state.saved:
        is_written = slot in memory.changes or slot.holder in memory.journal.written
        if slot.kind is Kind.WEIGHT and is_written and slot not in memory.ignored:
            yield slot.layer, f"The forward pass changes its {slot.name}; the port's does not."
    for slot in [*memory.acting(training=True), *memory.acting(training=False)]:
        if slot.kind is not Kind.WEIGHT:
            change = f"In training it changes {slot.name}, which acts on later calls"
            yield slot.layer, f"{change}; the port does not."
