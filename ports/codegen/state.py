"""The `reset_state` method of a class, and what its constructor must keep for that."""

from collections.abc import Callable
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.names import Namespace
from ports.codegen.templates import Template, Templates
from ports.codegen.tree import SELF, Evaluate, Expression, Name

RESET = "reset_state"


@dataclass
class Resetting:
    templates: Templates
    template: Template

    def __post_init__(self) -> None:
        attributes = self.template.attributes
        namespace = Namespace({*self.templates.dialect.taken_attributes, *attributes.values()})
        columns = zip(*(block.members for block in self.template.instances), strict=True)
        # The attribute that keeps the start of each tensor, unless that is zeros.
        self.starts = {
            column[0]: namespace.claim(f"initial_{attributes[column[0]]}")
            for column in columns
            if any(member.start is not None and member.start.any() for member in column)
        }

    def methods(
        self, setting: Callable[[Expression, Expression | None], tree.Statement]
    ) -> list[tree.Function]:
        """None for a class without state. `setting` sets a tensor to its start, or to zeros."""
        body: list[tree.Statement] = []
        for member, name in self.template.attributes.items():
            attribute, layer = SELF.attribute(name), Name("layer")
            if member.start is not None:
                start = SELF.attribute(self.starts[member]) if member in self.starts else None
                body.append(setting(attribute, start))
            elif member.has_state and self.template.is_loop(member):
                body.append(tree.For(layer, attribute, (Evaluate(layer.method(RESET)),)))
            elif member.has_state:
                body.append(Evaluate(attribute.method(RESET)))
        if not body:
            return []
        return [tree.Function(RESET, (tree.Parameter("self"),), tuple(body), tree.NONE)]
