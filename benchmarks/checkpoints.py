"""Real checkpoints from the Hugging Face Hub, which this downloads.

    python -m benchmarks.checkpoints answers PORTS --photo cat.jpg --speech words.wav [NAME...]
    python -m benchmarks.checkpoints generating PORTS
    python -m benchmarks.checkpoints converting google-bert/bert-base-uncased

PORTS is a folder for the ports. Those that it has already are not converted again.
"""

import argparse
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io.wavfile
import scipy.signal
import torch
import transformers
from PIL import Image

from benchmarks.timing import ENVIRONMENT, interleaved, python
from ports import tolerances
from ports.frameworks.torch.huggingface import hub

GPT2 = "distilbert/distilgpt2"
CHECKPOINTS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    GPT2,
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
    "openai/whisper-tiny",
)
TEXTS = [
    "translate English to German: The house is wonderful, and so is its garden.",
    "I liked the",
]
NEW_TOKENS, SAMPLES_A_SECOND, ROUNDS = 32, 16_000, 3
FLOOR = """
import runpy, sys, numpy as np, torch, transformers
ids = np.ones((1, 11), "int64")
transformers.AutoModel.from_pretrained(sys.argv[1])(torch.tensor(ids))
port = runpy.run_path(sys.argv[2])["load"]()
port(dict.fromkeys(port.input, ids))
"""


def port_of(name: str, ports: Path) -> dict[str, Any]:
    folder = ports / name.replace("/", "_")
    if not (folder / "model.py").exists():
        python("-m", "ports", "convert", f"hf:{name}", "--to", "keras", "--out", folder)
    return runpy.run_path(str(folder / "model.py"))


def real_inputs(name: str, model: Any, options: argparse.Namespace) -> dict[str, np.ndarray]:
    if model.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return dict(processor(Image.open(options.photo), return_tensors="np"))
    if model.main_input_name == "input_features":
        rate, samples = scipy.io.wavfile.read(options.speech)
        sound = scipy.signal.resample_poly(samples / 2**15, SAMPLES_A_SECOND, rate)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        return dict(extractor(sound, sampling_rate=SAMPLES_A_SECOND, return_tensors="np"))
    return tokens_of(name, model, TEXTS)


def tokens_of(name: str, model: Any, texts: list[str]) -> dict[str, np.ndarray]:
    goes_on = model.can_generate() and not model.config.is_encoder_decoder
    side = "left" if goes_on else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(texts, padding=True, return_tensors="np"))


def tensors(inputs: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(array) for key, array in inputs.items()}


def generators(
    model: Any, code: dict[str, Any], port: Any, inputs: dict[str, np.ndarray]
) -> list[Callable[[], np.ndarray]]:
    """The source's greedy decoding, without the settings that a port lacks, and the port's."""
    names = ("decoder_start_token_id", "eos_token_id", "pad_token_id")
    special = {name: getattr(model.generation_config, name) for name in names}
    model.generation_config = transformers.GenerationConfig(**special, max_new_tokens=NEW_TOKENS)
    first, *others = (key for key in port.input if key in inputs)
    keywords = {key: inputs[key] for key in others}
    return [
        lambda: transformers.GenerationMixin.generate(model, **tensors(inputs)).numpy(),
        lambda: code["generate"](port, inputs[first], NEW_TOKENS, **keywords),
    ]


def answers(options: argparse.Namespace) -> None:
    for name in options.names or CHECKPOINTS:
        code, model = port_of(name, options.ports), hub.load(name, trust=False)
        port, inputs, said = code["load"](), real_inputs(name, model, options), ""
        inputs = {key: array for key, array in inputs.items() if key in port.input}
        if model.can_generate():
            expected, actual = (run() for run in generators(model, code, port, inputs))
            said = f"; {expected.size} tokens are equal: {np.array_equal(actual, expected)}"
            if model.config.is_encoder_decoder:
                inputs["decoder_input_ids"] = expected
        with torch.no_grad():
            wanted = model(**tensors(inputs))
        if "pixel_values" in inputs:
            inputs["pixel_values"] = np.moveaxis(inputs["pixel_values"], 1, -1)
        errors = (
            tolerances.relative_error(np.asarray(output), wanted[key].numpy())
            for key, output in port(inputs).items()
        )
        print(f"{name}: outputs differ by {max(errors):.1e}{said}", flush=True)


def seconds(run: Callable[[], object]) -> Callable[[], float]:
    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return timed


def generating(options: argparse.Namespace) -> None:
    for name in options.names or [GPT2]:
        code, model = port_of(name, options.ports), hub.load(name, trust=False)
        runs = generators(model, code, code["load"](), tokens_of(name, model, TEXTS[1:]))
        first = [seconds(run)() for run in runs]
        source, port = interleaved(ROUNDS, *map(seconds, runs))
        print(f"{name}: source {source:.2f} s, port {port:.2f} s ({first[1]:.1f} s to compile)")


def time_and_memory(*arguments: object) -> tuple[float, float]:
    """In seconds and gigabytes, of a Python process and its children together. It needs Linux."""
    start, peak = time.perf_counter(), 0
    command = [sys.executable, *map(str, arguments)]
    quietly = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=ENVIRONMENT, **quietly) as process:  # type: ignore[call-overload]
        while process.poll() is None:
            with suppress(OSError, TypeError):  # one has just ended
                lists = Path(f"/proc/{process.pid}/task").glob("*/children")
                ids = [process.pid, *(each for file in lists for each in file.read_text().split())]
                peak = max(peak, sum(map(_kilobytes, ids)))
            time.sleep(0.1)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed")
    return time.perf_counter() - start, peak / 1e6


def _kilobytes(process: object) -> int:
    found = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) if found else 0


def converting(options: argparse.Namespace) -> None:
    name = str(options.ports)
    weights = sum(weight.nbytes for weight in hub.load(name, trust=False).parameters()) / 1e9
    _, imports = time_and_memory("-c", "import keras, torch, transformers.modeling_utils")
    with tempfile.TemporaryDirectory() as out:
        taken, memory = time_and_memory(
            "-m", "ports", "convert", f"hf:{name}", "--to=keras", f"--out={out}"
        )
        floor, _ = time_and_memory("-c", FLOOR, name, Path(out) / "model.py")
    print(f"{name}: {taken:.1f} s, against {floor:.1f} s to load both and call each once")
    print(f"  {memory:.1f} GB, against {imports:.1f} GB of imports and {weights:.2f} GB of weights")


def main() -> None:
    jobs = {job.__name__: job for job in (answers, generating, converting)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("ports", type=Path, help="for `converting`, the checkpoint's name")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--photo", type=Path)
    parser.add_argument("--speech", type=Path, help="a WAV file of one channel and 16 bits")
    options = parser.parse_intermixed_args()
    jobs[options.job](options)


if __name__ == "__main__":
    main()
