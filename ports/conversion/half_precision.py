"""Measuring a port in the half precision of its source. It is verified in float32."""

from ports import tolerances
from ports.checking.worker import PortRaisedError
from ports.checking.written_port import WrittenPort
from ports.conversion.verify import Verifier, output_views
from ports.report.result import HalfPrecision, Report, finite_or_none


def measure(dtype: str, verifier: Verifier, report: Report) -> None:
    cases, views = [case for case, _ in verifier.ordinary], output_views(verifier.port.plan)
    batches = [verifier.inputs(case.arrays) for case in cases]
    try:
        answers = verifier.runner.ask(WrittenPort.outputs_in, dtype, batches).result()
    except PortRaisedError as error:
        reason = str(error).partition(": ")[2]
        report.not_compared.append(f"the port in {dtype}, where it raises: {reason}")
        return
    errors = (
        tolerances.relative_error(output.astype("float32"), view(expected))
        for case, outputs in zip(cases, answers, strict=True)
        for output, view, expected in zip(outputs, views, case.outputs, strict=True)
        if expected.dtype.kind == "f" and expected.size
    )
    report.half_precision = HalfPrecision(dtype, finite_or_none(max(errors, default=0)))
