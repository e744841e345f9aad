"""Making both training setups ready to run, from what the user gives."""

from ports.comparison.models.both import BothModels
from ports.comparison.models.matching import Matching
from ports.comparison.options import SetupOptions
from ports.comparison.training import user_batches
from ports.comparison.training.batches import Batch
from ports.comparison.training.made_up import make_up_batches
from ports.comparison.training.setups import SetupComparison
from ports.comparison.training.shares import compare_whole_steps
from ports.errors import ModelError, PortsError
from ports.framework import Framework
from ports.frameworks.keras import state
from ports.frameworks.keras.training import setup as keras_setup
from ports.frameworks.torch.training import lightning
from ports.frameworks.torch.training import setup as torch_setup
from ports.graph.training import Parts, UnportableError, class_weights
from ports.report.result import Report


def compare_setups(
    models: BothModels, matching: Matching, options: SetupOptions, report: Report
) -> None:
    """Add to the report how the two train. Both must hold Keras's weights."""
    # A model that is about to train may well be in training mode.
    report.findings = [finding for finding in report.findings if not finding.worked_around]
    compiled, opened = models.opened.keras.compiled, models.opened.torch
    module = opened.model if opened.whole is None else opened.whole
    parts, graph = _torch_parts(module, options, report), models.keras_graph
    if not compiled:
        raise PortsError("To compare training, the Keras model must be compiled.")
    class_weight = class_weights(parts.class_weight, graph.outputs[0].shape[-1] or 0)
    try:
        arrays = models.sample.arrays
        keras = keras_setup.Training(models.keras, graph, compiled, class_weight, arrays)
        if opened.whole is not None:
            keras.train_whole(models.opened.keras.whole)
        given = _given_batches(models, keras, options, report)
        if keras.holds_parts and not given:
            raise PortsError("Nothing says what the step takes. Pass `batches` or --data.")
        with torch_setup.training(module, models.torch.call, parts, opened.trust) as torch:
            batches = given or make_up_batches(models, keras, torch.loss, parts.targets)
            setups = SetupComparison(models, matching, keras, torch, report)
            if options.step:
                compare_whole_steps(setups, options.step, batches)
            else:
                setups.run(batches)
    except (UnportableError, ModelError) as error:
        raise PortsError(f"The setups cannot take a step: {str(error).rstrip('.')}.") from None


def _torch_parts(model: object, options: SetupOptions, report: Report) -> Parts:
    """A LightningModule supplies those that the user has left out."""
    parts = options.parts
    if options.step and parts.loss:
        raise PortsError("Give PyTorch's --loss or its whole --step, not both.")
    if options.step and parts.clip:
        raise PortsError("A whole --step does its own clipping. Leave out --clip.")
    if options.step and not parts.optimizer:
        raise PortsError("--step needs the --optimizer that it takes.")
    if parts.optimizer and (parts.loss or options.step):
        return parts
    if not lightning.brings_setup(model):
        raise PortsError("To compare training, give PyTorch's --optimizer and --loss.")
    own = lightning.configuration(model, parts)
    if why := next(iter(own.missing.values()), ""):
        raise PortsError(
            f"The module's own setup cannot be run, since {why}.",
            "Give its --optimizer, and its --loss or its whole --step.",
        )
    if own.parts.by_epochs and not own.parts.monitor:
        raise PortsError("The module's scheduler steps after each epoch. Pass --steps-per-epoch.")
    report.not_compared += own.left_out
    return own.parts


def _given_batches(
    models: BothModels, keras: keras_setup.Training, options: SetupOptions, report: Report
) -> list[Batch]:
    needs_targets = "train_step" not in state.own_methods(keras.model)
    if options.batches is not None:
        return user_batches.from_iterable(options.batches, keras.keys(), needs_targets)
    if options.data is None:
        return []
    found = user_batches.from_data(options.data, keras.keys())
    if keras.compiled.loss and not found[0].targets:
        report.not_compared.append("the steps on the data, which has no targets")
        return []
    if models.port is Framework.KERAS and not keras.holds_parts:
        for batch in found:  # which is in the layout of the first model
            pairs = zip(models.follower.adapters, batch.inputs, strict=False)
            batch.inputs = [adapter.undo_layout(array) for adapter, array in pairs]
    return found
