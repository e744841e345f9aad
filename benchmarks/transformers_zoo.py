"""How many architectures of `transformers` convert to Keras, as their users call them.

    python -m benchmarks.transformers_zoo [TYPE...] [--read-only | --no-search] [--cache FILE]

It takes every fourth of `AutoModel`'s types in alphabetical order, and passes over those that
`transformers_models` cannot make small and run. Each port is compared with its source at a length
and a padding that the conversion was not given.
"""

import argparse
import contextlib
import functools
import importlib
import os
import signal
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a checkpoint as their backbone

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from benchmarks.coverage import (
    Outcome,
    Results,
    Status,
    WrongResultError,
    measure,
    outcome_of,
    show,
    worst,
)
from benchmarks.transformers_models import PassedOverError, shrunk
from ports import tolerances
from ports.conversion import hyperparameters
from ports.conversion.forms import forms
from ports.frameworks.torch.huggingface import pretrained_parts
from ports.frameworks.torch.huggingface.examples import Example, has_placeholders

TITLE, MAX_SECONDS = "transformers_zoo", 120
PICKED = sorted(MODEL_MAPPING_NAMES)[::4]
MODALITIES = {"input_ids": "text", "pixel_values": "image", "input_": "sound"}


class OutOfTime(BaseException):
    """Passes every `except Exception`."""


def names() -> list[str]:
    return [name for name in PICKED if not isinstance(_made(name), PassedOverError)]


@functools.cache
def _made(name: str) -> tuple[Any, Example] | PassedOverError:
    try:
        return shrunk(name)
    except PassedOverError as error:
        return PassedOverError(*error.args)  # without the models in its traceback


def run(name: str, read_only: bool) -> list[Outcome]:
    if isinstance(made := _made(name), PassedOverError):
        raise SystemExit(f"{name} {': '.join(made.args)}")
    work = _draft if read_only else _convert_and_compare
    try:
        with _time_limit():
            return [outcome_of(functools.partial(work, *made))]
    except OutOfTime:
        return [Outcome(Status.REFUSED, f"it took over {MAX_SECONDS} s of CPU time")]


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _draft(model: Any, example: Example) -> None:
    forms(model, "keras")


def _convert_and_compare(model: Any, example: Example) -> None:
    porting = importlib.import_module("tests.conversion.to_torch.porting")  # it has no types
    ported = porting.convert(model, to="keras")
    inputs, expected = _other_inputs(model, example)
    taken = {end.name: end.axes for end in ported.report.inputs}
    try:
        outputs = ported.model({n: x.transpose(np.argsort(taken[n])) for n, x in inputs.items()})
    except Exception as error:
        raise WrongResultError(f"the port raises where its source runs: {error}") from error
    if outputs.keys() != expected.keys():
        raise WrongResultError(f"it gives {[*outputs]}, and its source {[*expected]}")
    for end in ported.report.outputs:
        actual = np.asarray(outputs[end.name]).transpose(end.axes)
        if (gap := tolerances.relative_error(actual, expected[end.name])) > tolerances.OUTPUTS:
            raise WrongResultError(f"{end.name} differs by {gap:.1e} of its scale")


def _other_inputs(model: Any, example: Example) -> tuple[Example, Example]:
    """Longer than the example, if the source takes that, and with the source's outputs."""
    random = np.random.default_rng(1)
    for part in pretrained_parts(model):
        part.config.use_cache = False
    for longer in (("ids", "mask", "input_"), ("ids", "mask"), ()):
        inputs = {
            name: _other(name, x, any(word in name for word in longer), random)
            for name, x in example.items()
        }
        with contextlib.suppress(Exception), torch.no_grad():
            outputs = model(**{name: torch.tensor(x) for name, x in inputs.items()})
            return inputs, dict(_named(outputs))
    raise RuntimeError("the source takes no other inputs")


def _other(name: str, x: np.ndarray, is_longer: bool, random: np.random.Generator) -> np.ndarray:
    """Four rows. Of a text, the second is padded on the left, and the third on the right."""
    x = x[np.arange(4) % len(x)]
    if x.dtype.kind == "f":
        axis = int(np.argmax(x.shape[1:])) + 1
        shape = [n + (n // 2 + 3) * (is_longer and a == axis) for a, n in enumerate(x.shape)]
        return random.normal(size=shape).astype(x.dtype)
    if is_longer:  # at the start, so that a text keeps its one last token
        x = np.concatenate([x[:, random.integers(0, 3, x.shape[1] + 5)], x], axis=1)
    if name.endswith("attention_mask"):
        x[1, :5], x[2, -9:] = 0, 0
    return x


def _named(item: object, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(item, torch.Tensor):
        yield name, item.numpy()
    elif isinstance(item, dict | list | tuple):
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _named(part, f"{name}_{key}" if name else str(key))


def _modality(model: Any, example: Example) -> str:
    kinds = {next((m for s, m in MODALITIES.items() if n.startswith(s)), "") for n in example}
    kinds.discard("")
    if kinds == {"text"} and has_placeholders(model.config):
        return "the text path of a mixed model"
    return kinds.pop() if len(kinds) == 1 else "mixed"


def _without_search() -> contextlib.AbstractContextManager[object]:
    def as_it_is(original: Any, draft: Any) -> Any:
        return draft([original.graph]), []

    return mock.patch.object(hyperparameters, "draft_with_arguments", as_it_is)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", help="only these")
    parser.add_argument("--read-only", action="store_true", help="trace and draft, and no more")
    parser.add_argument("--no-search", action="store_true", help="find no hyper-parameters")
    parser.add_argument("--cache", type=Path, help="a JSON file; what converted is not run again")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with _without_search() if options.no_search else contextlib.nullcontext():
        results = measure(TITLE, options.types, options.read_only, options.cache)
    passed_over, by_modality = defaultdict(list), defaultdict[str, Results](dict)
    for name in options.types or PICKED:
        if isinstance(made := _made(name), PassedOverError):
            passed_over[made.args[0]].append(name)
        else:
            by_modality[_modality(*made)][name] = results[name]
    for why, types in passed_over.items():
        print(f"passed over, as it {why}: {len(types)} ({', '.join(types)})")
    for modality, found in sorted(by_modality.items()):
        show(modality, found)
    show(TITLE, results)
    statuses = {worst(outcomes).status for outcomes in results.values()}
    return 1 if statuses - {Status.CONVERTED, Status.REFUSED} else 0


if __name__ == "__main__":
    # `measure` imports this module by its name, and must share its models.
    sys.exit(importlib.import_module(f"benchmarks.{TITLE}").main())
