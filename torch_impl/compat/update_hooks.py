"""What a Keras optimizer does over several steps, as hooks on any of PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch


def extra_state(
    optimizer: Any, slot: str, start: Callable[[torch.Tensor], torch.Tensor]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter that trains, with a tensor that is saved in the optimizer's state dict.

    It is kept out of the parameter's own state, which PyTorch sets up only if that is empty.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    held, pairs = optimizer.state[slot], []
    for place, p in enumerate(parameters):
        if p.requires_grad:
            if place not in held:
                held[place] = optimizer.state.get(p, {}).pop(slot, start(p.data))
            held[place] = held[place].to(p)
            pairs.append((p, held[place]))
    return pairs


def accumulate_gradients(optimizer: Any, steps: int, step: int = 0) -> None:
    """Update at the last of every `steps` calls of `optimizer.step`, by their mean gradient."""

    def gather(*_: Any) -> None:
        group = optimizer.param_groups[0]
        group["accumulations"] = group.get("accumulations", step) + 1
        is_due = group["accumulations"] % steps == 0
        for p, total in extra_state(optimizer, "accumulated", torch.zeros_like):
            if p.grad is not None:
                total.add_(p.grad)
                p.grad = total / steps if is_due else None
            if is_due:
                total.zero_()

    optimizer.register_step_pre_hook(gather)


def average_weights(
    optimizer: Any,
    momentum: float,
    overwrite_every: int | None = None,
    step: int = 0,
    accumulation: int = 1,
    keeps_start: bool = False,
) -> None:
    """Keras's `use_ema`. Only Keras 2 keeps the weights from before the first update in it."""

    def follow(*_: Any) -> None:
        group = optimizer.param_groups[0]
        group["averagings"] = group.get("averagings", step) + 1
        updates = (group["averagings"] - 1) // accumulation
        share = 1 - momentum if updates or keeps_start else 1.0
        for p, mean in extra_state(optimizer, "average", torch.clone):
            mean.lerp_(p.data, share)
        if overwrite_every and (updates + 1) % overwrite_every == 0:
            use_averages(optimizer)

    extra_state(optimizer, "average", torch.clone)
    optimizer.register_step_post_hook(follow)


def use_averages(optimizer: Any) -> None:
    """Put the moving averages in the weights' place, as Keras does at the end of `fit`."""
    if "average" in optimizer.state:
        for p, mean in extra_state(optimizer, "average", torch.clone):
            p.data.copy_(mean)


def clip_each_weight(optimizer: Any, limit: float, stacked: Any = None, joined: Any = ()) -> None:
    """Keras's `clipnorm`, where its weights are not the parameters one for one.

    `stacked` has the number of weights in a parameter, and `joined` the parameters of one weight.
    """

    def clip_gradients(*_: Any) -> None:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        left = {p: p.grad for p in parameters if p.grad is not None}
        weights = [[left.pop(p) for p in parts if p in left] for parts in joined]
        for p, gradient in left.items():
            values = gradient._values() if gradient.is_sparse else gradient
            weights += (
                [part] for part in torch.atleast_1d(values).chunk((stacked or {}).get(p, 1))
            )
        for parts in filter(None, weights):
            norm = torch.stack([torch.linalg.vector_norm(part) for part in parts]).norm()
            for part in parts:
                part.mul_(limit / norm.clamp(min=limit))

    optimizer.register_step_pre_hook(clip_gradients)
