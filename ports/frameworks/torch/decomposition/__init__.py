"""Reading a call that has no reader as the simpler calls that it is made of.

`dispatch` runs it on tensors without values, and hands each ATen op to a reader or splits it
further. `symbols` follows open sizes through that. The other files hold our own decompositions,
for where PyTorch has none, or has one whose gradient is not the op's.
"""

from ports.frameworks.torch.decomposition import (  # noqa: F401  (they register their functions)
    linalg,
    losses,
    moves,
    pointwise,
    statistics,
)
