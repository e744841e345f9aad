"""Identifiers from the source's names, which may be any text."""

import itertools
import keyword
import re
import unicodedata
from collections.abc import Collection, Iterable


def identifier(name: str, fallback: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    words = re.findall(r"[A-Za-z0-9]+", plain[:80])
    if words and words[0][0].isdigit():  # 1_conv reads better as conv_1
        rest = words[1:]
        words = [*rest, words[0]] if rest and not rest[0][0].isdigit() else [fallback, *words]
    return "_".join(words) or fallback


def class_name(name: str, fallback: str) -> str:
    words = re.sub(r"(?<=\d)(_\d+)+$", "", identifier(name, fallback)).split("_")  # v2_1_00_224
    return "".join(word[0].upper() + word[1:] for word in words)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()


def short_name(kind: str) -> str:
    """What one would call a layer of this class: `norm` for `nn.BatchNorm2d`."""
    needless = r"^.*\.|Frozen|\d[dD]|(Batch|Layer|Group|RMS)(?=Norm)|(?<=Norm)alization"
    return snake_case(re.sub(needless, "", kind))


def list_item(name: str) -> tuple[str, int] | None:
    """("blocks", 3) for `blocks.3`."""
    stem, _, index = name.rpartition(".")
    return (stem, int(index)) if stem and index.isdecimal() else None


def numbered(name: str) -> tuple[str, int] | None:
    """("conv", 3) for `conv3`."""
    match = re.fullmatch(r"(.*?)(\d{1,9})", name)
    return (match[1], int(match[2])) if match else None


def counts_up(name: str, following: str) -> bool:
    first = numbered(name)
    return first is not None and numbered(following) == (first[0], first[1] + 1)


def unnumbered(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def shared_words(names: Collection[str]) -> str:
    """`block1` for `block1_conv` and `block1_norm`."""
    if len(names) < 2:
        return ""
    words = zip(*(re.findall(r"[^_.]*[_.]", name) for name in names), strict=False)
    shared = itertools.takewhile(lambda column: len({*column}) == 1, words)
    return "".join(column[0] for column in shared)[:-1]


def input_names(count: int) -> list[str]:
    numbered = (f"x{number}" for number in itertools.count(3))
    return list(itertools.islice(itertools.chain("xy", numbered), count))


class Namespace:
    """Hands out each name once."""

    def __init__(self, reserved: Iterable[str] = (), separator: str = "_") -> None:
        self._taken = {*reserved, *keyword.kwlist}
        self._separator = separator
        self._next: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next[wanted] = self._next.get(wanted, 1) + 1
            name = f"{wanted}{self._separator}{self._next[wanted]}"
        self._taken.add(name)
        return name
