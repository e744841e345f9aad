"""Keras's optimizers, where PyTorch's take other steps, and what Keras does around a step."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn


class KerasSGD(torch.optim.SGD):
    """Keras's momentum holds past steps, not past gradients, which shows as the rate moves."""

    def __init__(self, parameters: Any, **options: Any) -> None:
        super().__init__(parameters, **options)
        self.register_step_pre_hook(KerasSGD.rescale)

    def rescale(self: Any, *_: Any) -> None:
        for group in self.param_groups:
            group["lr"] = max(group["lr"], 1e-20)  # at zero, the momentum still moves the weights
            ratio = group.get("last_lr", 1.0) / group["lr"]
            group["last_lr"] = group["lr"]
            for parameter in group["params"]:
                if ratio != 1 and "momentum_buffer" in self.state[parameter]:
                    self.state[parameter]["momentum_buffer"].mul_(ratio)


class KerasAdam(torch.optim.Adam):
    """Keras adds epsilon before the bias correction, so PyTorch's must shrink step by step."""

    def __init__(self, parameters: Any, **options: Any) -> None:
        super().__init__(parameters, **options)
        self.register_step_pre_hook(KerasAdam.correct_epsilon)

    def correct_epsilon(self: Any, *_: Any) -> None:
        for group in self.param_groups:
            reached = (p for p in group["params"] if p.grad is not None)
            step = float(next((self.state[p].get("step", 0) for p in reached), 0)) + 1
            group["eps"] = self.defaults["eps"] / (1 - group["betas"][1] ** step) ** 0.5


def moments(optimizer: Any, parameter: torch.Tensor, *names: str) -> list[torch.Tensor]:
    """Count a step, and give these averages, which start at zero."""
    state = optimizer.state[parameter]
    state["step"] = state.get("step", torch.tensor(0.0)) + 1
    for name in names:
        if name not in state:
            state[name] = torch.zeros_like(parameter)
    return [state[name] for name in names]


class KerasRMSprop(torch.optim.RMSprop):
    """Keras has epsilon inside the root, and the rate inside the momentum."""

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            names = ["square_avg"]
            if group["centered"]:
                names.append("grad_avg")
            if group["momentum"]:
                names.append("momentum_buffer")
            for parameter in (p for p in group["params"] if p.grad is not None):
                square, *others = moments(self, parameter, *names)
                gradient, alpha = parameter.grad, group["alpha"]
                size = square.lerp_(getattr(gradient, "squares", gradient**2), 1 - alpha)
                if group["centered"]:
                    size = size - others[0].lerp_(gradient, 1 - alpha).square()
                size = (size + group["eps"]).sqrt_()
                if group["momentum"]:
                    others[-1].mul_(group["momentum"]).addcdiv_(gradient, size, value=group["lr"])
                    parameter.data.sub_(others[-1])
                else:
                    parameter.data.addcdiv_(gradient, size, value=-group["lr"])


class KerasAdamax(torch.optim.Adamax):
    """Keras adds epsilon after the maximum, where it does not decay."""

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta_1, beta_2 = group["betas"]
            for parameter in (p for p in group["params"] if p.grad is not None):
                mean, largest = moments(self, parameter, "exp_avg", "exp_inf")
                mean.lerp_(parameter.grad, 1 - beta_1)
                largest.mul_(beta_2).clamp_(min=parameter.grad.abs())
                rate = group["lr"] / (1 - beta_1 ** float(self.state[parameter]["step"]))
                parameter.data.addcdiv_(mean, largest + group["eps"], value=-rate)


def squared(gradient: Any) -> torch.Tensor:
    """For an embedding, Keras 3 has the sum of each lookup's square."""
    return gradient.squares if hasattr(gradient, "squares") else gradient.square()


class KerasLion(torch.optim.Optimizer):
    def __init__(self, parameters: Any, lr: float = 1e-3, betas: Any = (0.9, 0.99)) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas})

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta_1, beta_2 = torch.tensor(group["betas"])  # rounded as Keras's, for equal signs
            for p in (p for p in group["params"] if p.grad is not None):
                (mean,) = moments(self, p, "exp_avg")
                p.data.sub_((mean * beta_1 + p.grad * (1 - beta_1)).sign_(), alpha=group["lr"])
                mean.mul_(beta_2).add_(p.grad * (1 - beta_2))


class KerasFtrl(torch.optim.Optimizer):
    """Follow the regularised leader: each step sets the weights anew from two sums."""

    def __init__(self, parameters: Any, lr: float = 1e-3, **options: Any) -> None:
        defaults = {"lr": lr, "lr_power": -0.5, "initial_accumulator_value": 0.1}
        strengths = {"l1": 0.0, "l2": 0.0, "l2_shrinkage": 0.0, "beta": 0.0}
        super().__init__(parameters, defaults | strengths | options)

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            lr, power = group["lr"], -group["lr_power"]
            for p in (p for p in group["params"] if p.grad is not None):
                if "sum" not in self.state[p]:
                    self.state[p]["sum"] = torch.full_like(p, group["initial_accumulator_value"])
                total, linear = moments(self, p, "sum", "linear")
                before, after = total**power, total.add_(squared(p.grad)) ** power
                gradient = p.grad + 2 * group["l2_shrinkage"] * p.data
                linear.add_(gradient - (after - before) / lr * p.data)
                quadratic = (after + group["beta"]) / lr + 2 * group["l2"]
                p.data.copy_((linear.clamp(-group["l1"], group["l1"]) - linear) / quadratic)


def restore(optimizer: Any, model: nn.Module, path: Path, prefix: str = "") -> None:
    """Load the step and the moments of each parameter that has its trained value."""
    trained = load_file(path.with_name("weights.safetensors"))
    parameters = list(model.named_parameters())
    for key, tensor in load_file(path).items():
        name, _, slot = key.removeprefix(prefix).rpartition(":")
        for own, p in parameters:  # a wrapper puts a prefix before each name
            if own.endswith(name) and p.equal(trained[name].to(p)):
                optimizer.state[p][slot] = tensor
    optimizer.load_state_dict(optimizer.state_dict())  # moves them to the device


def is_trained(model: nn.Module, folder: Path) -> bool:
    """Whether it holds any trained weight. Equal zeros or ones say nothing."""
    trained = load_file(folder / "weights.safetensors")
    return any(
        own.endswith(name) and p.equal(value.to(p)) and p.min() < p.max()
        for own, p in model.named_parameters()
        for name, value in trained.items()
    )


def schedule(optimizer: Any, rate: Any, step: int = 0) -> None:
    """Set the rate before each step, as a Keras schedule does, counting on from `step`."""
    for group in optimizer.param_groups:
        group["lr"] = rate(step) if callable(rate) else rate
    if not callable(rate):
        return

    def set_rate(*_: Any) -> None:
        for group in optimizer.param_groups:
            group["iterations"] = group.get("iterations", step) + 1
            group["lr"] = rate(group["iterations"] - 1)

    first = optimizer.register_step_pre_hook(set_rate)
    optimizer._optimizer_step_pre_hooks.move_to_end(first.id, last=False)  # others read the rate


def clip(optimizer: Any, kind: str, limit: float) -> None:
    """Clip before each step. Keras's `clipnorm` takes each tensor by itself."""

    def clip_gradients(*_: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None]
        gradients = [g._values() if g.is_sparse else g for g in gradients]
        if kind == "clipvalue" or not gradients:
            for gradient in gradients:
                gradient.clamp_(-limit, limit)
            return
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
        norms = norms if kind == "clipnorm" else norms.norm().expand_as(norms)
        for gradient, factor in zip(gradients, limit / norms.clamp(min=limit), strict=True):
            gradient.mul_(factor)

    optimizer.register_step_pre_hook(clip_gradients)


def decay(optimizer: Any, weight_decay: float, parameters: Iterable[torch.Tensor]) -> None:
    """Shrink these before each step. Keras's weight decay never goes through the gradient."""
    decayed = set(parameters)

    def shrink(*_: Any) -> None:
        for group in optimizer.param_groups:
            for p in group["params"]:
                if p.grad is not None and p in decayed:
                    p.data.mul_(1 - group["lr"] * weight_decay)

    optimizer.register_step_pre_hook(shrink)


def constrain_norm(
    weight: torch.Tensor, dims: tuple[int, ...], low: float, high: float, rate: float = 1.0
) -> None:
    """Keras's `MaxNorm`, `UnitNorm` and `MinMaxNorm`."""
    if not weight.requires_grad:
        return
    norms = torch.linalg.vector_norm(weight.data, dim=dims, keepdim=True)
    weight.data.mul_((rate * norms.clamp(low, high) + (1 - rate) * norms) / (norms + 1e-7))
