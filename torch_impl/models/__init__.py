"""The four reference models. Each takes (batch, channels, height, width) and gives logits."""

from collections.abc import Callable

from torch import nn

from torch_impl.models.cifar_cnn import CifarCNN
from torch_impl.models.lenet import LeNet
from torch_impl.models.mnist_cnn import MnistCNN
from torch_impl.models.simple_cnn import SimpleCNN

MODELS: dict[str, Callable[..., nn.Module]] = {
    "mnist_cnn": MnistCNN,
    "simple_cnn": SimpleCNN,
    "lenet": LeNet,
    "cifar_cnn": CifarCNN,
}
