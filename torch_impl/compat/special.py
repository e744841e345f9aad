"""Functions of `tf.math` and `tf.nn` that PyTorch lacks, or whose gradient differs there."""

import torch
import torch.nn.functional as F


def multiply_no_nan(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where((y == 0) & ~x.isfinite(), 0, x) * y


def xlogy(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Zero where `x` is, whatever `y` is, and with a finite gradient there."""
    return torch.xlogy(x, torch.where((x == 0) & ~(y > 0), 1, y))


def xlog1py(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Zero where `x` is, whatever `y` is, and with a finite gradient there."""
    return torch.special.xlog1py(x, torch.where((x == 0) & ~(y > -1), 0, y))


def xdivy(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where(x == 0, 0, x / torch.where(x == 0, 1, y))


def next_after(x: torch.Tensor, towards: torch.Tensor) -> torch.Tensor:
    """With a slope of one."""
    step = torch.nextafter(x, towards).detach() - x.detach()
    return torch.where(x.isfinite(), x + step, torch.nextafter(x, towards).detach())


def slope_of_gammainc(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """By `a`, which PyTorch lacks. In float64, a central difference has all of float32's digits."""
    a, x = a.detach().double(), x.detach().double()
    step = 1e-5 * torch.minimum(a, a.sqrt())
    return (torch.special.gammainc(a + step, x) - torch.special.gammainc(a - step, x)) / (2 * step)


def gammainc(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    y = torch.special.gammainc(a.detach(), x)
    if not a.requires_grad:
        return y
    return y + (a - a.detach()) * slope_of_gammainc(a, x).nan_to_num().to(y.dtype)


def gammaincc(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    y = torch.special.gammaincc(a.detach(), x)
    if not a.requires_grad:
        return y
    return y - (a - a.detach()) * slope_of_gammainc(a, x).nan_to_num().to(y.dtype)


def softmax_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Its gradient is `softmax - labels`, even for labels that do not add up to one."""
    total = logits.logsumexp(-1)
    missing = 1 - labels.detach().sum(-1)
    return -(labels * logits.log_softmax(-1)).sum(-1) + missing * (total - total.detach())


def ctc_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    label_lengths: torch.Tensor,
    logit_lengths: torch.Tensor,
    blank: int = 0,
) -> torch.Tensor:
    """For each row, from logits that have the steps first."""
    classes = logits.shape[-1]
    blank %= classes
    # Labels may be padded with the blank. TensorFlow scores that as a label, and passes it no
    # gradient. PyTorch's gradient is already that of the logits, so the normaliser passes none.
    scores = logits - logits.logsumexp(-1, keepdim=True).detach()
    scores = torch.cat([scores, scores[..., blank, None].detach()], -1)
    labels = labels.where(labels != blank, classes)
    loss = F.ctc_loss(scores, labels, logit_lengths, label_lengths, blank, "none")
    if loss.isinf().any():  # TensorFlow gives a large loss of its own choosing
        raise ValueError("A row has too few steps for its labels.")
    return loss


def in_top_k(predictions: torch.Tensor, targets: torch.Tensor, k: int) -> torch.Tensor:
    """A tie counts as within. A target out of range, or a row that is not finite, does not."""
    known = targets.long().clamp(0, predictions.shape[1] - 1)
    better = predictions > predictions.gather(1, known[:, None])
    return (better.sum(1) < k) & (known == targets) & predictions.isfinite().all(1)


def local_response_normalization(
    x: torch.Tensor, radius: int, bias: float, alpha: float, beta: float
) -> torch.Tensor:
    """Along the last axis. `alpha` scales the window's sum, and in PyTorch's own its mean."""
    sums = F.pad(x.square(), (radius, radius)).unfold(-1, 2 * radius + 1, 1).sum(-1)
    return x / (bias + alpha * sums) ** beta


def fake_quantize(
    x: torch.Tensor, low: float, high: float, step: float, scale: float
) -> torch.Tensor:
    """Rounds to a step, with a slope of one from `low` to `high`.

    `scale` is one over `step`, with the last digit that decides TensorFlow's ties.
    """
    within = torch.where((x >= low) & (x <= high), x, x.detach().clamp(low, high))
    rounded = ((within - low) * scale - round(-low * scale) + 0.5).floor() * step
    return rounded.detach() + (within - within.detach())


def unique_in_order(x: torch.Tensor, return_counts: bool = False) -> tuple[torch.Tensor, ...]:
    """The values in the order in which they first occur, and each element's place among them."""
    values, places, counts = x.detach().unique(return_inverse=True, return_counts=True)
    positions = torch.arange(len(x), device=x.device)
    order = torch.full_like(counts, len(x)).scatter_reduce(0, places, positions, "amin").argsort()
    results = values[order], order.argsort()[places]
    return (*results, counts[order]) if return_counts else results


def reverse_sequence(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Reverses the first `lengths` steps of each row, and leaves the rest in place."""
    steps, ends = torch.arange(x.shape[1], device=x.device), lengths[:, None]
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x[rows, torch.where(steps < ends, ends - 1 - steps, steps)]


def shifted(x: torch.Tensor, dim: int, first: float) -> torch.Tensor:
    """Each value moves one place on, so that a running sum or product leaves out its own."""
    start = torch.full_like(x.narrow(dim, 0, 1), first)
    return torch.cat([start, x.narrow(dim, 0, x.shape[dim] - 1)], dim)
