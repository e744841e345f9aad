"""Comparing two whole steps, one optimizer's share at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ports.comparison.models.both import BothModels
from ports.comparison.models.matching import Matching
from ports.comparison.training.batches import Batch
from ports.comparison.training.explanation import Explanation
from ports.comparison.training.paired_weights import PairedWeights, torch_names
from ports.comparison.training.setups import SetupComparison
from ports.comparison.training.steps import Steps
from ports.comparison.training.whole_steps import WholeSteps
from ports.errors import PortsError
from ports.frameworks.keras.training import setup as keras_setup
from ports.frameworks.keras.training.whole_step import Share, ShareLearner, narrowed
from ports.frameworks.structures import as_one
from ports.frameworks.torch.training import setup as torch_setup
from ports.frameworks.torch.training.steps import Tensors
from ports.frameworks.torch.training.whole_step import WholeStep
from ports.graph.training import Setup, UnportableError
from ports.report.causes import Cause, Stage
from ports.report.result import Report

LIMITS = [
    "what PyTorch's step does only in some steps, and what it logs",
    "penalties too small to show in a gradient",
]


def compare_whole_steps(setups: SetupComparison, users_step: Any, all_batches: list[Batch]) -> None:
    models, keras, torch, report = setups.models, setups.keras, setups.torch, setups.report
    step = WholeStep(torch, users_step, lambda *batch: _packed(models, *batch))
    torch.learner.backward, first = step.backward, all_batches[0]
    with keras.running(eagerly=True, kind=ShareLearner) as learner:
        assert isinstance(learner, ShareLearner)
        learner.replays, learner.updaters = True, []
        learner.inlines = not torch.hooked
        steps = WholeSteps(learner, torch, step, models, setups.weights)
        steps.prepare(first)
        report.findings += [*steps.unlike_draws(first), *steps.unlike_scheduling()]
        shares, reached = [*learner.shares.values()], step.reached()
        _refuse_unpaired(learner, reached, setups.weights)
        report.findings += [*steps.unlike_clipping(first), *steps.unlike_effects(first)]
        for share in shares:
            names = torch_names(setups.weights.in_torch(share.weights))
            step.focus = _partners(names, reached)
            if not step.focus:
                message = f"No PyTorch optimizer updates {next(iter(share.weights)).name}."
                fix = "Give its partner to one."
                report.findings.append(Explanation(Cause.FROZEN, message, fix).at(Stage.UPDATE))
                continue
            with torch.restoring():
                both = narrowed(keras, share), torch.narrowed(step.focus, names)
                ShareComparison(setups.facts.matching, *both, report, steps, share).run(all_batches)
        report.not_compared += steps.observed.not_compared
    report.findings = [x for i, x in enumerate(report.findings) if x not in report.findings[:i]]
    report.losses = {}
    report.not_compared += LIMITS


def _packed(models: BothModels, inputs: Tensors, targets: Tensors) -> tuple[Any, Any]:
    """What Keras takes in a dict, so does the step."""
    naming = models.torch.input_naming
    x = as_one(inputs, naming.names if naming.keyed else None)
    return x, as_one(targets, models.keras_graph.output_keys)


def _refuse_unpaired(
    keras: ShareLearner, reached: dict[str, set[str]], weights: PairedWeights
) -> None:
    if not keras.shares:
        raise PortsError("Keras's step uses no optimizer that the model holds.")
    if keras.unknown:
        raise PortsError(
            f"Keras's step trains {keras.unknown[0]}, which its `call` does not use.",
            "Make each part a Keras model with an Input, held under the same name in both.",
        )
    paired = torch_names([*weights.torch.values()])
    if others := sorted(set().union(*reached.values()) - paired):
        raise PortsError(
            f"PyTorch's step trains {others[0]}, which was paired with no weight of Keras's.",
            "Give both models that weight, or freeze it.",
        )


def _partners(names: set[str], reached: dict[str, set[str]]) -> list[str]:
    """The optimizer that updates just these, which is then used up, or all that update any."""
    for key, own in reached.items():
        if own == names and any(names & other for k, other in reached.items() if k != key):
            del reached[key]
            return [key]
    return [key for key, own in reached.items() if own & names]


class ShareComparison(SetupComparison):
    def __init__(
        self,
        matching: Matching,
        keras: keras_setup.Training,
        torch: torch_setup.Training,
        report: Report,
        whole: WholeSteps,
        share: Share,
    ) -> None:
        super().__init__(whole.models, matching, keras, torch, report)
        self.whole, self.share = whole, share

    def _read_settings(self) -> None:
        """Those of the optimizers, to name causes by."""
        setup = Setup([])
        roots = dict.fromkeys(weight.root for weight in self.weights.in_torch(self.share.weights))
        with suppress(UnportableError):
            self.keras.describe_optimizers(setup)
            if not setup.missing:
                if self.whole.keras.inlines:
                    setup.optimizer.clipping, setup.constraints = None, {}
                self.facts.keras_setup = setup
                self.facts.torch_optimizer = self.torch.describe([*roots])

    @contextmanager
    def _stepping(self, batch: Batch) -> Iterator[Steps]:
        whole = self.whole
        whole.keras.look_at(self.share, self.keras.optimizer)
        steps = WholeSteps(whole.keras, self.torch, whole.step, self.models, self.weights)
        with steps.restoring():
            steps.prepare(batch)
            yield steps
