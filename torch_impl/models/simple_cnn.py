"""A digit classifier with padded convolutions. Its defaults follow PyTorch."""

import torch
from torch import nn


class SimpleCNN(nn.Module):
    def __init__(
        self,
        num_classes: int = 10,
        image_size: int = 28,
        filters_1: int = 16,
        filters_2: int = 32,
        kernel_size_1: int = 3,
        kernel_size_2: int = 3,
    ) -> None:
        super().__init__()
        side = image_size // 4
        self.conv1 = nn.Conv2d(1, filters_1, kernel_size_1, padding="same")
        self.pool1 = nn.MaxPool2d(2)
        self.conv2 = nn.Conv2d(filters_1, filters_2, kernel_size_2, padding="same")
        self.pool2 = nn.MaxPool2d(2)
        self.flatten = nn.Flatten()
        self.fc1 = nn.Linear(filters_2 * side * side, 128)
        self.classes = nn.Linear(128, num_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.pool1(torch.relu(self.conv1(x)))
        x = self.pool2(torch.relu(self.conv2(x)))
        x = self.flatten(x)
        x = torch.relu(self.fc1(x))
        return self.classes(x)
