"""Checking a language model's `generate` against the source's own greedy decoding."""

import numpy as np

from ports import tolerances
from ports.checking.cases import Cases
from ports.checking.worker import PortRaisedError, Runner
from ports.checking.written_port import WrittenPort
from ports.errors import ModelError
from ports.frameworks.source import Generating
from ports.graph.core import Graph, Value
from ports.graph.decoding import Decoding
from ports.ops.decoding import TokenPositions
from ports.ops.reduce import Reduce

NEW_TOKENS = 5
Inputs = dict[str, np.ndarray]


class GenerationError(Exception):
    """Why the port must do without `generate`."""


def refuse_stale_caches(graph: Graph) -> None:
    """Some rotary positions change with the longest one, which no short trial would show."""
    positions: set[Value] = set()
    for node in graph.all_nodes():
        if isinstance(node.op, TokenPositions) or positions.intersection(node.inputs):
            if isinstance(node.op, Reduce) and node.op.method == "amax":
                raise GenerationError(f"{node.origin.name} depends on the last position")
            positions.update(value for value in node.outputs if "int" in value.dtype)


def verify(source: Generating, decoding: Decoding, cases: Cases, runner: Runner) -> list[str]:
    """By each step's logits, since tokens alone hide most faults. Gives what was not compared."""
    inputs = _prompts(cases, decoding)
    answer = runner.ask(WrittenPort.generated, inputs, NEW_TOKENS)
    try:
        tokens, logits = source.generated(inputs, NEW_TOKENS)
        our_tokens, our_logits = answer.result()
    except (ModelError, PortRaisedError) as failure:
        raise GenerationError(str(failure)) from failure
    for row, (ours, theirs) in enumerate(zip(our_tokens, tokens, strict=True)):
        for step, token in enumerate(theirs):
            expected = logits[row, step]
            error = tolerances.relative_error(our_logits[row, step], expected)
            if error > tolerances.OUTPUTS:
                raise GenerationError(f"the logits of step {step + 1} differ by {error:.1e}")
            if ours[step] != token:
                if expected[token] - expected[ours[step]] <= 2 * error * np.abs(expected).max():
                    break  # two tokens tie, and the rows part here
                raise GenerationError(f"token {step + 1} differs")
            if token in decoding.ends:
                break
    settings = ", ".join(decoding.left_out)
    return [f"the source's {settings} for generating: `generate` is greedy"] if settings else []


def _prompts(cases: Cases, decoding: Decoding) -> Inputs:
    """Ordinary inputs, with the second row padded on the left."""
    names = [value.name for value in cases.graph.inputs]
    inputs = {name: x.copy() for name, x in zip(names, cases[1].arrays, strict=True)}
    if "decoder_input_ids" in inputs:
        inputs["decoder_input_ids"][:, 0] = (
            decoding.start
        )  # which the library would put before them
        inputs.get("decoder_attention_mask", np.ones(1)).fill(1)
    elif (mask := inputs.get("attention_mask")) is not None:
        mask.fill(1)
        mask[1:2, : mask.shape[1] // 2] = 0
    return inputs
