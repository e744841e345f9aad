"""A branch with a side that must not be taken."""

import torch


def always(outcome: bool, condition: torch.Tensor | bool) -> bool:
    """Raises unless the condition has the only outcome that was verified."""
    if bool(condition) != outcome:
        raise ValueError("No input was found for this side of the branch, so it was not verified.")
    return outcome
