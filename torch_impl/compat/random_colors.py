"""Keras's image layers that change the values of pixels in training."""

import torch
import torch.nn.functional as F

from torch_impl.compat.colours import hsv_to_rgb, rgb_to_hsv
from torch_impl.compat.random_images import (
    RandomTransform,
    draw_choice,
    draw_factor,
    draw_sign,
    gaussian_blur,
)


def rescaled(
    x: torch.Tensor, before: tuple[float, float], after: tuple[float, float]
) -> torch.Tensor:
    """From one range of values to another."""
    if before == after:
        return x
    return (x - before[0]) / (before[1] - before[0]) * (after[1] - after[0]) + after[0]


def grayscale(x: torch.Tensor) -> torch.Tensor:
    if x.shape[1] == 1:
        return x
    red, green, blue = x.split(1, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


class ColorChange(RandomTransform):
    """Draws one factor for each image."""

    def __init__(
        self, factor: tuple[float, float], value_range: tuple[float, float] = (0.0, 255.0)
    ) -> None:
        super().__init__()
        self.factor, self.value_range = factor, value_range

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        return draw_factor(x, self.factor)


class RandomBrightness(ColorChange):
    def transform(self, x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        low, high = self.value_range
        return (x + (high - low) * factor).clamp(low, high)


class RandomContrast(ColorChange):
    """Keras 3 draws a factor for each image, and Keras 2 one for the batch."""

    def __init__(
        self,
        factor: tuple[float, float],
        value_range: tuple[float, float] = (0.0, 255.0),
        per_image: bool = True,
    ) -> None:
        super().__init__(factor, value_range)
        self.per_image = per_image

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        return draw_factor(x if self.per_image else x[:1], self.factor)

    def transform(self, x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        mean = x.mean((2, 3), keepdim=True)
        return ((x - mean) * factor + mean).clamp(*self.value_range)


class RandomColorDegeneration(ColorChange):
    def transform(self, x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return (x + factor * (grayscale(x) - x)).clamp(*self.value_range)


class RandomSharpness(ColorChange):
    """A factor under 0.5 blurs."""

    def transform(self, x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        kernel = x.new_tensor([[1, 1, 1], [1, 5, 1], [1, 1, 1]]).expand(x.shape[1], 1, 3, 3) / 13
        smooth = F.conv2d(x, kernel, padding=1, groups=x.shape[1])
        return (x + (1 - 2 * factor) * (smooth - x)).clamp(*self.value_range)


class RandomSaturation(ColorChange):
    """A factor of 0.5 changes nothing. Keras limits the saturation to `value_range`, not to 1."""

    def transform(self, x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        hue, saturation, value = rgb_to_hsv(x.movedim(1, -1)).split(1, -1)
        saturation = (saturation * factor / (1 - factor + 1e-7)).clamp(*self.value_range)
        return hsv_to_rgb(torch.cat([hue, saturation, value], -1)).movedim(-1, 1)


class RandomHue(ColorChange):
    """A factor of 1 is half a turn, in either direction."""

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        return draw_sign(x).view(-1, 1, 1, 1) * draw_factor(x, self.factor) / 2

    def transform(self, x: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
        x = rescaled(x, self.value_range, (0, 1))
        hue, saturation, value = rgb_to_hsv(x.movedim(1, -1)).split(1, -1)
        x = hsv_to_rgb(torch.cat([(hue + turn) % 1, saturation, value], -1)).movedim(-1, 1)
        return rescaled(x.clamp(0, 1), (0, 1), self.value_range)


class RandomColorJitter(RandomTransform):
    def __init__(
        self,
        brightness: tuple[float, float] | None = None,
        contrast: tuple[float, float] | None = None,
        saturation: tuple[float, float] | None = None,
        hue: tuple[float, float] | None = None,
        value_range: tuple[float, float] = (0.0, 255.0),
    ) -> None:
        super().__init__()
        kinds = RandomBrightness, RandomContrast, RandomSaturation, RandomHue
        factors = zip(kinds, (brightness, contrast, saturation, hue), strict=True)
        self.changes = [kind(factor, value_range) for kind, factor in factors if factor]

    def make_params(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [change.make_params(x) for change in self.changes]

    def transform(self, x: torch.Tensor, factors: list[torch.Tensor]) -> torch.Tensor:
        for change, factor in zip(self.changes, factors, strict=True):
            x = change.transform(x, factor)
        return x


class RandomGrayscale(RandomTransform):
    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        return draw_factor(x, (0, 1)) < self.probability

    def transform(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        return torch.where(chosen, grayscale(x), x)


class RandomInvert(RandomTransform):
    def __init__(self, probability: tuple[float, float], highest: float = 255.0) -> None:
        super().__init__()
        self.probability, self.highest = probability, highest

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        return draw_choice(x, self.probability)

    def transform(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        return torch.where(chosen, self.highest - x, x)


class RandomGaussianBlur(RandomTransform):
    """One deviation is drawn for each direction, and serves the whole batch."""

    def __init__(
        self,
        probability: tuple[float, float],
        kernel_size: tuple[int, int],
        sigma: tuple[float, float],
        value_range: tuple[float, float] = (0.0, 255.0),
    ) -> None:
        super().__init__()
        self.probability, self.kernel_size = probability, kernel_size
        self.sigma, self.value_range = sigma, value_range

    def make_params(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return draw_choice(x, self.probability), x.new_empty(2).uniform_(*self.sigma) + 1e-6

    def transform(self, x: torch.Tensor, params: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        chosen, sigmas = params
        blurred = gaussian_blur(x, self.kernel_size, sigmas)
        return torch.where(chosen, blurred, x).clamp(*self.value_range)


class RandomPosterization(RandomTransform):
    """Keeps some of each value's eight bits: from the first number of `bits` up to the second."""

    def __init__(
        self, bits: tuple[int, int], value_range: tuple[float, float] = (0.0, 255.0)
    ) -> None:
        super().__init__()
        self.bits, self.value_range = bits, value_range

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        fewest, limit = self.bits
        return torch.randint(fewest, max(limit, fewest + 1), (len(x), 1, 1, 1), device=x.device)

    def transform(self, x: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
        step = 2 ** (8 - bits)
        levels = rescaled(x, self.value_range, (0, 255)).to(torch.uint8) // step * step
        return rescaled(levels.to(x.dtype), (0, 255), self.value_range)


class Solarization(RandomTransform):
    """Adds an amount, and inverts what is then over a threshold. Both are on a scale to 255."""

    def __init__(
        self,
        addition: tuple[float, float],
        threshold: tuple[float, float],
        value_range: tuple[float, float] = (0.0, 255.0),
    ) -> None:
        super().__init__()
        self.addition, self.threshold, self.value_range = addition, threshold, value_range

    def make_params(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return draw_factor(x, self.addition), draw_factor(x, self.threshold)

    def transform(self, x: torch.Tensor, params: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        addition, threshold = params
        x = (rescaled(x, self.value_range, (0, 255)) + addition).clamp(0, 255)
        return rescaled(torch.where(x < threshold, x, 255 - x), (0, 255), self.value_range)


class FullContrast(RandomTransform):
    """Stretches each channel of each image over the whole range, unless it has only one value."""

    def __init__(self, value_range: tuple[float, float] = (0.0, 255.0)) -> None:
        super().__init__()
        self.value_range = value_range

    def transform(self, x: torch.Tensor, params: None) -> torch.Tensor:
        low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        shares = (x - low) / torch.where(high > low, high - low, 1)
        return torch.where(high > low, rescaled(shares, (0, 1), self.value_range), x)


class Equalization(RandomTransform):
    """As in Keras, it acts only in training, and each channel has one histogram for the batch."""

    def __init__(self, value_range: tuple[float, float] = (0.0, 255.0), bins: int = 256) -> None:
        super().__init__()
        self.value_range, self.bins = value_range, bins

    def transform(self, x: torch.Tensor, params: None) -> torch.Tensor:
        low, high = self.value_range
        scale = 255 / (high - low)
        channels = [self.equalized(channel) for channel in (x * scale - low * scale).unbind(1)]
        return rescaled(torch.stack(channels, 1), (0, 255), self.value_range)

    def equalized(self, channel: torch.Tensor) -> torch.Tensor:
        last = self.bins - 1
        # Keras rounds in one way when it counts values, and in another when it looks them up.
        counted, looked_up = channel * last / 255, channel / 255 * last
        counts = counted.clamp(0, last).long().flatten().bincount(minlength=self.bins)
        totals = counts.cumsum(0)
        above = totals - totals[counts > 0][0]
        table = (above.double() * 255 / above[-1].clamp(min=1)).round().clamp(0, 255)
        levels = table.to(channel.dtype)[looked_up.clamp(0, last).long()]
        return torch.where(counts.count_nonzero() > 1, levels, channel)
