"""What a rule of the recipe returns."""

from typing import Generic, NamedTuple, TypeVar

Value = TypeVar("Value")


class Choice(NamedTuple, Generic[Value]):
    value: Value
    reason: str  # completes "key = value: ..." in the log
