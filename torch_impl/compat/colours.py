"""TensorFlow's colour functions. The channels are last, and hues go from 0 to 1."""

import torch


def rgb_to_hsv(image: torch.Tensor) -> torch.Tensor:
    red, green, blue = image.unbind(-1)
    value = image.max(-1).values
    chroma = value - image.min(-1).values
    saturation = torch.where(value > 0, chroma / torch.where(value > 0, value, 1), 0)
    sixth = 1 / (6 * torch.where(chroma > 0, chroma, 1))
    hue = torch.where(green == value, (blue - red) * sixth + 2 / 6, (red - green) * sixth + 4 / 6)
    hue = torch.where(red == value, (green - blue) * sixth, hue)
    hue = torch.where(chroma > 0, torch.where(hue < 0, hue + 1, hue), 0)
    return torch.stack([hue, saturation, value], -1)


def hsv_to_rgb(image: torch.Tensor) -> torch.Tensor:
    hue, saturation, value = image.split(1, -1)
    sector = 6 * hue
    pure = torch.cat([(sector - 3).abs() - 1, 2 - (sector - 2).abs(), 2 - (sector - 4).abs()], -1)
    return (1 - saturation + saturation * pure.clamp(0, 1)) * value


def adjust_contrast(image: torch.Tensor, factor: torch.Tensor | float) -> torch.Tensor:
    mean = image.mean((-3, -2), keepdim=True)
    return (image - mean) * factor + mean


def adjust_hue(image: torch.Tensor, delta: torch.Tensor | float) -> torch.Tensor:
    """Each pixel keeps its least and its greatest value, which may be negative."""
    least = image.amin(-1, keepdim=True)
    hue, saturation, value = rgb_to_hsv(image - least).unbind(-1)
    return hsv_to_rgb(torch.stack([(hue + delta) % 1, saturation, value], -1)) + least


def adjust_saturation(image: torch.Tensor, factor: torch.Tensor | float) -> torch.Tensor:
    hue, saturation, value = rgb_to_hsv(image).unbind(-1)
    return hsv_to_rgb(torch.stack([hue, (saturation * factor).clamp(0, 1), value], -1))
