"""The vocabularies of a port's lookups, which go in a file beside its code."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ports.codegen import tree
from ports.codegen.helpers import Definition
from ports.codegen.names import Namespace, identifier
from ports.codegen.program import Member
from ports.codegen.tree import Name
from ports.graph.text import Vocabulary

FILE = "vocabularies.json"
VOCABULARIES = Name("VOCABULARIES")
LOADING = Definition(f'{VOCABULARIES.text} = json.loads((HERE / "{FILE}").read_bytes())')
TOKENS = Name("tokens")  # stands for a member's vocabulary, until that has a name in the file


@dataclass(eq=False, kw_only=True)
class LookupMember(Member):
    """A module whose first argument is a vocabulary."""

    vocabulary: Vocabulary

    @classmethod
    def of(cls, kind: str, vocabulary: Vocabulary, **named: object) -> "LookupMember":
        arguments = [tree.argument("vocabulary", TOKENS, positional=True)]
        arguments += (tree.argument(name, value) for name, value in named.items())
        return cls(kind, arguments, vocabulary=vocabulary)


@dataclass
class Vocabularies:
    names: dict[Vocabulary, str] = field(default_factory=dict)  # equal ones share a name
    namespace: Namespace = field(default_factory=Namespace)

    def store(self, member: LookupMember) -> None:
        if member.vocabulary not in self.names:
            self.names[member.vocabulary] = self.namespace.claim(identifier(member.name, "lookup"))
        stored = VOCABULARIES[self.names[member.vocabulary]]
        member.arguments[0] = tree.argument("vocabulary", stored, positional=True)

    def write(self, folder: Path) -> None:
        """A token on each line. What UTF-8 cannot hold is left as JSON's escape for it."""
        content: dict[str, Any] = {name: each.tokens for each, name in self.names.items()}
        if content:
            text = json.dumps(content, ensure_ascii=False, indent=1) + "\n"
            (folder / FILE).write_text(text, encoding="utf-8", errors="backslashreplace")
