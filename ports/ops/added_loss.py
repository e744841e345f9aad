"""A term that a Keras layer adds to the loss, as `add_loss` and an activity regulariser do."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.program import MEMBER, Member, Role
from ports.graph.core import Op


@dataclass(frozen=True)
class AddLoss(Op):
    """No node uses its result. `Graph.added_losses` keeps it from being pruned."""

    def to_torch(self, emitter: Emitter) -> None:
        member = emitter.adopt(Member.module("AddLoss", {}), "add_loss")
        loss, _ = emitter.as_held(emitter.x)
        emitter.assign(tree.Tuple(()), tree.call(MEMBER, loss), member, Role.ARITHMETIC)
