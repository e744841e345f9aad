"""`compare` and `transfer` between models of `transformers` and their twins in KerasHub.

    python -m benchmarks.twins [NAME ...]

It needs KerasHub, and so Keras 3.15. The oracle for a transfer is the two libraries' own outputs.
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ports
from benchmarks.twin_models import HUB_NAMES, TWINS, Sizes, Twins, text
from ports import tolerances
from ports.report.result import Report

SIZES = Sizes()
Outcome = tuple[str, str]  # what was tried, and what went wrong, if anything


@dataclass(frozen=True)
class Fault:
    """Of the PyTorch model. `layer` is part of the name of the first finding's PyTorch layer."""

    cause: str
    layer: str
    settings: dict[str, Any] | None = None
    plant: Callable[[Any], object] = lambda model: None


def _without_mask(path: str) -> Callable[[Any], object]:
    def drop(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"attention_mask": None}

    return lambda model: model.get_submodule(path).register_forward_pre_hook(drop, with_kwargs=True)


def _swapped(path: str, first: str, second: str) -> Callable[[Any], object]:
    def swap(model: Any) -> None:
        a, b = (model.get_submodule(f"{path}{name}") for name in (first, second))
        for x, y in zip(a.parameters(), b.parameters(), strict=True):
            x.data, y.data = y.data, x.data

    return swap


def _swap_thirds(model: Any) -> None:
    for parameter in model.h[1].attn.c_attn.parameters():
        query, key, value = parameter.data.chunk(3, -1)
        parameter.data = torch.cat([key, query, value], -1)


def _epsilon(path: str) -> Callable[[Any], object]:
    return lambda model: setattr(model.get_submodule(path), "eps", 1e-6)


FAULTS = {
    "bert": [
        Fault("epsilon", "embeddings.LayerNorm", {"layer_norm_eps": 1e-6}),
        Fault("different_activation", "layer.0.intermediate", {"hidden_act": "gelu"}),
        Fault("attention_heads", "layer.0.attention", {"num_attention_heads": 2}),
        Fault("mask", "layer.1.attention", plant=_without_mask("encoder.layer.1.attention.self")),
        Fault(
            "swapped_weights",
            "layer.1.attention",
            plant=_swapped("encoder.layer.1.attention.self.", "query", "key"),
        ),
        Fault(
            "weights",
            "layer.0.output.dense",
            plant=_swapped("encoder.layer.", "0.output.dense", "1.output.dense"),
        ),
    ],
    "distilbert": [
        Fault(
            "epsilon", "layer.1.sa_layer_norm", plant=_epsilon("transformer.layer.1.sa_layer_norm")
        ),
        Fault("different_activation", "layer.0.ffn", {"activation": "relu"}),
        Fault("attention_heads", "layer.0.attention", {"num_attention_heads": 8}),
        Fault("mask", "layer.1.attention", plant=_without_mask("transformer.layer.1.attention")),
        Fault(
            "swapped_weights",
            "layer.1.attention",
            plant=_swapped("transformer.layer.1.attention.", "k_lin", "v_lin"),
        ),
    ],
    "gpt2": [
        Fault("epsilon", "h.0.ln_1", {"layer_norm_epsilon": 1e-6}),
        Fault("different_activation", "h.0.mlp", {"activation_function": "gelu"}),
        Fault("attention_heads", "h.0.attn", {"num_attention_heads": 2}),
        Fault("scaling", "h.1.attn", {"scale_attn_by_inverse_layer_idx": True}),
        Fault("mask", "h.1.attn", plant=_without_mask("h.1.attn")),
        Fault("swapped_weights", "h.1.attn", plant=_swap_thirds),
    ],
    "llama": [
        Fault("epsilon", "layers.0.input_layernorm", {"rms_norm_eps": 1e-5}),
        Fault("different_activation", "layers.0.mlp", {"hidden_act": "gelu"}),
        Fault(
            "attention_heads",
            "layers.0.self_attn",
            {"num_attention_heads": 8, "num_key_value_heads": 4},
        ),
        Fault("positions", "layers.0.self_attn", {"rope_theta": 500_000.0}),
        Fault("mask", "layers.1.self_attn", plant=_without_mask("layers.1.self_attn")),
        Fault(
            "swapped_weights",
            "layers.1.mlp",
            plant=_swapped("layers.1.mlp.", "gate_proj", "up_proj"),
        ),
    ],
}


def _shaken(twins: Twins) -> tuple[Any, Any]:
    """With unrelated weights, which are large enough for attention to matter."""
    hub, model, random = twins.hub(SIZES), twins.torch(SIZES), np.random.default_rng(0)
    hub.set_weights([w + random.normal(0, 0.2, w.shape) for w in hub.get_weights()])
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return hub, model


def _unlike_outputs(hub: Any, model: Any, batch: dict[str, np.ndarray]) -> str:
    inputs = {name: x for name, x in batch.items() if HUB_NAMES[name] in hub.input}
    with torch.no_grad():
        expected = model(**{name: torch.tensor(x) for name, x in inputs.items()})[0].numpy()
    actual = hub({HUB_NAMES[name]: x for name, x in inputs.items()})
    actual = actual["sequence_output"] if isinstance(actual, dict) else actual
    error = tolerances.relative_error(np.asarray(actual), expected)
    return f"the outputs differ by {error:.1e}" if error > tolerances.OUTPUTS else ""


def _unless_equal(report: Report) -> str:
    if not (report.ok and report.layers):
        return "; ".join(f"{f.cause} at {f.torch}" for f in report.findings) or "no layers"
    return "".join(line for line in report.not_compared if "the steps" in line)


def _right(twins: Twins) -> Iterator[Outcome]:
    for title, order in (("PyTorch to Keras", -1), ("Keras to PyTorch", 1)):
        pair = _shaken(twins)
        first, second = pair[::order]
        only_weights = ports.compare(first, second).only_weights_differ
        yield f"before a transfer, {title}", "" if only_weights else "not only the weights differ"
        report = ports.transfer_weights(first, second)
        yield (
            f"transfer, {title}",
            _unless_equal(report) or _unlike_outputs(*pair, text(SIZES, 3, 13)),
        )
        yield f"compare, {title}", _unless_equal(ports.compare(first, second))


def _eager(twins: Twins) -> Iterator[Outcome]:
    """A query with nothing to attend to then gets a mean of values, where KerasHub gives zeros."""
    hub, model = _shaken(twins)
    model.set_attn_implementation("eager")
    report = ports.transfer_weights(model, hub)
    inputs = text(SIZES, 2, 9)
    inputs["attention_mask"][0, :3] = 0
    is_said = any("padded positions" in line for line in report.not_compared)
    is_true = bool(_unlike_outputs(hub, model, inputs))
    untrue = "" if is_said == is_true else "the report is wrong about padded positions"
    yield "eager, unlike where padded" if is_true else "eager", _unless_equal(report) or untrue


def _converted(twins: Twins) -> Iterator[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, port = Path(folder, "checkpoint"), Path(folder, "port")
        _shaken(twins)[1].save_pretrained(checkpoint)
        ports.convert(checkpoint, to="keras", out=port)
        yield "a checkpoint and its port", _unless_equal(ports.compare(checkpoint, port))


def _faulty(twins: Twins, faults: list[Fault]) -> Iterator[Outcome]:
    hub, right = _shaken(twins)
    ports.transfer_weights(right, hub)
    for fault in faults:
        model = twins.torch(SIZES, **fault.settings or {})
        model.load_state_dict(right.state_dict())
        fault.plant(model)
        report = ports.compare(hub, model)
        found = [finding for finding in report.findings if finding.scope == "inference"]
        is_placed = found and fault.layer in (found[0].torch or "")
        is_right = not report.ok and is_placed and {f.cause for f in found} == {fault.cause}
        yield f"fault: {fault.cause}", "" if is_right else _unless_equal(report) or "called equal"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TWINS)}")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    failures = []
    for name in parser.parse_args().names or TWINS:
        twins = TWINS[name]
        for outcomes in (
            _right(twins),
            _eager(twins),
            _faulty(twins, FAULTS[name]),
            _converted(twins),
        ):
            for title, failure in outcomes:
                print(f"{name:12}{title:38}{failure or 'ok'}", flush=True)
                failures.append(failure)
    print(f"{failures.count('')} of {len(failures)} are right.")
    return int(any(failures))


if __name__ == "__main__":
    sys.exit(main())
