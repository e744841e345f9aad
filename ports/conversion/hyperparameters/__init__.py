"""Which of the source's constructor arguments the port's `build` can take.

The source is made again with other values, and each of those variants is read and lowered too. An
argument is followed if one piece of code, with formulas in place of numbers, gives all of them.
Each argument first varies alone, which shows for certain what depends on it; then all vary at once.
The written `build` is at last run at the values of the last variant, against the source.
"""

from ports.checking.cases import Case, Cases
from ports.checking.judge import Judge
from ports.checking.worker import Runner
from ports.checking.written_port import WrittenPort
from ports.conversion import branches, verify_state
from ports.conversion.hyperparameters.config import draft_with_sizes
from ports.conversion.hyperparameters.search import Drafter, Search
from ports.conversion.hyperparameters.variants import Maker, Variant
from ports.conversion.reading import Reading
from ports.conversion.verify import output_views
from ports.errors import MismatchError
from ports.frameworks.writing import Draft, Port, PortVariant
from ports.report.result import Hyperparameter, Report


def draft_with_arguments(original: Reading, draft: Drafter) -> tuple[Draft, list[Variant]]:
    """The port's code, and the variants of the source that it holds for too."""
    step = original.graph.step  # which has layers that a variant, not being compiled, would lack
    if not original.constructor or (step and step.weights()):
        return draft([original.graph]), []
    maker = Maker(original, original.constructor)
    if original.constructor.trials:
        return draft_with_sizes(maker, draft)
    search = Search(maker, draft)
    search.run()
    return search.draft(search.followed, search.variants), search.variants


def prove(port: Port, variant: Variant, runner: Runner) -> list[str]:
    """Raise unless the written `build` gives the variant's outputs, when it has its weights.

    Gives what could not be compared.
    """
    built = port.variant
    assert built
    cases = Cases(variant.source, built.plan, variant.given)
    _prove_on(cases[1], cases, built, runner)
    verify_state.verify_variant(built, cases, runner)
    if not cases.has_branches:
        return []
    found = branches.coverage_of(
        port, cases, runner, WrittenPort.outputs_of_new, built.arguments, built.weights
    )
    for case in found.cases:
        _prove_on(case, cases, built, runner)
    return [
        f"other arguments of `build` in {branches.describe(side, port)}, since no input was found "
        "for that"
        for side in found.missed
    ]


def _prove_on(case: Case, cases: Cases, built: PortVariant, runner: Runner) -> None:
    arrays = [x.transpose(end.order) for x, end in zip(case.arrays, built.plan.inputs, strict=True)]
    answer = runner.ask(WrittenPort.outputs_of_new, built.arguments, built.weights, arrays)
    outputs, judge = answer.result(), Judge(cases, Report(ok=True))
    for place, (output, view) in enumerate(zip(outputs, output_views(built.plan), strict=True)):
        if found := judge.difference(case, place, output, view):
            raise MismatchError(
                "Verification failed, and nothing was written.",
                f"With the arguments {built.arguments}, output {place} differs {found.words}.",
            )


def add_to_report(report: Report, original: Reading, port: Port, variants: list[Variant]) -> None:
    for name, values in port.hyperparameters.items():
        report.hyperparameters.append(
            Hyperparameter(name, values[0], sorted({*values} - {values[0]}))
        )
    followed = variants[-1].values if variants else port.hyperparameters
    arguments = original.constructor.arguments if original.constructor else {}
    report.fixed_arguments = [name for name in arguments if name not in followed]
