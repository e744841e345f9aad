"""Why two training setups differ, from the checks that failed and from what is known of each."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ports.comparison.models.heads import head_of
from ports.comparison.models.matching import Matching
from ports.comparison.models.pairs import LayerPair
from ports.comparison.models.sides import Sides
from ports.comparison.training import loss_causes, optimizer_causes
from ports.comparison.training.explanation import USE_CONVERT, Explanation
from ports.comparison.training.steps import Check, Difference
from ports.conversion.training.verify_updates import SPARSE_GRADIENTS
from ports.graph.core import Note
from ports.graph.optimizers import Optimizer
from ports.graph.training import Setup, Term
from ports.ops.dense import Embedding
from ports.report.causes import Cause, Stage
from ports.report.result import Finding, finite_or_none

ADDED_LOSSES = (Cause.EXTRA_LOSS, Cause.ACTIVITY_REGULARIZER)
# A difference in one of these checks says nothing new after one in any of those.
FOLLOWS_FROM = {
    Check.GRADIENTS: {Check.LOSS},
    Check.IDLE_UPDATE: {Check.UPDATE},
    Check.SPARSE_UPDATE: {Check.UPDATE, Check.IDLE_UPDATE},
    Check.SCHEDULED_UPDATE: {Check.UPDATE, Check.IDLE_UPDATE, Check.PENALTY},
    Check.LATE_UPDATE: {Check.UPDATE, Check.IDLE_UPDATE, Check.PENALTY, Check.SCHEDULED_UPDATE},
}


@dataclass
class Facts:
    """What is known of the two setups. Settings that could not be read are None, or empty."""

    matching: Matching
    keras_masks_loss: bool  # it leaves masked steps out
    torch_has_hooks: bool  # on its optimizer, which may do the decaying
    keras_setup: Setup | None = None
    torch_optimizer: Optimizer | None = None
    # The loss on each output, in the order of Keras's outputs.
    keras_terms: list[Term | None] = field(default_factory=list)
    torch_terms: list[Term | None] = field(default_factory=list)
    torch_loss_is_stock: bool = False  # it is no more than its terms
    torch_markers: set[float] = field(default_factory=set)  # targets that its loss may leave out
    penalties_apart: bool = False  # as in `Steps`
    keras_own_methods: list[str] = field(default_factory=list)  # such as `train_step`
    rates_agree: bool = True

    @property
    def keras_added_losses(self) -> list[Note]:
        """A note for each layer that adds a term of its own to Keras's loss."""
        return [note for note in self.matching.graphs.keras.notes if note.cause in ADDED_LOSSES]

    def classes_weigh_alike(self) -> bool:
        """Whether both losses are known to give every class the same weight."""
        if not (self.keras_terms and self.torch_terms and self.torch_loss_is_stock):
            return False
        return not any(term and term.class_weight for term in self.keras_terms + self.torch_terms)


def explain(differences: dict[Check, Difference], facts: Facts) -> Iterator[Finding]:
    """The findings for the checks that failed."""
    for check in Check:
        if check not in differences or differences.keys() & FOLLOWS_FROM.get(check, ()):
            continue
        difference = differences[check]
        stage, pair = _stage_of(check, facts), difference.pair
        explanations = _from_settings(check, facts)
        if not explanations and check in (Check.SCHEDULED_UPDATE, Check.LATE_UPDATE):
            explanations = [_of_later_update(check, difference, facts)]
        if check in (Check.UPDATE, Check.IDLE_UPDATE) and (doubled := _with_two_biases(facts)):
            message = (
                "PyTorch's two biases both train, so their sum moves twice as far as Keras's one."
            )
            explanations.append(Explanation(Cause.TWO_BIASES, message, "Freeze bias_hh at zero."))
            pair = doubled
        if not explanations:
            if Check.PENALTY in differences:  # which changes the loss and the update too
                continue
            explanations = [_likeliest(stage, difference, facts)]
        names = pair.names if pair else Sides(None, None)
        for explanation in explanations:
            yield explanation.at_layers(stage, names, finite_or_none(difference.error))


def unlike_settings(facts: Facts) -> Iterator[Finding]:
    """Settings that differ, though a few steps may not show it."""
    for keras, torch in zip(facts.keras_terms, facts.torch_terms, strict=False):
        if keras and torch and not facts.keras_own_methods:
            explanations = list(loss_causes.of_settings(keras, torch))
            if facts.torch_loss_is_stock:
                explanations += loss_causes.of_class_weights(keras, torch)
            for explanation in explanations:
                yield explanation.at(Stage.LOSS)
    setup, optimizer = facts.keras_setup, facts.torch_optimizer
    if setup and optimizer and (optimizer.weight_decay or not facts.torch_has_hooks):
        decays = optimizer_causes.of_decay(setup.optimizer, optimizer, facts.penalties_apart)
        for explanation in decays:
            yield explanation.at(Stage.UPDATE)


def _stage_of(check: Check, facts: Facts) -> Stage:
    match check:
        case Check.PENALTY:
            return Stage.UPDATE if facts.penalties_apart else Stage.LOSS
        case Check.LOSS:
            return Stage.LOSS
        case Check.GRADIENTS:
            return Stage.GRADIENTS
        case Check.STATISTICS:
            return Stage.STATISTICS
    return Stage.UPDATE


def _from_settings(check: Check, facts: Facts) -> list[Explanation]:
    if check is Check.PENALTY:
        return [_of_penalties(facts)]
    if check is Check.LOSS:
        return _of_losses(facts)
    if check is Check.SPARSE_UPDATE:
        return [Explanation(Cause.SPARSE_GRADIENTS, *SPARSE_GRADIENTS)]
    setup, optimizer = facts.keras_setup, facts.torch_optimizer
    if _stage_of(check, facts) is Stage.UPDATE and setup and optimizer:
        return list(optimizer_causes.of_update(setup.optimizer, optimizer, facts.penalties_apart))
    return []


def _of_losses(facts: Facts) -> list[Explanation]:
    explanations: list[Explanation] = []
    graphs = facts.matching.graphs
    outputs = zip(graphs.keras.outputs, graphs.torch.outputs, strict=False)
    heads = [Sides(head_of(keras), head_of(torch)) for keras, torch in outputs]
    for keras, torch, their_heads in zip(facts.keras_terms, facts.torch_terms, heads, strict=False):
        if keras and torch:
            explanations += loss_causes.of_loss(keras, torch, their_heads)
    return explanations


def _of_penalties(facts: Facts) -> Explanation:
    if not facts.penalties_apart:
        message = "The two losses penalise the weights otherwise."
        fix = "Penalise the same tensors, by the same amounts."
    elif facts.torch_optimizer and facts.torch_optimizer.weight_decay:
        message = (
            "Keras's l2(x) is a weight_decay of 2x, added to the gradient, on the regularised "
            "tensors only."
        )
        fix = "Add x * w.square().sum() to the loss, or use parameter groups."
    else:
        message = "Keras penalises weights, and PyTorch does not."
        fix = "Add the penalty to the loss."
    return Explanation(Cause.L2_OR_WEIGHT_DECAY, message, fix)


def _of_later_update(check: Check, difference: Difference, facts: Facts) -> Explanation:
    message = f"The first updates agree, and the one with {difference.about} does not."
    if check is Check.LATE_UPDATE:
        fix = "Do in both optimizers what one does only in some steps."
        return Explanation(Cause.OPTIMIZER, message, fix)
    message += " The rates are equal there, but a scheduler may also change the momentum or decay."
    if facts.keras_setup and facts.keras_setup.optimizer.has_momentum:
        message += f" {optimizer_causes.UNLIKE_MOMENTUM}"
    return Explanation(Cause.SCHEDULE, message, USE_CONVERT)


def _with_two_biases(facts: Facts) -> LayerPair | None:
    """The first layer whose bias PyTorch holds in two parts that both train."""
    for pair in facts.matching.pairs:
        if any(weights.torch and weights.torch.twice for weights in pair.weights):
            return pair
    return None


def _likeliest(stage: Stage, difference: Difference, facts: Facts) -> Explanation:
    """For a difference that no setting explains."""
    occasion = f", with {difference.about}" if difference.about else ""
    message = f"The two differ in the {stage}{occasion}."
    if facts.keras_own_methods:
        message += f" The Keras model has its own {' and '.join(facts.keras_own_methods)}."
        return Explanation(Cause.OWN_STEP, message, "Do the same in PyTorch's loss or loop.")
    if stage is Stage.LOSS and facts.keras_masks_loss:
        message += " Keras leaves masked steps out of its loss."
        return Explanation(Cause.LOSS, message, "Leave the same steps out of PyTorch's loss.")
    if stage is Stage.GRADIENTS and _may_be_padding_row(difference, facts):
        message = "PyTorch never updates the row of its padding_idx, and Keras does."
        fix = "Leave out padding_idx, or mask those steps in both."
        return Explanation(Cause.PADDING_ROW, message, fix)
    setup, optimizer = facts.keras_setup, facts.torch_optimizer
    suspect = None
    if stage is Stage.UPDATE and setup and optimizer:
        suspect = optimizer_causes.last_suspect(setup, optimizer, facts.rates_agree)
    return suspect or Explanation(Cause.UNKNOWN, message, "Mend any other finding first.")


def _may_be_padding_row(difference: Difference, facts: Facts) -> bool:
    if not (difference.pair and isinstance(difference.pair.torch.op, Embedding)):
        return False
    return any(note.cause is Cause.PADDING_ROW for note in facts.matching.graphs.torch.notes)
