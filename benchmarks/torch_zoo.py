"""Convert the smallest member of every torchvision family, and some of timm's, and print a table.

Weights are random, with calibrated BatchNorm statistics, but for timm's pretrained ResNet-18. Each
port also runs on Keras's torch and JAX backends, and both sides are exported to ONNX.
Needs `pip install timm`.
"""

import argparse
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import python, wall_time
from ports import tolerances

TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3
    maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18
    resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 vit_b_32
    wide_resnet50_2 deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large
"""
TIMM = """
    resnet18.a1_in1k convnextv2_atto deit_tiny_patch16_224 ghostnet_050 mixer_s32_224
    mobilevit_xxs poolformer_s12 repvgg_a0 res2net50_48w_2s resnest14d tf_efficientnet_lite0
"""
NAMES = [*TORCHVISION.split(), *(f"timm/{name}" for name in TIMM.split())]


def side_of(name: str) -> int:
    return (
        299 if name == "inception_v3" else 256 if "mobilevit" in name or "swin_v2" in name else 224
    )


def build(name: str) -> Any:
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name[5:])
    from torchvision import models

    segments = name in models.list_models(models.segmentation)
    return models.get_model(name, **{"weights_backbone": None} if segments else {})


def prepare(name: str, folder: str) -> None:
    """Save the weights, and an input with its outputs."""
    import torch

    torch.manual_seed(0)
    model, images = build(name), torch.randn(8, 3, side_of(name), side_of(name))
    with torch.no_grad():
        if "." in name:
            import timm

            model = timm.create_model(name[5:], pretrained=True)
        else:
            for weight in model.parameters():
                if weight.min() == weight.max():  # biases, scales and some heads
                    weight += torch.randn_like(weight) * (0.1 if weight.dim() == 1 else 0.02)
            for module in model.modules():
                if hasattr(module, "running_mean"):
                    module.momentum = 1.0
            model.train()(images)
        output = model.eval()(images[:2])
    torch.save(model.state_dict(), f"{folder}/weights.pt")
    output = output["out"] if isinstance(output, dict) else output
    np.savez(f"{folder}/case.npz", x=images[:2].numpy(), y=output.numpy())


def backend_error(folder: str) -> float:
    """For a process whose KERAS_BACKEND is set."""
    case, port = np.load(f"{folder}/case.npz"), runpy.run_path(f"{folder}/port/model.py")["load"]()
    output = port.predict(np.moveaxis(case["x"], 1, -1), verbose=0)
    output = output["out"] if isinstance(output, dict) else output
    return tolerances.relative_error(np.moveaxis(output, -1, 1), case["y"])


def row(name: str, folder: Path, steps: list[str]) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    port, here = folder / "port", "from benchmarks.torch_zoo import *"
    if not (folder / "case.npz").exists():
        python("-c", f"{here}; prepare({name!r}, {str(folder)!r})")
    source = "benchmarks.torch_zoo:build", "--args", json.dumps({"name": name}), "--force"
    flags = "--weights", folder / "weights.pt", f"--input-shape=3,{side_of(name)},{side_of(name)}"
    seconds = wall_time("-m", "ports", "convert", *source, *flags, "--to=keras", "--out", port)
    python("-m", "ruff", "check", "--isolated", "--no-cache", port)
    report = json.loads((port / "report.json").read_text())
    lines = len((port / "model.py").read_text().splitlines())
    cells = [name, str(lines), f"{seconds:.0f}", f"{report['error']:.0e}"]
    for backend in ("torch", "jax") if "backends" in steps else ():
        choice = f"import os; os.environ['KERAS_BACKEND'] = {backend!r}"
        error = float(python("-c", f"{choice}; {here}; print(backend_error({str(folder)!r}))"))
        if error > report["tolerance"]:
            raise RuntimeError(f"{name} differs by {error:.1e} on the {backend} backend")
        cells.append(f"{error:.0e}")
    for model in ((*source, *flags), (port, "--force")) if "onnx" in steps else ():
        said = python("-m", "ports", "export", *model, "--out", folder / "model.onnx")
        cells.append(f"{float(said.split('within ')[1].split()[0].rstrip('.')):.0e}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--out", type=Path, help="keep the weights and the ports here")
    parser.add_argument(
        "--also", nargs="*", default=["backends", "onnx"], help="what else to check"
    )
    options = parser.parse_args()
    failures = 0
    print("| model | lines | seconds | error | on torch | on JAX | its ONNX | the port's |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            try:
                cells = row(name, (options.out or Path(scratch)) / name, options.also)
                print(f"| {' | '.join(cells)} |", flush=True)
            except RuntimeError as error:
                failures += 1
                print(error, file=sys.stderr)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
