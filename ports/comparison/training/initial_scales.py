"""Comparing a new PyTorch model's weights with what Keras's initialisers would draw."""

import math

from ports.comparison.models.matching import Matching
from ports.comparison.models.sides import differ
from ports.comparison.training.explanation import Explanation
from ports.graph.core import Initializer
from ports.report.causes import Cause, Stage
from ports.report.result import Finding

MIN_VALUES = 200  # for a standard deviation to be measured well enough
MAX_RATIO = 1.25  # between two deviations, beyond which it is not one draw's luck
FIX = "Initialise it as Keras does: by default, nn.init.xavier_uniform_ and zero biases."


def compare_initial_scales(matching: Matching) -> list[Finding]:
    findings = []
    for pair in matching.pairs:
        main = pair.weights[0]
        if not (main.keras and main.torch) or main.torch.array.size < MIN_VALUES:
            continue
        keras = _deviation_of(main.keras.root.initializer)
        if keras is None:
            continue
        torch = float(main.torch.array.std())
        if not 1 / MAX_RATIO < torch / keras < MAX_RATIO:
            what = f"The deviation of the initial {main.role}"
            message = differ(what, f"{keras:.3g}", f"{torch:.3g}")
            explanation = Explanation(Cause.INITIAL_SCALE, message, FIX)
            findings.append(explanation.at_layers(Stage.START, pair.names))
    return findings


def _deviation_of(initializer: Initializer | None) -> float | None:
    match initializer:
        case Initializer("variance", (scale, *_, fan)):
            return math.sqrt(scale / fan)
        case Initializer("uniform", (low, *_, high)):
            return (high - low) / math.sqrt(12)
    return None
