"""Comparing by outputs alone: models of one framework, an ONNX file, or models of text."""

from ports import sources
from ports.checking.cases import Cases
from ports.checking.effects import refuse_rare_updates, stateless
from ports.codegen.plan import Plan
from ports.comparison.models.follower import Follower, unknown_inputs
from ports.comparison.models.outputs import OutputComparison
from ports.comparison.options import Options
from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks.adapter import TORCH
from ports.report.result import Report
from ports.sources.given import Given
from ports.sources.reading import outline_of


def compare_outputs(
    first: sources.Opened, second: sources.Opened, given: Given, options: Options
) -> Report:
    report = _compare(first, second, given, options, _second_leads(first, second, given, options))
    report.not_compared.append("the layers: that needs a Keras model and a PyTorch model")
    return report


def compare_text_models(
    first: sources.Opened, second: sources.Opened, given: Given, options: Options
) -> Report:
    """Keras leads, since its layers tell which words to try."""
    if options.training or options.carry:
        raise PortsError("Models that take or give text are compared only by their outputs.")
    report = _compare(first, second, given, options, second.framework is Framework.KERAS)
    report.not_compared.append("the layers: a PyTorch model that works on text cannot be traced")
    return report


def _compare(
    first: sources.Opened,
    second: sources.Opened,
    given: Given,
    options: Options,
    second_leads: bool,
) -> Report:
    if not (first.trained and second.trained):
        raise PortsError("Only these models' outputs can be compared, so both need their weights.")
    if second_leads:
        leading, following, titles = second, first, ("second", "first")
    else:
        leading, following, titles = first, second, ("first", "second")

    leader = sources.source_of(leading, given)
    with stateless(leader, given):
        cases = Cases(leader, Plan(outline_of(leader, given)), given)
    refuse_rare_updates(cases.graph.signature)
    for_follower = Given(None, None)
    if following.framework is Framework.TORCH:
        for_follower.specs = unknown_inputs(leader)
    shape = cases[0].shapes[0]
    follower = Follower(
        sources.source_of(following, for_follower),
        cases,
        title=f"The {titles[1]} model",
        are_images=[False for _ in leader.inputs],
        # An image has fewer channels than rows.
        leader_is_channels_last=len(shape) < 2 or shape[-1] <= shape[1],
    )

    report = Report(ok=False)
    outputs = OutputComparison(cases, follower, report)
    outputs.run(options.data, titles)
    outputs.conclude(accept_logits=options.accept_logits, layers_agree=False)
    return report


def _second_leads(
    first: sources.Opened, second: sources.Opened, given: Given, options: Options
) -> bool:
    """The leader must know its inputs. It had better be live, so that its rounding is measured."""
    if given.specs:  # which are the first model's
        return False
    if not _knows_its_inputs(first):
        return True
    only_second_is_live = (
        first.framework is Framework.ONNX and second.framework is not Framework.ONNX
    )
    return only_second_is_live and _knows_its_inputs(second) and not options.data


def _knows_its_inputs(model: sources.Opened) -> bool:
    if model.framework is not Framework.TORCH or model.input_shapes:
        return True
    return TORCH.own_example(model.model) is not None
