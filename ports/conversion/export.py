"""Exporting any model to ONNX. The file takes its name only once it has been run and checked."""

import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ports import sources
from ports.checking.cases import Cases
from ports.checking.effects import refuse_rare_updates, stateless
from ports.checking.judge import Judge, View
from ports.codegen.names import Namespace, identifier
from ports.codegen.plan import Plan
from ports.errors import ModelError, PortsError, reason, users_code
from ports.files import WriteError, new_file
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.host import borrowed
from ports.frameworks.onnx import (
    EXPORT_THE_REST,
    MAX_FILE_BYTES,
    OPSET,
    RUNTIME_PREAMBLE,
    Names,
    exported,
    open_session,
)
from ports.frameworks.onnx_nan import keep_nan
from ports.graph.core import Graph
from ports.graph.text import has_text
from ports.ops.complex_keras import Complex
from ports.ops.complex_parts import Polar
from ports.ops.fourier import Fourier
from ports.ops.sampling import drawing_layers
from ports.ops.stft import InverseStft, Stft
from ports.ops.tables import ID_OPS
from ports.report.result import Report
from ports.sources.given import Given, InputShape
from ports.sources.reading import outline_of


def export_onnx(
    model: Any,
    out: str | os.PathLike[str],
    *,
    opset: int | None = None,
    example: Any = None,
    input_shape: InputShape = None,
    force: bool = False,
    **options: Any,
) -> Report:
    """Write a model of either framework as one ONNX file, in its own layout, and prove the file.

    `options` are `weights`, `args`, `custom_objects` and `trust`, as in `convert`.
    """
    path, opset = Path(out), opset or OPSET
    if sources.is_run(model) and not any(options.values()):
        return sources.export_run(Path(model), path, opset, force)

    given = Given(input_shape, example)
    with borrowed(), new_file(path, force, [model, example, *options.values()]) as draft:
        opened = sources.open_model(model, sources.Options(**options))
        source = sources.source_of(opened, given)
        with stateless(source, given):
            graph = outline_of(source, given)
        refuse_rare_updates(graph.signature)
        _refuse_text_and_tables(graph)
        if random_layers := drawing_layers(graph):
            raise PortsError(
                f"{random_layers[0]} draws random numbers in inference, so an export cannot be "
                "checked against the model.",
                "Make the noise an input, or export the parts before and after the draw.",
            )
        checks = Cases(source, Plan(graph), given)
        names = _names(graph, len(checks[0].outputs))
        # An example with a batch of one would fix the batch at one.
        arrays = [np.concatenate([array, array]) for array in checks[0].arrays]
        adapter = ADAPTERS[opened.framework]
        failures: list[PortsError] = []
        for exporter in adapter.exporters(source, graph, names, arrays, opset):
            report = Report(
                True, not_compared=[*opened.not_compared], source=source.framework.label
            )
            try:
                proto = exported(exporter, opset)
                keep_nan(proto.graph, opset)
                _save(proto, draft)
                _check(draft, names, Judge(checks, report))
                return report
            except WriteError:
                raise
            except PortsError as failure:
                failures.append(failure)
        _refuse_complex_values(graph)
        lines = (line for failure in failures for line in failure.args)
        raise type(failures[0])(*dict.fromkeys(lines))


def _refuse_text_and_tables(graph: Graph) -> None:
    advice = "Export the part of the model that takes ids."
    if has_text([*graph.inputs, *graph.outputs]):
        raise PortsError("The model takes or gives text, which an export cannot.", advice)
    for node in graph.all_nodes():
        if isinstance(node.op, ID_OPS):
            layer = f"{node.origin.name} ({node.origin.kind})"
            raise PortsError(f"{layer} has no counterpart in an export.", advice)


def _refuse_complex_values(graph: Graph) -> None:
    """For an export that failed. The exporters write only some uses of them."""
    for node in graph.all_nodes():
        if isinstance(node.op, Fourier | Stft | InverseStft | Polar | Complex):
            raise PortsError(
                f"{node.origin.name} ({node.origin.kind}) computes with complex numbers in a way "
                "that the exporter cannot write.",
                "Export the model without its Fourier transforms, and compute those outside.",
            )


def _names(graph: Graph, outputs: int) -> Names:
    namespace = Namespace()
    takes = [namespace.claim(identifier(value.name, "input")) for value in graph.inputs]
    plain = ["output"] if outputs == 1 else [f"output_{place}" for place in range(outputs)]
    return Names(takes, [namespace.claim(key) for key in graph.output_keys or plain])


def _data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _save(proto: onnx.ModelProto, path: Path) -> None:
    _data_file(path).unlink(missing_ok=True)  # onnx would add to that of an earlier attempt
    large = sum(len(tensor.raw_data) for tensor in proto.graph.initializer) > MAX_FILE_BYTES
    onnx.save(proto, path, "protobuf", save_as_external_data=large, location=_data_file(path).name)


def _check(path: Path, names: Names, judge: Judge) -> None:
    try:
        session = open_session(path)
    except PortsError as error:
        raise _faulty_file("load", error.__cause__ or error) from error
    wanted = {entry.name for entry in session.get_inputs()}  # an unused input is left out

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        feed = {n: x for n, x in zip(names.inputs, arrays, strict=True) if n in wanted}
        with users_code():
            return session.run(names.outputs, feed)

    cases = itertools.chain((judge.cases[0], judge.cases[1]), judge.further_cases())
    views: list[View] = [np.asarray] * len(names.outputs)
    try:
        for case, outputs in judge.answers(cases, run):
            judge.require(case, dict(zip(names.outputs, outputs, strict=True)), views)
    except ModelError as error:
        raise _faulty_file("run", error) from error
    judge.conclude(layers_agree=False)


def _faulty_file(verb: str, error: BaseException) -> PortsError:
    why = reason(ModelError(RUNTIME_PREAMBLE.sub("", str(error))))
    problem = f"The exporter wrote a step that onnxruntime cannot {verb}, so nothing was kept"
    return PortsError(f"{problem}: {why}", EXPORT_THE_REST)
