"""A LightningModule that logs nothing, and cannot tell how far its training has come."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

from ports.frameworks.structures import flatten
from ports.graph.training import UnportableError

LOGGING = ("log", "log_dict", "print")
OF_THE_TRAINER = (
    "current_epoch", "global_step", "trainer", "logger", "loggers", "optimizers", "lr_schedulers",
)  # fmt: skip
UPDATING = ("step", "zero_grad", "backward", "update_parameters")
OPERATORS = """
    add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow neg abs round
    and or eq ne lt le gt ge getitem call
"""


@dataclass
class Questions:
    """What one call asks of things that it cannot know. Past `answers`, the answer is no."""

    answers: list[bool] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def ask(self, name: str) -> bool:
        self.names.append(name)
        return len(self.names) <= len(self.answers) and self.answers[len(self.names) - 1]

    def other_answers(self) -> Iterator[list[bool]]:
        for count in range(len(self.names) - len(self.answers)):
            yield [*self.answers, *[False] * count, True]


class Unknown:
    """Whatever is computed from it is unknown too. It can be logged, but not be part of a loss."""

    def __init__(self, name: str, questions: Questions) -> None:
        vars(self).update(_name=name, _questions=questions)

    def refusal(self) -> UnportableError:
        return UnportableError(f"its training_step depends on {self._name}")

    def _same(self, *args: object, **kwargs: object) -> "Unknown":
        return self

    def _refuse(self, *args: object) -> NoReturn:
        raise self.refusal()

    __int__ = __float__ = __index__ = __iter__ = __setitem__ = __setattr__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse() if name in UPDATING else self

    def __bool__(self) -> bool:
        return self._questions.ask(self._name)

    def __format__(self, specification: str) -> str:
        return self._name

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> "Unknown":
        found = next(item for item in flatten([args, kwargs]) if isinstance(item, cls))
        name = func.__name__
        is_in_place = name.startswith(("__i", "__set")) or (name[-1] == "_" and name[-2] != "_")
        return found._refuse() if is_in_place else found


for _operator in OPERATORS.split():
    setattr(Unknown, f"__{_operator}__", Unknown._same)


class Record(list[Any]):
    """Stands in for a list that a step may add to, for the end of the epoch."""

    was_read = False

    def __getitem__(self, index: Any) -> Any:
        self.was_read = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self.was_read = True
        return super().__iter__()

    def __len__(self) -> int:
        self.was_read = True
        return super().__len__()


def is_metric(item: object) -> bool:
    return any(base.__module__.startswith("torchmetrics.") for base in type(item).__mro__)


@contextmanager
def quiet(module: nn.Module, questions: Questions) -> Iterator[None]:
    """Its metrics are not run, and its lists end as they began."""
    own, replaced = vars(module), dict[str, Any]()
    records = {name: Record(item) for name, item in own.items() if type(item) is list}
    replaced |= records
    replaced |= dict.fromkeys(LOGGING, lambda *args, **kwargs: None)
    replaced |= {name: Unknown(f"self.{name}", questions) for name in OF_THE_TRAINER}
    with ExitStack() as stack:
        lists = {name: own[name] for name in records}
        kind: type = type(module)
        stack.callback(object.__setattr__, module, "__class__", kind)
        object.__setattr__(module, "__class__", _without_properties(kind))
        stack.enter_context(_with_attributes(module, replaced))
        for name, metric in module.named_modules():
            if is_metric(metric):
                unknown = Unknown(f"the metric {name}", questions)
                stand_ins = dict.fromkeys(("forward", "update", "compute"), unknown)
                stack.enter_context(_with_attributes(metric, stand_ins))
        yield
        for name, record in records.items():
            if record.was_read and len(record) != len(lists[name]):
                raise UnportableError(f"its training_step keeps {name} from one call to the next")


@functools.cache
def _without_properties(kind: type) -> type:
    """So that attributes can take their place."""
    return type(kind.__name__, (kind,), dict.fromkeys(OF_THE_TRAINER))


@contextmanager
def _with_attributes(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
