"""Exporting any model to ONNX. The file takes its name only once it has been run and checked."""

import contextlib
import importlib
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ports import sources, tolerances
from ports.checking import cases
from ports.errors import PortsError, explained
from ports.files import atomic, refuse_overwrite
from ports.frameworks.host import borrowed
from ports.frameworks.onnx import MAX_FILE_BYTES, OPSET, Names, exported, open_session
from ports.graph.core import Graph
from ports.graph.layout import Plan
from ports.graph.names import Namespace, identifier
from ports.report.result import Report
from ports.sources.given import Given
from ports.sources.reading import outline_of


def export_onnx(
    model: Any,
    out: str | os.PathLike[str],
    *,
    opset: int | None = None,
    example: Any = None,
    input_shape: Any = None,
    force: bool = False,
    **options: Any,
) -> Report:
    """Write a model of either framework as one ONNX file, in its own layout, and prove the file.

    `options` are `weights`, `args`, `custom_objects` and `trust`, as in `convert`.
    """
    path, opset = Path(out), opset or OPSET
    refuse_overwrite(path, force)
    if sources.is_run(model) and not any(options.values()):
        from ports.runs.export import export_run

        error = export_run(Path(model), path, opset, force)
        return Report(ok=True, error=error, tolerance=tolerances.OUTPUTS)

    given = Given(input_shape, example)
    with borrowed():
        opened = sources.open_model(model, sources.Options(**options))
        source = sources.source_of(opened, given)
        graph = outline_of(source, given)
        checks = cases.Cases(source, Plan(graph), given)
        report = Report(True, not_compared=opened.not_compared, source=source.framework)
        names = _names(graph, len(checks[0].outputs))
        # An example with a batch of one would fix the batch at one.
        arrays = [np.concatenate([array, array]) for array in checks[0].arrays]
        framework = importlib.import_module(f"ports.frameworks.{opened.framework}.export")
        failures: list[PortsError] = []
        for exporter in framework.exporters(source, graph, names, arrays, opset):
            try:
                with contextlib.redirect_stdout(io.StringIO()):  # where they print failed graphs
                    proto = exported(exporter, opset)
                with atomic(path) as draft:
                    _save(proto, draft)
                    _check(draft, names, checks, report)
                    if (data := _data_file(draft)).exists():
                        refuse_overwrite(_data_file(path), force)
                        data.replace(_data_file(path))
                return report
            except PortsError as failure:
                failures.append(failure)
    raise type(failures[0])(*dict.fromkeys(line for failure in failures for line in failure.args))


def _names(graph: Graph, outputs: int) -> Names:
    namespace = Namespace()
    takes = [namespace.claim(identifier(value.name, "input")) for value in graph.inputs]
    plain = ["output"] if outputs == 1 else [f"output_{place}" for place in range(outputs)]
    return Names(takes, [namespace.claim(key) for key in graph.output_keys or plain])


def _data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _save(proto: onnx.ModelProto, path: Path) -> None:
    large = sum(len(tensor.raw_data) for tensor in proto.graph.initializer) > MAX_FILE_BYTES
    onnx.save(proto, path, "protobuf", save_as_external_data=large, location=_data_file(path).name)


def _check(path: Path, names: Names, checks: cases.Cases, report: Report) -> None:
    session = open_session(path)
    wanted = {entry.name for entry in session.get_inputs()}  # an unused input is left out
    report.error, report.tolerance, report.checked_shapes = 0.0, tolerances.OUTPUTS, []
    for case in checks:
        feed = {n: x for n, x in zip(names.inputs, case.arrays, strict=True) if n in wanted}
        with explained(f"onnxruntime cannot run the export on {[x.shape for x in case.arrays]}"):
            outputs = session.run(names.outputs, feed)
        errors = [*map(cases.output_error, outputs, case.outputs)]
        checks.judge(case, [], dict(zip(names.outputs, errors, strict=True)), report)
    checks.note_limits(report)
