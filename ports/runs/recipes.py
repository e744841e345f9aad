"""How each reference pair is fed and trained."""

from dataclasses import dataclass

from ports.framework import Framework


@dataclass(frozen=True)
class Recipe:
    follows: Framework  # whose defaults it has: initial weights, resizing, epsilon
    channels: int
    image_size: int
    filters: tuple[int, int]
    kernel_size: int
    batch_size: int
    epochs: int = 10
    optimizer: str = "adam"
    lr: float = 1e-3
    padded: bool = False
    mean: float = 0.0
    std: float = 1.0
    augmentation: tuple[float, float] | None = None  # ranges of shear and zoom; always with a flip

    @property
    def resize(self) -> str:
        """The default of `flow_from_directory`, or of `transforms.Resize`."""
        return "nearest" if self.follows is Framework.KERAS else "bilinear"

    @property
    def defaults(self) -> dict[str, float]:
        """The settings that a config can change."""
        return {
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "lr": self.lr,
            "image_size": self.image_size,
            "filters_1": self.filters[0],
            "filters_2": self.filters[1],
            "kernel_size_1": self.kernel_size,
            "kernel_size_2": self.kernel_size,
        }


RECIPES = {
    "mnist_cnn": Recipe(
        follows=Framework.TORCH,
        channels=1,
        image_size=28,
        filters=(10, 20),
        kernel_size=5,
        batch_size=100,
    ),
    "simple_cnn": Recipe(
        follows=Framework.TORCH,
        channels=1,
        image_size=28,
        filters=(16, 32),
        kernel_size=3,
        padded=True,
        batch_size=64,
        epochs=5,
        mean=0.5,
        std=0.5,
    ),
    "lenet": Recipe(
        follows=Framework.KERAS,
        channels=3,
        image_size=32,
        filters=(6, 16),
        kernel_size=5,
        batch_size=32,
        optimizer="sgd",
        lr=0.01,
        augmentation=(0.2, 0.2),
    ),
    "cifar_cnn": Recipe(
        follows=Framework.TORCH,
        channels=3,
        image_size=32,
        filters=(6, 16),
        kernel_size=5,
        batch_size=32,
        mean=0.5,
        std=0.5,
    ),
}
DEFAULT_MODEL = "mnist_cnn"
