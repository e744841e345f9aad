"""The code that starts a Keras port as its source starts."""

from ports.codegen import tree
from ports.codegen.program import Block, Tensor
from ports.codegen.templates import Templates
from ports.graph.core import Initializer


def of_parameter(tensor: Tensor) -> tree.Expression:
    """The `initializer` of a bare parameter."""
    return tree.Literal(
        "ones" if tensor.initializers == (Initializer("constant", (1.0,)),) else "zeros"
    )


def initialize(templates: Templates, model: Block) -> list[tree.Statement]:
    """The statements that end `build`, where the Keras model is called `model`."""
    return []
