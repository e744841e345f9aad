"""A branch on the size of an open axis."""

from collections.abc import Callable
from typing import Any

from keras import ops


def cond_on_size(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Where the size is known only one side is traced, so the other need not run at that size."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return ops.cond(condition, if_true, if_false)
