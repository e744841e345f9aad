"""Setting a trace in inference beside the trace in training."""

import dataclasses
import re
from collections import Counter
from typing import Any

from ports.frameworks.structures import flatten, mapped
from ports.frameworks.torch.events import Event, Ref
from ports.graph.core import Note
from ports.report.causes import Cause

# Calls whose plain arguments follow the mode. Their readers get those of training.
MODAL = re.compile(r"drop|_norm$|attention|^(lstm|gru|rnn_tanh|rnn_relu)$")
BY_HAND = "Add that to the port by hand."
Steps = tuple[list[Event], Any]  # calls, and the results that they lead to


def with_dropouts(inference: Steps, training: Steps) -> Steps:
    """With an idle dropout wherever training has one, as under `if self.training:`.

    Each dropout gets the key of the one that feeds the same call in training.
    """
    by_key = {event.key: event for event in training[0]}
    theirs, ours = (
        {event.results[0]: event for event in events if "dropout" in event.name}
        for events, _ in (training, inference)
    )
    events, added = list[Event](), dict[Event, Ref]()

    def dropped(ref: Ref, trained: Ref) -> Ref:
        if (dropout := theirs.get(trained)) is None:
            return ref
        if ref in ours:
            ours[ref].key = dropout.key
            return ref
        if dropout not in added:
            events.append(_idle(dropout, ref))
            added[dropout] = events[-1].results[0]
        return added[dropout]

    def rewired(structure: Any, trained: object) -> Any:
        refs, others = ([r for r in flatten(s) if isinstance(r, Ref)] for s in (structure, trained))
        if len(refs) != len(others) or not theirs.keys() & others:
            return structure
        new = map(dropped, refs, others)
        return mapped(lambda item: next(new) if isinstance(item, Ref) else item, structure)

    for event in inference[0]:
        if "dropout" not in event.name and (other := by_key.get(event.key)):
            event.args, event.kwargs = rewired(
                (event.args, event.kwargs), (other.args, other.kwargs)
            )
        events.append(event)
    return events, rewired(inference[1], training[1])


def _idle(dropout: Event, x: Ref) -> Event:
    rest, kwargs = mapped(lambda a: False if a is True else a, (dropout.args[1:], dropout.kwargs))
    result = dataclasses.replace(x, array=None, name="")
    return Event(
        dropout.name,
        dropout.function,
        (x, *rest),
        kwargs,
        dropout.origin,
        dropout.key,
        None,
        [result],
    )


def settings(event: Event) -> str:
    """Its arguments, with parameters and buffers by name."""
    return repr(mapped(lambda a: a.name if isinstance(a, Ref) else a, (event.args, event.kwargs)))


def _work(events: list[Event], outputs: object) -> Counter[tuple[str, str, str]]:
    """The work on data that reaches the outputs or a buffer."""
    needed = {item for item in flatten(outputs) if isinstance(item, Ref)}
    found = Counter[tuple[str, str, str]]()
    for event in reversed(events):
        refs = event.refs
        stores = refs and refs[0].name and getattr(event.function, "__name__", "").endswith("_")
        is_asked = event.name in ("bool", "item") and not event.results  # by a branch
        if stores or is_asked or needed.intersection(event.results):
            needed.update(refs)
            if event.name != "dropping" and any(ref.array is None for ref in event.results):
                arguments = "" if MODAL.search(event.name) else settings(event)
                found[event.origin.name, event.name, arguments] += 1
    return found


def differences(inference: Steps, training: Steps) -> list[Note]:
    """A note for each outermost module that works otherwise in training, and each lost dropout."""
    ours, theirs = _work(*inference), _work(*training)
    names = dict.fromkeys(name for name, *_ in (ours - theirs) + (theirs - ours))
    lost = {name for name, function, _ in theirs - ours if "dropout" in function}
    notes = []
    for name in names:
        message = "It computes something else in training; the port always does as in inference."
        if name in lost:
            message += " That includes a dropout."
        if name in lost or name.rpartition(".")[0] not in names:
            notes.append(Note(Cause.TRAINING_BRANCH, name, message, BY_HAND))
    return notes
