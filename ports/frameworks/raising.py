"""Telling a model's own check of its inputs from any other failure."""

import dis
from types import FrameType


def package_of(frame: FrameType) -> str | None:
    """None for code from elsewhere, such as a saved lambda, which Keras runs in its own globals."""
    if frame.f_code.co_filename != frame.f_globals.get("__file__"):
        return None
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_deliberate(failure: BaseException, packages: tuple[str, ...]) -> bool:
    """Whether an `assert` or a `raise` outside these packages gave it, and not for a wrong type."""
    last = failure.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or isinstance(failure, TypeError):
        return False
    code = last.tb_frame.f_code
    raises = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return raises and package_of(last.tb_frame) not in packages
