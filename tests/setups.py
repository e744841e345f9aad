"""Small compiled models, and a look at all that a step could change in them."""

import keras
import numpy as np
import pytest
import tf_keras
from keras import ops

from tests.conversion.to_torch.porting import randomize

both_versions = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


def compiled(k, shape, *layers, optimizer="sgd", loss="mse", dtype="float32", kind=None):
    model = (kind or k.Sequential)([k.Input(shape, dtype=dtype), *layers])
    randomize(model).compile(optimizer, loss=loss)
    return model


def causes(report):
    return [finding.cause for finding in report.findings]


def state_of(model, *others):
    """Every variable of the model, its optimizer and its metrics, and how it was compiled."""
    owners = [model, model.optimizer, *model.metrics, *others]
    variables = (o.variables() if callable(o.variables) else o.variables for o in owners)
    values = [np.asarray(v.numpy()).tolist() for group in variables for v in group]
    return values, model.optimizer, model.train_function, model.run_eagerly, len(model.metrics)


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(ops.abs(y_pred))


class LateLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        late = ops.cast(self.optimizer.iterations > 500, "float32")
        return super().compute_loss(x, y, y_pred, sample_weight) * (1 + late)


def with_own_step(k):
    class OwnStep(k.Sequential):
        def train_step(self, data):
            return super().train_step((data[0], -data[1]))

    return OwnStep
