"""The sizes of a call's results, as formulas, from those of its arguments.

A function needs a rule here if it computes with sizes. One that only hands its arguments' axes on
is left to `probing`, and is listed here only to save that time.
"""

from ports.frameworks.torch.shapes import moves, sampling, signals, windows  # noqa: F401  (they register their rules)
