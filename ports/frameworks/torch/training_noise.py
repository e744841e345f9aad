"""Reading a PyTorch model that takes other steps in training, and draws random numbers in them.

Its trace in training is read as if it were one of inference, and the two graphs are joined.
"""

from contextlib import suppress

from ports.errors import ModelError, PortsError
from ports.frameworks.torch import sampling
from ports.frameworks.torch.events import Event, Trace, walk
from ports.frameworks.torch.modes import MODAL
from ports.frameworks.torch.read import Reader, from_trace, note_weights, tied_parameters
from ports.frameworks.torch.tracing import Tracing
from ports.frameworks.training_noise import add_training_noise
from ports.graph.core import Graph, Weight
from ports.report.causes import Cause


def read_with_noise(tracing: Tracing, trace: Trace) -> Graph:
    graph = from_trace(tracing, trace, Reader)
    if any(note.cause is Cause.TRAINING_BRANCH for note in graph.notes):
        with suppress(ModelError, PortsError):  # the notes then say what is lost
            return _for_both_modes(tracing) or graph
    return graph


class PartReader(Reader):
    def _note_weights(self) -> None:
        """The other mode may use what this one does not."""


def _for_both_modes(tracing: Tracing) -> Graph | None:
    source, signature = tracing.source, tracing.signature
    shapes = signature.examples[0], signature.examples[-1]
    training, size_branches = tracing.in_training(tracing.again(shapes[0]))
    if size_branches or not any(event.name in sampling.STANDARD for event in walk(training.events)):
        return None
    plain, noisy = ([tracing.again(each, mode) for each in shapes] for mode in (False, True))
    for trace in noisy:
        _set_modal_calls(trace, like=plain[0])
    first, second = (PartReader(source, signature, a, b, training) for a, b in (plain, noisy))
    first.tied = second.tied = tied_parameters([*plain[0].events, *noisy[0].events])
    graph = first.read()
    second.made |= {key: item for key, item in first.made.items() if isinstance(item, Weight)}
    graph.notes = [note for note in graph.notes if note.cause is not Cause.TRAINING_BRANCH]
    if not add_training_noise(graph, second.read()):
        return None
    note_weights(graph, source)
    return graph


def _set_modal_calls(trace: Trace, like: Trace) -> None:
    """Give each dropout and norm its arguments of inference, by which its reader knows it."""
    by_key = {event.key: event for event in walk(like.events)}
    for event in walk(trace.events):
        if MODAL.search(event.name):
            _set_numbers(event, by_key.get(event.key))


def _set_numbers(event: Event, other: Event | None) -> None:
    def number(ours: object, theirs: object) -> object:
        if other is None:
            return False if ours is True and "dropout" in event.name else ours
        return theirs if isinstance(ours, bool | float) and type(theirs) is type(ours) else ours

    args, kwargs = (dict(enumerate(other.args)), other.kwargs) if other else ({}, {})
    event.args = tuple(number(item, args.get(place)) for place, item in enumerate(event.args))
    event.kwargs = {name: number(item, kwargs.get(name)) for name, item in event.kwargs.items()}
