"""Mixed precision in a PyTorch port's `training.py`: autocast, and a scaled step."""

from ports.codegen.tree import Assign, Evaluate, Expression, Name, Statement, With, call
from ports.graph.training import Setup, SetupPart


def in_policy(forward: Statement, outputs: Expression, setup: Setup) -> list[Statement]:
    """`forward` assigns the outputs. As in Keras, the loss is then taken in float32."""
    if not setup.mixed_dtype:
        return [forward]
    autocast = call("mixed_precision", Name("model"), Name(f"torch.{setup.mixed_dtype}"))
    return [With(autocast, (forward,)), Assign(outputs, call("in_float32", outputs))]


def update(optimizer: Expression, loss: Expression, setup: Setup) -> list[Statement]:
    """From the loss to the new weights."""
    is_scaled = any(record.loss_scale for record in setup.optimizers.values())
    if is_scaled and SetupPart.OPTIMIZER not in setup.missing:
        return [Evaluate(call("scaled_step", optimizer, loss))]
    return [Evaluate(loss.method("backward")), Evaluate(optimizer.method("step"))]
