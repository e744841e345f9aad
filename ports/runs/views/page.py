"""The page of `ports report`: runs laid over each other, and sweeps."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from ports.errors import PortsError
from ports.report.page import write_page
from ports.runs.sweeps.folder import SweepFolder
from ports.runs.views.runs import MAX_RUNS, RunsView
from ports.runs.views.sweep import SweepView
from ports.runs.wording import brief

TEMPLATE = Path(__file__).parent / "templates" / "training.html"


def write_report(folders: Sequence[Path], out: Path, say: Callable[[str], None]) -> None:
    paths = list(dict.fromkeys(folders))
    sweeps = [path for path in paths if SweepFolder(path).results_file.is_file()]
    runs = [path for path in paths if path not in sweeps]
    if len(runs) > MAX_RUNS:
        raise PortsError(f"A page shows up to {MAX_RUNS} runs, and these are {len(runs)}.")
    write_page(
        out,
        TEMPLATE,
        sweeps=[SweepView(SweepFolder(path).read()) for path in sweeps],
        runs=RunsView(runs, cache(say)) if runs else None,
        brief=brief,
    )
