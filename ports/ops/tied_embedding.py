"""An embedding whose table is also the kernel of the output head."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import MEMBER, Role
from ports.graph.core import Op, Weight
from ports.ops.dense import Embedding


@dataclass(frozen=True)
class TiedEmbedding(Embedding):
    keras_class = "layers.ReversibleEmbedding"


@dataclass(frozen=True)
class TiedHead(Op):
    """Gives a score for each row of the table."""

    table: Weight

    def to_torch(self, emitter: Emitter) -> None:
        embedding = emitter.adopt(TiedEmbedding(self.table).torch_module())
        code = tree.call("F.linear", emitter.get(emitter.x), MEMBER.attribute("weight"))
        emitter.give(emitter.step(code, embedding, Role.LAYER))

    def to_keras(self, emitter: KerasEmitter) -> None:
        embedding = emitter.adopt(TiedEmbedding(self.table).keras_layer(emitter))
        code = tree.call(MEMBER, emitter.get(emitter.x), reverse=True)
        emitter.give(emitter.step(code, embedding, Role.LAYER))
