"""Keras's optimizers that take each weight as a whole, and so depend on how it is laid out."""

from typing import Any

import torch

from torch_impl.compat.optimizers import moments, squared


class LayerwiseOptimizer(torch.optim.Optimizer):
    """`layouts` says how Keras sees a parameter, where that is not as one weight of its shape.

    Each is a shape, whose first dim counts Keras's weights, and the two dims that form a matrix.
    """

    def __init__(self, parameters: Any, layouts: Any = None, **defaults: Any) -> None:
        super().__init__(parameters, defaults)
        self.layouts = layouts or {}

    def layout(self, p: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.layouts.get(p, ((1, *p.shape), (1, 2) if p.dim() > 1 else ()))

    def norms(self, p: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """For each of Keras's weights in `p`, shaped to broadcast over its layout."""
        shape, _ = self.layout(p)
        norms = values.reshape(shape[0], -1).square().sum(1).sqrt()
        return norms.view(-1, *[1] * (len(shape) - 1))

    def change(self, p: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
        raise NotImplementedError

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.data.sub_(self.change(p, group).reshape(p.shape))


class KerasLamb(LayerwiseOptimizer):
    """Adam's direction, at a length that is in proportion to the weight's norm."""

    def __init__(
        self, parameters: Any, lr: float = 1e-3, betas: Any = (0.9, 0.999), **options: Any
    ) -> None:
        super().__init__(parameters, **{"lr": lr, "betas": betas, "eps": 1e-7} | options)

    def change(self, p: Any, group: dict[str, Any]) -> torch.Tensor:
        mean, square = moments(self, p, "exp_avg", "exp_avg_sq")
        (beta_1, beta_2), step = group["betas"], float(self.state[p]["step"])
        mean.lerp_(p.grad, 1 - beta_1)
        square.lerp_(squared(p.grad), 1 - beta_2)
        size = (square / (1 - beta_2**step)).sqrt_() + group["eps"]
        update = (mean / (1 - beta_1**step) / size).reshape(self.layout(p)[0])
        own, length = self.norms(p, p.data), self.norms(p, update)
        return group["lr"] * torch.where((own > 0) & (length > 0), own / length, 1) * update


class KerasAdafactor(LayerwiseOptimizer):
    """As Keras does, it holds the factored variance at full size."""

    def __init__(self, parameters: Any, lr: float = 1e-3, **options: Any) -> None:
        defaults = {"lr": lr, "beta2_decay": -0.8, "eps": (1e-30, 1e-3), "d": 1.0}
        super().__init__(parameters, **defaults | options)

    def change(self, p: Any, group: dict[str, Any]) -> torch.Tensor:
        (held,), (shape, dims) = moments(self, p, "variance"), self.layout(p)
        step = float(self.state[p]["step"])
        held.lerp_(squared(p.grad) + group["eps"][0], step ** group["beta2_decay"])
        variance = held.reshape(shape)
        if dims:
            rows, columns = (variance.mean(dim, keepdim=True) for dim in dims)
            variance = rows / rows.mean(dims, keepdim=True) * columns
            held.copy_(variance.reshape(p.shape))
        update = p.grad.reshape(shape) / variance.sqrt()
        root = (p.numel() / shape[0]) ** 0.5
        sizes = (squared(p.grad).reshape(shape) / variance).sqrt()
        update /= (self.norms(p, sizes) / root / group["d"]).clamp(min=1)
        scale = (self.norms(p, p.data) / root).clamp(min=group["eps"][1])
        return min(group["lr"], step**-0.5) * scale * update


class KerasMuon(LayerwiseOptimizer):
    """Orthogonalised momentum for matrices, and AdamW for the rest."""

    def __init__(self, parameters: Any, undecayed: Any = (), **options: Any) -> None:
        defaults = {
            **{"lr": 1e-3, "momentum": 0.95, "nesterov": True, "rms_rate": 0.2, "ns_steps": 5},
            **{"ns_coefficients": (3.4445, -4.775, 2.0315), "weight_decay": 0.0, "eps": 1e-7},
            **{"betas": (0.9, 0.999), "adam_lr_ratio": 1, "adam_weight_decay": 0.004},
        }
        super().__init__(parameters, **defaults | options)
        self.undecayed = set(undecayed)

    def change(self, p: Any, group: dict[str, Any]) -> torch.Tensor:
        shape, dims = self.layout(p)
        is_matrix = len(dims) == 2 and len(shape) == 3
        shrink = group["weight_decay" if is_matrix else "adam_weight_decay"]
        if shrink and p not in self.undecayed:
            p.data.mul_(1 - group["lr"] * shrink)
        return group["lr"] * (self.muon(p, group) if is_matrix else self.adam(p, group))

    def adam(self, p: Any, group: dict[str, Any]) -> torch.Tensor:
        mean, square = moments(self, p, "exp_avg", "exp_avg_sq")
        (beta_1, beta_2), step = group["betas"], float(self.state[p]["step"])
        mean.lerp_(p.grad, 1 - beta_1)
        square.lerp_(squared(p.grad), 1 - beta_2)
        factor = group["adam_lr_ratio"] * (1 - beta_2**step) ** 0.5 / (1 - beta_1**step)
        return factor * mean / (square.sqrt() + group["eps"])

    def muon(self, p: Any, group: dict[str, Any]) -> torch.Tensor:
        (velocity,), (shape, _) = moments(self, p, "exp_avg"), self.layout(p)
        velocity.add_(p.grad + velocity * (group["momentum"] - 1))
        x = p.grad + group["momentum"] * velocity if group["nesterov"] else velocity
        x = x.reshape(shape) / (self.norms(p, x) + 1e-7)
        is_tall, (a, b, c) = shape[1] > shape[2], group["ns_coefficients"]
        x = x.mT if is_tall else x
        for _ in range(group["ns_steps"]):  # Newton-Schulz
            gram = x @ x.mT
            x = a * x + (b * gram + c * gram @ gram) @ x
        if group["rms_rate"] is not None:
            x = x * max(shape[1:]) ** 0.5 * group["rms_rate"]
        return x.mT if is_tall else x
