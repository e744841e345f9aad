"""How much of three lists that others keep can be converted.

    python -m benchmarks.coverage [opinfo|keras_ops|keras_layers] [NAME...] [--cache FILE]

A list is a module of this package with two functions: `names()`, and `run(name, read_only)`, which
gives an `Outcome` for each sample of that entry. An entry counts only if all its samples convert.
"""

import argparse
import dataclasses
import importlib
import json
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ports.errors import Defect, MismatchError, PortsError

LISTS = ("opinfo", "keras_ops", "keras_layers")


class Status(StrEnum):
    """From the best to the worst."""

    CONVERTED = "converted"
    REFUSED = "refused"
    MISMATCHED = "mismatched"  # the conversion's own check stopped a wrong port
    CRASHED = "crashed"
    WRONG = "wrong"  # the conversion passed, and the benchmark's comparison did not


@dataclass(frozen=True)
class Outcome:
    status: Status
    reason: str = ""


Results = dict[str, list[Outcome]]


def outcome_of(convert_and_compare: Callable[[], object]) -> Outcome:
    """The function raises `WrongResultError` where its own comparison fails."""
    try:
        convert_and_compare()
    except WrongResultError as error:
        return Outcome(Status.WRONG, str(error))
    except MismatchError as error:
        return Outcome(Status.MISMATCHED, " ".join(error.args))
    except PortsError as error:
        return Outcome(Status.REFUSED, _gist(error))
    except (Exception, Defect) as error:
        cause = error.__cause__ if isinstance(error, Defect) and error.__cause__ else error
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        return Outcome(Status.CRASHED, f"{type(cause).__name__} at {place}: {cause!s:.300}")
    return Outcome(Status.CONVERTED)


class WrongResultError(Exception):
    """A port that passed its conversion differs from its source."""


def _gist(error: PortsError) -> str:
    """The first problem of a list, without the layer's name; else the first line."""
    problems = [line for line in error.args if re.match(r"  \S", line)]  # a skeleton is deeper
    return problems[0].partition("): ")[2] or problems[0].strip() if problems else error.args[0]


def worst(outcomes: list[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: list(Status).index(outcome.status))


def measure(title: str, names: list[str], read_only: bool, cache: Path | None) -> Results:
    """With a cache, an entry that converted before is run again only if it is named."""
    module, known = importlib.import_module(f"benchmarks.{title}"), _cached(cache, title)
    results = {}
    for name in names or module.names():
        if not names and name in known and worst(known[name]).status is Status.CONVERTED:
            results[name] = known[name]
            continue
        results[name] = module.run(name, read_only)
        print(f"{name}: {worst(results[name]).status.value}", file=sys.stderr, flush=True)
        if cache:
            _remember(cache, title, name, results[name])
    return results


def _cached(cache: Path | None, title: str) -> Results:
    stored = json.loads(cache.read_text()) if cache and cache.exists() else {}
    return {
        name: [Outcome(Status(status), reason) for status, reason in rows]
        for name, rows in stored.get(title, {}).items()
    }


def _remember(cache: Path, title: str, name: str, outcomes: list[Outcome]) -> None:
    stored = json.loads(cache.read_text()) if cache.exists() else {}
    stored.setdefault(title, {})[name] = [dataclasses.astuple(outcome) for outcome in outcomes]
    cache.write_text(json.dumps(stored))


def show(title: str, results: Results) -> None:
    entries: dict[Status, list[str]] = defaultdict(list)
    for name, outcomes in results.items():
        passed, outcome = _converted(outcomes), worst(outcomes)
        entries[outcome.status].append(f"{name} ({passed} of {len(outcomes)}): {outcome.reason}")
    samples = [outcome for outcomes in results.values() for outcome in outcomes]
    whole = _share(len(entries[Status.CONVERTED]), len(results))
    print(f"{title}: {whole} convert, and {_share(_converted(samples), len(samples))} samples")
    for status in list(Status)[1:]:
        print(f"  {status.value}: {len(entries[status])}")
        for line in entries[status]:
            print(f"    {line}")


def _converted(outcomes: list[Outcome]) -> int:
    return sum(outcome.status is Status.CONVERTED for outcome in outcomes)


def _share(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.1%})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("list", nargs="?", choices=LISTS, help="all three, if none is given")
    parser.add_argument("names", nargs="*", help="only these entries")
    parser.add_argument("--read-only", action="store_true", help="trace and draft, and no more")
    parser.add_argument("--cache", type=Path, help="a JSON file; what converted is not run again")
    options = parser.parse_args()
    statuses = set()
    for title in [options.list] if options.list else LISTS:
        results = measure(title, options.names, options.read_only, options.cache)
        show(title, results)
        statuses |= {worst(outcomes).status for outcomes in results.values()}
    return 1 if statuses - {Status.CONVERTED, Status.REFUSED} else 0


if __name__ == "__main__":
    # The lists import this module by its name, and must share its classes.
    sys.exit(importlib.import_module("benchmarks.coverage").main())
