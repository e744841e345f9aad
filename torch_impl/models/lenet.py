"""LeNet-5 for colour images, with tanh and max pooling. Its defaults follow Keras."""

import torch
from torch import nn

from torch_impl.compat.initializers import init_like_keras


class LeNet(nn.Module):
    def __init__(
        self,
        num_classes: int = 10,
        image_size: int = 32,
        filters_1: int = 6,
        filters_2: int = 16,
        kernel_size_1: int = 5,
        kernel_size_2: int = 5,
    ) -> None:
        super().__init__()
        side = ((image_size - kernel_size_1 + 1) // 2 - kernel_size_2 + 1) // 2
        self.conv1 = nn.Conv2d(3, filters_1, kernel_size_1)
        self.pool1 = nn.MaxPool2d(2)
        self.conv2 = nn.Conv2d(filters_1, filters_2, kernel_size_2)
        self.pool2 = nn.MaxPool2d(2)
        self.flatten = nn.Flatten()
        self.fc1 = nn.Linear(filters_2 * side * side, 120)
        self.fc2 = nn.Linear(120, 84)
        self.classes = nn.Linear(84, num_classes)
        init_like_keras(self)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.pool1(torch.tanh(self.conv1(x)))
        x = self.pool2(torch.tanh(self.conv2(x)))
        x = self.flatten(x)
        x = torch.tanh(self.fc1(x))
        x = torch.tanh(self.fc2(x))
        return self.classes(x)
