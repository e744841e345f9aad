"""Steps that a model takes only in training, such as adding noise."""

from dataclasses import dataclass

from ports.codegen import regions, tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import SELF, Expression, Name
from ports.graph.core import Op, Region

TRAINING = Name("training")  # a parameter of each Keras layer's `call` that mentions it


@dataclass(frozen=True)
class InTraining(Op):
    """A choice between two regions, by the mode. Python makes it, on every backend."""

    then: Region
    otherwise: Region

    @property
    def title(self) -> str:
        return "training_noise"

    def _choose(self, emitter: Emitter, condition: Expression) -> None:
        otherwise, orders = regions.lowered(emitter, self.otherwise)
        then, _ = regions.lowered(emitter, self.then, orders)
        results = emitter.unpack(tree.Choice(condition, then, otherwise), len(orders))
        for index, (result, order) in enumerate(zip(results, orders, strict=True)):
            emitter.give(result, order, index)

    def to_torch(self, emitter: Emitter) -> None:
        self._choose(emitter, SELF.attribute("training"))

    def to_keras(self, emitter: KerasEmitter) -> None:
        self._choose(emitter, TRAINING)
