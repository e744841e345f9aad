"""What a live model holds between calls: finding what a call changed, and putting it back."""

import dis
import functools
import inspect
import pickle
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

MISSING = object()
MAX_DEPTH = 4  # of containers and objects inside an attribute
MAX_ITEMS = 1000  # a longer container is data, such as a vocabulary, and its items are not opened
LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "tensorflow", "keras", "tf_keras"}


class Kind(Enum):
    REFERENCE = auto()  # which object a name or a container holds
    VALUES = auto()  # of a tensor, which may change in place
    WEIGHT = auto()  # likewise, of a trainable one
    STREAM = auto()  # the position of a random generator
    SEED = auto()  # that of a Keras layer's own generator, which its dropout moves on


@dataclass(frozen=True)
class Access:
    kind: Kind
    read: Callable[[], Any]
    write: Callable[[Any], object]


@dataclass(frozen=True)
class Slot:
    """One place that can hold something from call to call."""

    holder: int  # the identity of an object
    key: Hashable  # in that object, if it is a dict
    layer: str = field(compare=False)
    name: str = field(compare=False)
    access: Access = field(compare=False)

    @property
    def kind(self) -> Kind:
        return self.access.kind

    def value(self) -> Any:
        value = self.access.read()
        return np.array(value) if self.kind in (Kind.VALUES, Kind.WEIGHT, Kind.SEED) else value


@dataclass(frozen=True)
class Owner:
    """A layer, and the live dicts of what it holds itself."""

    name: str
    namespaces: Sequence[MutableMapping[str, Any]]
    internals: frozenset[str] = frozenset()  # the names in those that are the framework's own
    code: type = object


class ClassAttributes(MutableMapping[str, Any]):
    """A class's own, which its instances share."""

    def __init__(self, code: type) -> None:
        self.code = code

    def __getitem__(self, name: str) -> Any:
        return vars(self.code)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.code, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.code, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in vars(self.code) if not name.startswith("__"))

    def __len__(self) -> int:
        return len([*self.__iter__()])


class AssignedGlobals(MutableMapping[str, Any]):
    """Those that a function declares `global`, and assigns to."""

    def __init__(self, function: FunctionType) -> None:
        function = inspect.unwrap(function)
        steps = dis.get_instructions(function)
        self.names = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        self.scope = function.__globals__

    def __getitem__(self, name: str) -> Any:
        return self.scope[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.scope[name] = value

    def __delitem__(self, name: str) -> None:
        del self.scope[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.scope if name in self.names)

    def __len__(self) -> int:
        return len(self.names & self.scope.keys())


class Items(list[Any]):
    """What a list, a queue or a set holds."""


Changes = dict[Slot, Any]
AccessTo = Callable[[Any], Access | None]  # for a framework's tensors and generators


class State:
    """As it is when this is made."""

    def __init__(self, owners: list[Owner], access_to: AccessTo, generators: Iterable[Any] = ()):
        self.access_to = access_to
        self.namespaces = [(owner, names) for owner in owners for names in owner.namespaces]
        by_class = {owner.code: owner for owner in reversed(owners) if not _is_stock(owner.code)}
        for code, owner in by_class.items():
            self.namespaces += [(owner, names) for names in _shared_by(code)]
        self.holders = {id(names): names for _, names in self.namespaces}
        self.saved = {slot: slot.value() for slot in self._slots(self.holders)}
        shared = map(self._access, (random, np.random, *generators, *_globals_of(owners)))
        accesses = [*shared, *(slot.access for slot in self.saved)]
        self.streams = [access for access in accesses if access and access.kind is Kind.STREAM]

    def whole_numbers(self) -> set[int]:
        """That the user's layers have as attributes, or in their methods."""
        own = (names for owner, names in self.namespaces if not _is_stock(owner.code))
        items = [item for names in own for item in names.values()]
        functions = [item for item in items if isinstance(item, FunctionType)]
        items += (constant for each in functions for constant in each.__code__.co_consts)
        return {item for item in items if type(item) is int and item < 2**31}

    def changes(self) -> Changes:
        return {slot: slot.value() for slot in self._changed()}

    def restore(self) -> None:
        for slot in self._changed():
            if slot.holder in self.holders:  # else it is inside something new, which goes whole
                slot.access.write(self.saved.get(slot, MISSING))

    def release(self, slots: Iterable[Slot]) -> None:
        """Leave the values of these tensors alone from now on."""
        for slot in list(slots):
            del self.saved[slot]

    def positions(self) -> list[bytes]:
        """Of the random generators that the model can reach."""
        return [stream.read() for stream in self.streams]

    def rewind(self, positions: list[bytes]) -> None:
        for stream, position in zip(self.streams, positions, strict=True):
            stream.write(position)

    def _changed(self) -> list[Slot]:
        return [
            slot
            for slot in dict.fromkeys([*self.saved, *self._references()])
            if not _same(slot.access.read(), self.saved.get(slot, MISSING))
        ]

    def _references(self) -> Iterator[Slot]:
        return (slot for slot in self._slots({}) if slot.kind is Kind.REFERENCE)

    def _slots(self, seen: dict[int, Any]) -> Iterator[Slot]:
        for owner, names in self.namespaces:
            for name in [name for name in names if name not in owner.internals]:
                yield Slot(id(names), name, owner.name, name, _entry(names, name))
                for holder, key, access in self._inside(names[name], seen, 0):
                    yield Slot(id(holder), key, owner.name, name, access)

    def _inside(self, item: Any, seen: dict[int, Any], depth: int) -> Iterator[tuple[Any, ...]]:
        if isinstance(item, int | float | str | None) or depth > MAX_DEPTH:
            return
        item = vars(item) if _is_users_object(item) else item
        if id(item) in seen:
            return
        seen[id(item)] = item
        if access := self._access(item):
            yield item, None, access
        if not isinstance(item, dict | list | deque | tuple) or len(item) > MAX_ITEMS:
            return
        if isinstance(item, dict):
            yield from [(item, key, _entry(item, key)) for key in item]
        for part in list(item.values() if isinstance(item, dict) else item):
            yield from self._inside(part, seen, depth + 1)

    def _access(self, item: object) -> Access | None:
        if isinstance(item, list | deque | set):
            return _items(item)
        if isinstance(item, np.ndarray) and item.flags.writeable and item.dtype.kind in "biuf":
            return Access(Kind.VALUES, lambda: item, functools.partial(np.copyto, item))
        if item is random or type(item) is random.Random:
            return _stream(item.getstate, item.setstate)
        if item is np.random or isinstance(item, np.random.RandomState):
            return _stream(item.get_state, item.set_state)
        if isinstance(item, np.random.Generator):
            bits = item.bit_generator
            return _stream(lambda: bits.state, functools.partial(setattr, bits, "state"))
        return self.access_to(item)


def _entry(holder: MutableMapping[Any, Any], key: Any) -> Access:
    def write(value: Any) -> None:
        if value is MISSING:
            holder.pop(key, None)
        else:
            holder[key] = value

    return Access(Kind.REFERENCE, lambda: holder.get(key, MISSING), write)


def _items(container: Any) -> Access:
    def write(items: Items) -> None:
        container.clear()
        if isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)

    return Access(Kind.REFERENCE, lambda: Items(container), write)


def _stream(get_state: Callable[[], Any], set_state: Callable[[Any], Any]) -> Access:
    """As bytes, which compare."""
    return Access(
        Kind.STREAM, lambda: pickle.dumps(get_state()), lambda at: set_state(pickle.loads(at))
    )


@functools.lru_cache(maxsize=1024)
def _shared_by(code: type) -> list[MutableMapping[str, Any]]:
    """What all instances of a class can keep something in."""
    methods = [item for item in vars(code).values() if isinstance(item, FunctionType)]
    return [ClassAttributes(code), *filter(None, map(AssignedGlobals, methods))]


def _is_stock(code: type) -> bool:
    return str(code.__module__).partition(".")[0] in LIBRARIES


def _is_users_object(item: object) -> bool:
    """One that may keep a layer's state for it. A layer is not, since it is an owner itself."""
    if isinstance(item, SimpleNamespace | Namespace):
        return True
    packages = {str(base.__module__).partition(".")[0] for base in type(item).__mro__}
    is_plain = packages & LIBRARIES <= {"builtins", "abc", "typing"}
    return is_plain and not packages <= LIBRARIES and hasattr(item, "__dict__")


def _globals_of(owners: list[Owner]) -> list[Any]:
    """What the files of the layers' methods and functions hold."""
    classes = [vars(code) for code in {owner.code for owner in owners}]
    namespaces = [*classes, *(names for owner in owners for names in owner.namespaces)]
    functions = (
        item for names in namespaces for item in names.values() if inspect.isfunction(item)
    )
    scopes = {id(function.__globals__): function.__globals__ for function in functions}
    held = (item for scope in scopes.values() for item in list(scope.values()))
    return [item for item in held if not inspect.ismodule(item)]


def _same(value: Any, saved: Any) -> bool:
    if value is saved:
        return True
    if type(value) is not type(saved):
        return False
    if isinstance(value, np.ndarray):
        if np.array_equal(value, saved):
            return True
        return bool((value != value).any()) and value.tobytes() == saved.tobytes()  # for NaN
    if isinstance(value, Items):
        return len(value) == len(saved) and all(map(_same, value, saved))
    return isinstance(value, int | float | str | bytes) and value == saved
