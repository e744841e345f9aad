"""Lines and tables. Names that come from users are shown as text, never obeyed."""

import sys
from collections.abc import Iterator, Sequence

from rich.cells import cell_len


def printable(text: str) -> str:
    """`text` with escapes in place of control characters."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str) -> None:
    print(printable(line), flush=True)


def complain(first: str, *more: str) -> None:
    print(*map(printable, (f"Error: {first}", *more)), sep="\n", file=sys.stderr)


def table(rows: Sequence[Sequence[str]]) -> None:
    print(*aligned(rows), sep="\n")


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Aligned columns that never wrap or cut a name, so that they can be searched and piped."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        yield "  ".join(padded).rstrip()
