"""`ImageDataGenerator`'s shear, zoom and flip, which no `RandomAffine` setting gives."""

import torch
import torch.nn.functional as F
from torch import nn


def shear_zoom_flip(images: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
    """Transform square images, each by its row of (shear in degrees, zoom x, zoom y, flip).

    As in Keras, a zoom above 1 shrinks the picture, and the border repeats the edge pixels.
    """
    shear, zoom_x, zoom_y, flip = parameters.unbind(1)
    shear = torch.deg2rad(shear)
    theta = images.new_zeros(len(images), 2, 3)  # from output to input coordinates
    theta[:, 0, 0] = zoom_x * (1 - 2 * flip)
    theta[:, 0, 1] = -torch.sin(shear) * zoom_y
    theta[:, 1, 1] = torch.cos(shear) * zoom_y
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


class RandomShearZoomFlip(nn.Module):
    """`ImageDataGenerator(shear_range, zoom_range, horizontal_flip=True)`, for one image."""

    def __init__(self, shear_range: float, zoom_range: float) -> None:
        super().__init__()
        self.shear_range = shear_range
        self.zoom_range = zoom_range

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        shear, zoom_x, zoom_y, coin = torch.empty(4).uniform_(-1, 1).tolist()
        zooms = 1 + zoom_x * self.zoom_range, 1 + zoom_y * self.zoom_range
        parameters = torch.tensor([[shear * self.shear_range, *zooms, coin < 0]])
        return shear_zoom_flip(image[None], parameters)[0]
