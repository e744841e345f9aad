"""Training a port on a loss that needs more than one output and its targets."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops


class TorchTrainer(keras.Model):
    """It shares the layers of `model` and predicts as that does, so `fit` trains `model` itself."""

    target_keys: tuple[Any, ...] = (None,)  # of the targets' dict or tuple; None for a bare one

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.built = True

    @classmethod
    def around(cls, model: keras.Model, weights: Path | None = None) -> "TorchTrainer":
        """`weights` is a file with those of the layers that only training uses."""
        if isinstance(model, cls):
            return model
        trainer = cls(model)
        for name, array in np.load(weights).items() if weights else ():
            layer, _, place = name.rpartition("/")
            trainer.get_layer(layer).weights[int(place)].assign(array)
        return trainer

    @property
    def layers(self) -> list[Any]:
        """The model's, and then its own."""
        own = [layer for layer in super().layers if not isinstance(layer, keras.Model)]
        return [*self.model.layers, *own]

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.model(inputs, training=training)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        if sample_weight is not None:
            raise ValueError("This loss has no value for each sample, and so takes no weights.")
        if self.target_keys[:1] == (0,) and not isinstance(y, list | tuple):
            raise ValueError(f"The loss takes a list of {len(self.target_keys)} targets.")
        return sum(map(ops.sum, self.losses), self.batch_loss(x, y, y_pred, training))

    def batch_loss(self, x: Any, y: Any, y_pred: Any, training: bool) -> Any:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {"model": keras.saving.serialize_keras_object(self.model), "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TorchTrainer":
        return cls(keras.saving.deserialize_keras_object(config["model"]), name=config["name"])


class TorchFeatureTrainer(TorchTrainer):
    """Its loss also takes tensors from inside the model, in the same pass as the outputs."""

    def __init__(self, model: keras.Model, features: list[Any], **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        self.opened = keras.Model(model.input, {"y_pred": model.output, "features": features})

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.opened(inputs, training=True) if training else self.model(inputs)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        found = y_pred if training else self.opened(x)
        return super().compute_loss(x, y, found, sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        is_opened = isinstance(y_pred, dict) and y_pred.keys() == {"y_pred", "features"}
        y_pred = y_pred["y_pred"] if is_opened else y_pred
        return super().compute_metrics(x, y, y_pred, sample_weight)


class TorchParameter(layers.Layer):
    """Holds a weight that belongs to no other layer."""

    def __init__(self, shape: tuple[int, ...], kind: str = "float32", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.value = self.add_weight(
            shape=shape, initializer="zeros", dtype=kind, trainable=self.trainable, name="value"
        )
        self.built = True


def without_activation(layer: Any, x: Any) -> Any:
    """What a dense or convolutional layer gives before its activation."""
    product = getattr(layer, "convolution_op", ops.matmul)(x, layer.kernel)
    return product + layer.bias if layer.use_bias else product
