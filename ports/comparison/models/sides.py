"""A record for anything that each of the two frameworks has one of."""

from typing import Generic, NamedTuple, TypeVar

from ports.framework import Framework

T = TypeVar("T", covariant=True)


class Sides(NamedTuple, Generic[T]):
    keras: T
    torch: T

    def of(self, framework: Framework) -> T:
        return self.keras if framework is Framework.KERAS else self.torch


def differ(what: str, keras: object, torch: object) -> str:
    """The sentence that sets the two values of a setting side by side."""
    return f"{what} is {keras} in Keras, and {torch} in PyTorch."
