"""A small digit classifier with dropout. Its defaults follow PyTorch."""

import torch
from torch import nn


class MnistCNN(nn.Module):
    def __init__(
        self,
        num_classes: int = 10,
        image_size: int = 28,
        filters_1: int = 10,
        filters_2: int = 20,
        kernel_size_1: int = 5,
        kernel_size_2: int = 5,
    ) -> None:
        super().__init__()
        side = ((image_size - kernel_size_1 + 1) // 2 - kernel_size_2 + 1) // 2
        self.conv1 = nn.Conv2d(1, filters_1, kernel_size_1)
        self.pool1 = nn.MaxPool2d(2)
        self.conv2 = nn.Conv2d(filters_1, filters_2, kernel_size_2)
        self.pool2 = nn.MaxPool2d(2)
        self.dropout1 = nn.Dropout(0.5)
        self.flatten = nn.Flatten()
        self.fc1 = nn.Linear(filters_2 * side * side, 50)
        self.dropout2 = nn.Dropout(0.5)
        self.classes = nn.Linear(50, num_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.pool1(torch.relu(self.conv1(x)))
        x = self.pool2(torch.relu(self.conv2(x)))
        x = self.flatten(self.dropout1(x))
        x = torch.relu(self.fc1(x))
        return self.classes(self.dropout2(x))
