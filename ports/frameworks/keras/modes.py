"""What a model's trace in training has that its trace in inference lacks."""

import re
from collections import Counter
from typing import Any

from ports.frameworks.keras.branches import loop_graphs, sides_of
from ports.frameworks.keras.owners import owned_ops, with_sides
from ports.frameworks.keras.trace import Key, Trace
from ports.graph.core import Origin

TRAINING_ONLY = ("Dropout", "Gaussian", "Rand", "Mix", "Mosaic", "Solarization")


def has_draws(trace: Trace) -> bool:
    ops = (op.type for op, _ in with_sides(trace, owned_ops(trace, trace.graph)))
    drops = any(call.whole and call.whole.kind == "dropout" for call in trace.calls)
    return drops or any(re.match("Random|TruncatedNormal|Multinomial", kind) for kind in ops)


def differing_layers(inference: Trace, training: Trace) -> list[Origin]:
    """The layers whose own ops depend on `training`."""

    def contents(trace: Trace) -> Counter[tuple[Key, Any]]:
        found: Counter[tuple[Key, Any]] = Counter()
        for op, call in with_sides(trace, owned_ops(trace, trace.graph)):
            is_step = op.type not in ("Identity", "Placeholder") and not (
                sides_of(op) or loop_graphs(op)
            )
            if call and not call.whole and is_step:
                value = op.get_attr("value").SerializeToString() if op.type == "Const" else None
                found[call.key, (op.type, value)] += 1
        for call in trace.calls:
            if call.whole and not any(word in call.whole.kind for word in TRAINING_ONLY):
                found[call.key, call.whole.kind] += 1
        return found

    ours, theirs = contents(inference), contents(training)
    origins = {call.key: call.origin for call in (*inference.calls, *training.calls)}
    return [
        origins[key] for key in dict.fromkeys(key for key, _ in (ours - theirs) + (theirs - ours))
    ]
