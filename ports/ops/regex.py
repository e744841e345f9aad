"""TensorFlow's regular expressions, which are RE2's, as Python's `re` has them under `re.ASCII`.

Only what means the same in both is let through.
"""

import re

from ports.ops.registry import RefusedError

SPACES = r"\t\n\f\r "  # Python's `\s` also has the vertical tab
NAMED_CLASSES = {
    r"\d": r"\d", r"\D": r"\D", r"\w": r"\w", r"\W": r"\W", r"\s": SPACES,
    "[:alnum:]": "0-9A-Za-z", "[:alpha:]": "A-Za-z", "[:ascii:]": r"\x00-\x7f", "[:digit:]": "0-9",
    "[:lower:]": "a-z", "[:punct:]": r"!-/:-@\[-`{-~", "[:space:]": r"\t-\r ", "[:upper:]": "A-Z",
}  # fmt: skip
ANCHORS = {"^": "^", r"\A": r"\A", "$": r"\Z", r"\z": r"\Z", r"\b": r"\b"}
CLASS_ESCAPES = {name: name for name in (r"\d", r"\D", r"\w", r"\W")}
CLASS_ESCAPES |= {r"\s": f"[{SPACES}]", r"\S": f"[^{SPACES}]"}

CHARACTER = r"\\x[0-9a-fA-F]{2}|\\.|."
CLASS = r"\[\^?+\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]"
REPEAT = r"\{\d+(?:,\d*)?\}"
PART = re.compile(rf"{CLASS}|{REPEAT}|\(\?(?::|P<\w+>|.)|{CHARACTER}", re.DOTALL)
CLASS_ITEM = re.compile(rf"(\[:\^?\w+:\]|\\[dDwWsS])|({CHARACTER})(?:-({CHARACTER}))?", re.DOTALL)
SAME_ESCAPE = re.compile(r"\\(x..|[afnrtv]|[^0-9A-Za-z])", re.DOTALL)


def python_pattern(pattern: str) -> str:
    parts = PART.findall(pattern)
    try:
        translated = "".join(map(_part, parts))
        re.compile(translated, re.ASCII)
        _refuse_empty_matches(parts)
    except (RefusedError, re.error) as error:
        raise RefusedError(f"its pattern {pattern!r} has no port: {error}") from None
    return translated


def python_replacement(rewrite: str) -> str:
    """In RE2 a backslash takes one digit, and 0 is the whole match."""

    def escape(match: re.Match[str]) -> str:
        if match[1] == "\\":
            return match[0]
        if not match[1].isdigit():
            raise RefusedError(f"its replacement {rewrite!r} has a stray backslash")
        return rf"\g<{match[1]}>"

    return re.sub(r"\\(.?)", escape, rewrite, flags=re.DOTALL)


def _part(part: str) -> str:
    if part in ANCHORS or part in CLASS_ESCAPES:
        return (ANCHORS | CLASS_ESCAPES)[part]
    if part.startswith("[") and part != "[":
        opening = "[^" if part.startswith("[^") else "["
        return f"{opening}{CLASS_ITEM.sub(_class_item, part[len(opening) : -1])}]"
    if part.startswith("(?") and not part.endswith((":", ">")):
        raise RefusedError("it sets a flag")
    return r"\{" if part == "{" else _checked(part)  # Python takes `{,3}` for a repeat


def _class_item(match: re.Match[str]) -> str:
    name, first, last = match.groups()
    if name and name not in NAMED_CLASSES:
        raise RefusedError(f"it uses {name} in brackets")
    if name:
        return NAMED_CLASSES[name]
    # Python keeps these for nested sets and their operators.
    ends = (rf"\{end}" if end in {*"[]^-&|~"} else _checked(end) for end in (first, last) if end)
    return "-".join(ends)


def _checked(part: str) -> str:
    if part.startswith("\\") and not SAME_ESCAPE.fullmatch(part):
        raise RefusedError(f"it uses {part}")
    return part


def _refuse_empty_matches(parts: list[str]) -> None:
    """The two libraries go on from an empty match in different ways, and repeat one so too."""
    if len(parts) == 1 and parts[0] in ("^", "$"):
        return
    unanchored = ["(?:)" if part in ANCHORS else _part(part) for part in parts]
    spans, openings = [slice(None)], list[int]()
    for place, (part, following) in enumerate(zip(parts, [*parts[1:], ""], strict=True)):
        if part.startswith("("):
            openings.append(place)
        elif part == ")":
            start = openings.pop()
            if following in ("*", "+") or re.fullmatch(REPEAT, following):
                spans.append(slice(start, place + 1))
    if any(re.fullmatch("".join(unanchored[span]), "") for span in spans):
        raise RefusedError("it, or a group that it repeats, can match an empty string")
