"""Checking `evaluate`, the metrics and the callbacks of a PyTorch port's `training.py`.

Each that fails is left out, and named in the report.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ports.checking import gradients
from ports.checking.cases import Case
from ports.checking.written_port import WrittenPort
from ports.conversion.training.sides import Sides
from ports.conversion.training.verify_callbacks import check_callback
from ports.conversion.training.verify_metrics import check_metric, term_of
from ports.errors import MismatchError, ModelError
from ports.frameworks.evaluator import Batch, Evaluator, Logs
from ports.graph.text import is_text
from ports.graph.training import UnportableError, made_up_targets
from ports.report.causes import Cause, Scope
from ports.report.result import Finding

EVALUATE = "`evaluate`"


class FitCheck:
    def __init__(self, sides: Sides, source: Evaluator, cases: list[Case]) -> None:
        """Make it before any step, which moves the running statistics."""
        self.sides, self.source, self.cases = sides, source, cases
        self.setup, self.fit = sides.setup, sides.setup.fit
        self.weights = sides.source.weights()

    def run(self, write: Callable[[], None]) -> None:
        """`write` writes the file again, from the setup."""
        if not self.setup.has_stock_step:
            self._leave_out_evaluate("it is computed in the training step")
        if self._metrics():
            write()
        while self._evaluate():
            write()
        if self._callbacks():
            write()
        self.sides.findings += self._findings()
        self.sides.result.metrics = [name for each in self.fit.metrics for name in each.logged]
        self.sides.result.callbacks = [each.stock.name for each in self.fit.callbacks]

    def _findings(self) -> Iterator[Finding]:
        for title, why in self.fit.left_out.items():
            message = f"training.py lacks {title}: {why.rstrip('.')}."
            yield Finding(Scope.TRAINING, Cause.NOT_PORTED, None, None, message, "Add it by hand.")
        for metric in self.fit.metrics:
            if metric.reads_logits:
                message = (
                    f"Keras computes {metric.name} from the logits, and the port from "
                    "probabilities clipped at 1e-7, so it is smaller on confident mistakes."
                )
                fix = "Watch the loss instead."
                yield Finding(Scope.TRAINING, Cause.NOT_PORTED, None, None, message, fix)

    # Each of these says whether it left something out.

    def _metrics(self) -> bool:
        before = [*self.fit.metrics]
        if before:
            self.sides.runner.load(self.sides.runner.folder)
        for metric in before:
            real = [case.outputs[metric.output] for case in self.cases]
            try:
                check_metric(self.sides, self.source, metric, real)
            except UnportableError as error:
                self.fit.leave_out(metric, str(error))
        return len(self.fit.metrics) < len(before)

    def _callbacks(self) -> bool:
        fit, failed = self.fit, []
        if fit.callbacks:
            self.sides.runner.load(self.sides.runner.folder)
        for place, callback in enumerate(fit.callbacks):
            try:
                if lacking := next(filter(self._is_left_out, callback.needs), None):
                    raise UnportableError(f"it needs {lacking}, which the port does not log")
                check_callback(self.sides, self.source, place)
            except UnportableError as error:
                failed.append((callback, str(error)))
        for callback, why in failed:
            fit.leave_out(callback, why)
        return bool(failed)

    def _is_left_out(self, name: str) -> bool:
        return f"the metric {name.removeprefix('val_')}" in self.fit.left_out

    def _evaluate(self) -> bool:
        fit, sides = self.fit, self.sides
        if not fit.evaluates:
            return False
        sides.runner.load(sides.runner.folder)
        sides.source.assign(self.weights)
        try:
            differing = self._differing(self._batches(weighted=False))
            if any(metric.weighted for metric in fit.metrics):
                with suppress(ModelError):  # so the source never gets such weights
                    differing |= self._differing(self._batches(weighted=True))
        except ModelError as error:
            return self._leave_out_evaluate(f"Keras's own `evaluate` fails: {error}")
        except MismatchError as error:
            return self._leave_out_metrics(str(error)) or self._leave_out_evaluate(str(error))
        if "loss" in differing:
            return self._leave_out_evaluate(
                "Keras's `evaluate` gives another loss than it trains on"
            )
        why = "Keras's `evaluate` gives another value"
        for metric in [each for each in fit.metrics if differing.intersection(each.logged)]:
            fit.leave_out(metric, why)
        for place in [place for place, name in fit.output_losses.items() if name in differing]:
            fit.left_out[f"the metric {fit.output_losses.pop(place)}"] = why
        return bool(differing)

    def _leave_out_metrics(self, why: str) -> bool:
        metrics = [*self.fit.metrics]
        for metric in metrics:
            self.fit.leave_out(metric, why)
        return bool(metrics)

    def _leave_out_evaluate(self, why: str) -> bool:
        """Without it, no metric could be checked."""
        self._leave_out_metrics(why)
        self.fit.evaluates = False
        if self.setup.has_stock_step:
            self.fit.left_out[EVALUATE] = why
        return True

    def _differing(self, batches: list[Batch]) -> set[str]:
        """The names of the port's logs that are not Keras's. Keras's others are left out."""
        answer = self.sides.runner.ask(WrittenPort.evaluate, [*map(self._as_ported, batches)])
        try:
            expected = self.source.evaluate(batches)
        except ModelError:
            with suppress(MismatchError):
                answer.result()
            raise
        actual = answer.result()
        if not self.setup.has_loss:
            actual.pop("loss"), expected.pop("loss", None)
        for name in (name for name in expected if name not in actual):
            self.fit.left_out.setdefault(f"the metric {name}", "it is not among the compiled ones")

        def agrees(name: str) -> bool:
            def rerun(nudge: gradients.Nudge) -> Logs:
                return {name: self._nudged(batches, nudge)[name]}

            return gradients.judge({name: actual[name]}, {name: expected[name]}, rerun)[name].ok

        return {name for name in actual if name not in expected or not agrees(name)}

    def _nudged(self, batches: list[Batch], nudge: gradients.Nudge) -> Logs:
        self.sides.source.assign({key: nudge(array) for key, array in self.weights.items()})
        moved = ([x if is_text(x) else nudge(x) for x in batch.inputs] for batch in batches)
        try:
            pairs = zip(batches, moved, strict=True)
            return self.source.evaluate([batch._replace(inputs=x) for batch, x in pairs])
        finally:
            self.sides.source.assign(self.weights)

    def _batches(self, weighted: bool) -> list[Batch]:
        terms = [term_of(self.setup, place) for place in range(len(self.setup.terms))]
        random, batches = np.random.default_rng(2), []
        for case in self.cases:
            targets = made_up_targets(terms, case.outputs, random)
            shape = case.outputs[0].shape[: -1 if 0 in self.setup.masks else 1]
            weights = random.uniform(0.5, 3, shape).astype(np.float32) if weighted else None
            batches.append(Batch(case.arrays, targets, weights))
        return batches

    def _as_ported(self, batch: Batch) -> tuple[Any, ...]:
        """Nested as the port's user passes it."""
        port, targets = self.sides.port, []
        for place, (target, order) in enumerate(
            zip(batch.targets, port.output_orders, strict=True)
        ):
            term = term_of(self.setup, place)
            targets.append(target.transpose(term.target_order(order) if term else order))
        inputs, graph = self.sides.as_ported(batch.inputs), port.plan.graph
        return _nested(inputs, graph.input_keys), _nested(targets, graph.output_keys), batch.weights


def _nested(arrays: list[np.ndarray], keys: list[str] | None) -> Any:
    if keys:
        return dict(zip(keys, arrays, strict=True))
    return arrays if arrays[1:] else arrays[0]
