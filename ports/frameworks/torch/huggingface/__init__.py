"""Models of Hugging Face's `transformers`, which is imported only if one is met.

`hub` opens a checkpoint and `examples` makes inputs for it. `source` calls a model as its users do,
with the `stand_ins` while it is traced. `configuration` makes it again at other sizes.
"""

from typing import Any

from torch import nn


def is_pretrained(module: object) -> bool:
    bases = ((base.__module__, base.__name__) for base in type(module).__mro__)
    return ("transformers.modeling_utils", "PreTrainedModel") in bases


def pretrained_parts(model: nn.Module) -> list[Any]:
    """A model of the user's own may have one as its body."""
    return [module for module in model.modules() if is_pretrained(module)]
