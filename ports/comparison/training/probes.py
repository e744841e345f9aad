"""Steps that are made up to show differences which ordinary batches would hide."""

from contextlib import suppress
from dataclasses import replace

from ports.checking.steps import GRADIENT_SIZES
from ports.comparison.training import batches, later_updates
from ports.comparison.training.batches import Batch
from ports.comparison.training.causes import Facts
from ports.comparison.training.schedules import RateComparison
from ports.comparison.training.steps import Steps
from ports.errors import ModelError
from ports.frameworks.keras.training import optimizer as keras_optimizer
from ports.frameworks.keras.training import setup as keras_setup
from ports.graph.training import Term

MUCH_LATER = 1_000_000  # steps


def probe_updates(
    steps: Steps, batch: Batch, facts: Facts, keras: keras_setup.Training, rates: RateComparison
) -> None:
    """Penalties, decay, constraints, embeddings, and updates far into a run."""
    real = steps.compare_gradients(batch).keras.gradients
    # With a loss from the model itself, more than penalties may bypass PyTorch's outputs.
    if not (facts.keras_added_losses or steps.keras.own_methods):
        steps.compare_penalties(batch)
    later_updates.compare_where_schedule_changes(steps, keras, real, rates.stretches)
    later_updates.compare_long_run(steps, keras, real, max_steps=rates.alike_for)
    # During a warm-up, rounding hides most of an update.
    with steps.restoring(), keras_optimizer.moved_on(keras.source, keras.optimizer, rates.warm_up):
        steps.torch.move_on(rates.warm_up)
        steps.compare_idle_updates()
        if rates.warm_up:
            for size in GRADIENT_SIZES:
                steps.compare_update(real, size)
        if steps.keras.rows:  # its optimizer gets an embedding's gradient row by row
            with suppress(ModelError):  # the models take no batch of this size
                steps.compare_sparse_update(batch.with_rows([0, 0, 1], "repeated ids"))


def probe_gradients(steps: Steps, batch: Batch, facts: Facts, padding: set[float]) -> None:
    """Another batch size, padded inputs, unusual targets, and a much later step."""
    variants = [
        batches.resized(batch),
        *batches.padded(batch, padding),
        *batches.with_unusual_targets(batch, facts.keras_terms, facts.torch_markers),
    ]
    for variant in variants:
        with suppress(ModelError), steps.restoring():  # one of them never trains on such
            steps.compare_gradients(variant)
    if steps.keras.own_methods:
        with steps.restoring():
            steps.keras.skip_ahead(MUCH_LATER)
            steps.compare_gradients(replace(batch, about=f"{MUCH_LATER:,} steps taken"))


def probe_classes(steps: Steps, batch: Batch, facts: Facts) -> None:
    """A loss may weigh one class otherwise, and a few batches hold only some."""
    if facts.classes_weigh_alike() and not steps.keras.own_methods:
        return
    outputs = facts.matching.graphs.keras.outputs
    for index, (target, output) in enumerate(zip(batch.targets, outputs, strict=False)):
        term = facts.keras_terms[index] if facts.keras_terms else None
        if classes := batches.count_classes(target, output, term):
            _probe_each_class(steps, batch, index, classes, term)


def _probe_each_class(
    steps: Steps, batch: Batch, index: int, classes: int, term: Term | None
) -> None:
    covered = 0
    with suppress(ModelError), steps.restoring():  # one of them takes no such batch
        for variant, held in batches.with_each_class(batch, index, classes, term):
            steps.compare_gradients(variant)
            covered = held.stop
    if covered < classes:
        steps.observed.not_compared.append(
            f"the loss on those of the classes {covered:,} to {classes - 1:,} that the "
            "batches do not hold"
        )


def probe_unknown_losses(steps: Steps, batch: Batch, facts: Facts) -> None:
    """Nothing says which targets such a loss is for, so odd ones give a remark, not a finding."""
    if facts.keras_terms and facts.torch_loss_is_stock:
        return
    line = "a loss that is hand-written or has no port, on targets unlike those in the batches"
    if not facts.keras_terms:
        variants = batches.with_odd_targets(batch)
        if differing := [variant.about for variant in variants if not steps.agree_on(variant)]:
            kinds = " and on ".join(dict.fromkeys(differing))
            line += f": the two differ on {kinds} targets, so pass such batches if they can occur"
    steps.observed.not_compared.append(line)
