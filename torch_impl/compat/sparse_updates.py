"""Keras's optimizers get an embedding's gradient as a row for each id, and PyTorch's their sums.

Where ids repeat, Keras clips those rows, and Keras 3 adds up their squares.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_impl.compat.optimizers import moments


class LookupGradients:
    """The gradient of each id that an embedding has looked up since `zero_grad`."""

    def __init__(self, embedding: Any) -> None:
        self.found: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.is_new_pass = False
        embedding.register_forward_hook(self.watch)

    def watch(self, embedding: Any, inputs: Any, output: torch.Tensor) -> None:
        def keep(gradient: torch.Tensor) -> None:
            if self.is_new_pass and embedding.weight.grad is None:
                self.found.clear()
            self.is_new_pass = False
            ids = inputs[0].flatten().long()
            self.found.append((ids, gradient.detach().reshape(len(ids), output.shape[-1])))

        if output.requires_grad:
            self.is_new_pass = True
            output.register_hook(keep)

    def take(self, gradient: torch.Tensor) -> torch.Tensor:
        """As a sparse tensor, unless more than a scaling has changed the gradient since."""
        found, self.found = self.found, []
        if not found:
            return gradient
        ids, values = map(torch.cat, zip(*found, strict=True)) if found[1:] else found[0]
        # One mix of each row's values shows a change, at far less cost than all of them.
        mix = torch.arange(1, values.shape[1] + 1).to(values).sin()
        ours, theirs = gradient.new_zeros(len(gradient)), gradient @ mix
        scale = theirs.norm() / ours.index_add_(0, ids, values @ mix).norm()
        if not theirs.dist(ours * scale) <= 1e-4 * theirs.norm():
            return gradient
        return torch.sparse_coo_tensor(
            ids[None], values * scale, gradient.shape, check_invariants=False
        )


def separate_lookups(optimizer: Any, embeddings: Iterable[Any]) -> None:
    """Before each step, give these a gradient with a row for each id that was looked up."""
    embeddings = list(embeddings)
    for embedding in embeddings:
        if not hasattr(embedding, "lookup_gradients"):
            embedding.lookup_gradients = LookupGradients(embedding)

    def separate(*_: Any) -> None:
        for embedding in embeddings:
            if (gradient := embedding.weight.grad) is not None:
                embedding.weight.grad = embedding.lookup_gradients.take(gradient)

    optimizer.register_step_pre_hook(separate)


def sum_lookups(
    optimizer: Any, update: Callable[..., None] | None = None, squares: bool = True
) -> None:
    """Add up those rows, and their squares. `update` then takes the optimizer's place for them."""

    def add_up(*_: Any) -> None:
        for group in optimizer.param_groups:
            for p in (p for p in group["params"] if p.grad is not None and p.grad.is_sparse):
                ids, values = p.grad._indices()[0], p.grad._values()
                p.grad = torch.zeros_like(p).index_add_(0, ids, values)
                if squares:
                    p.grad.squares = torch.zeros_like(p).index_add_(0, ids, values.square())
                if update:
                    update(optimizer, p, group)
                    p.grad = None

    optimizer.register_step_pre_hook(add_up)


def sparse_adam(optimizer: Any, p: Any, group: dict[str, Any]) -> None:
    names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
    mean, square, *largest = moments(optimizer, p, *names)
    (beta_1, beta_2), step = group["betas"], float(optimizer.state[p]["step"])
    mean.lerp_(p.grad, 1 - beta_1)
    square.lerp_(p.grad.squares, 1 - beta_2)
    size = (largest[0].clamp_(min=square) if largest else square).sqrt()
    rate = group["lr"] * (1 - beta_2**step) ** 0.5 / (1 - beta_1**step)
    if group["weight_decay"]:
        p.data.mul_(1 - group["lr"] * group["weight_decay"])
    p.data.addcdiv_(mean, size.add_(optimizer.defaults["eps"]), value=-rate)


def sparse_nadam(optimizer: Any, p: Any, group: dict[str, Any]) -> None:
    mean, square = moments(optimizer, p, "exp_avg", "exp_avg_sq")
    state, (beta_1, beta_2) = optimizer.state[p], group["betas"]
    step = float(state["step"])
    now, later = (beta_1 * (1 - 0.96**each / 2) for each in (step, step + 1))
    state["mu_product"] = state.get("mu_product", torch.tensor(1.0)) * now
    product = float(state["mu_product"])
    mean.lerp_(p.grad, 1 - beta_1)
    square.lerp_(p.grad.squares, 1 - beta_2)
    ahead = mean * (later / (1 - product * later)) + p.grad * ((1 - now) / (1 - product))
    p.data.addcdiv_(ahead, (square / (1 - beta_2**step)).sqrt_() + group["eps"], value=-group["lr"])


def sparse_adagrad(optimizer: Any, p: Any, group: dict[str, Any]) -> None:
    (total,) = moments(optimizer, p, "sum")
    p.data.addcdiv_(p.grad, total.add_(p.grad.squares).sqrt(), value=-group["lr"])


def sparse_adadelta(optimizer: Any, p: Any, group: dict[str, Any]) -> None:
    square, change = moments(optimizer, p, "square_avg", "acc_delta")
    square.lerp_(p.grad.squares, 1 - group["rho"])
    ratio = (change + group["eps"]) / (square + group["eps"])
    change.lerp_(ratio * p.grad.squares, 1 - group["rho"])
    p.data.addcmul_(ratio.sqrt_(), p.grad, value=-group["lr"])
