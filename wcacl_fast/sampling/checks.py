"""Turns arguments and saved states into plain Python values, or says what is wrong with them."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wcacl_fast.errors import InputError

STATE_FORMAT = 1
LARGEST = sys.float_info.max
LARGEST_LOSS = 1e300  # leaves room for sums and differences


def integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be an integer, not {brief(value)}.")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most}"
        raise InputError(f"{name} must be {bound}, not {brief(value)}.")
    return int(value)


def number(name: str, value: Any, least: float = 0, most: float = LARGEST) -> float:
    plain: Any = value.item() if isinstance(value, np.generic) else value  # a float32 cannot hold the bounds
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(plain) <= LARGEST:
        raise InputError(f"{name} must be a finite number, not {brief(value)}.")
    if not least <= plain <= most:
        bound = f"at least {least}" if plain < least else f"at most {most}"
        raise InputError(f"{name} must be {bound}, not {brief(plain)}.")
    return float(plain)


def entries(name: str, values: Any, n_tasks: int | None = None) -> Sequence[Any]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple | range):
        raise InputError(f"{name} must be a list or an array, not {brief(values)}.")
    if n_tasks is not None and len(listed) != n_tasks:
        raise InputError(f"{name} must have one entry per task: {n_tasks}, not {len(listed)}.")
    return listed


def integers(name: str, values: Any, n_tasks: int | None = None, least: int = 0) -> list[int]:
    return [integer(f"{name}[{i}]", value, least) for i, value in enumerate(entries(name, values, n_tasks))]


def numbers(
    name: str, values: Any, n_tasks: int | None = None, least: float = 0, most: float = LARGEST
) -> list[float]:
    listed = entries(name, values, n_tasks)
    return [number(f"{name}[{i}]", value, least, most) for i, value in enumerate(listed)]


def masses(name: str, values: Any, n_tasks: int) -> NDArray[np.float64]:
    """Numbers of which only the ratios matter, scaled so that the largest is 1."""
    array = np.array(numbers(name, values, n_tasks))
    if not array.any():
        raise InputError(f"{name} must not all be 0.")
    return array / array.max()


def names(task_names: Any, n_tasks: int) -> list[str]:
    """What messages call each task: its quoted name, or else its number."""
    listed = range(n_tasks) if task_names is None else entries("task_names", task_names, n_tasks)
    return [repr(name) for name in listed]


def observation(task: Any, loss: Any, n_tasks: int) -> tuple[int, float]:
    task = integer("task", task, most=n_tasks - 1)
    return task, number(f"The loss of task {task}", loss, most=LARGEST_LOSS)


def seed(value: Any) -> int:
    return integer("seed", value, most=2**64 - 1)


def write_generator(state: int) -> str:
    """As text, since many JSON readers round integers of 64 bits."""
    return f"{state:016x}"


def read_generator(text: Any) -> int:
    if not isinstance(text, str) or not re.fullmatch("[0-9a-f]{16}", text):
        raise InputError(f"random must be 16 hexadecimal digits, not {brief(text)}.")
    return int(text, 16)


def mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dictionary, not {brief(value)}.")
    return value


@contextmanager
def loading(state: Any, **expected: object) -> Iterator[None]:
    """Checks a state's format and `expected` entries, and explains whatever is refused inside the block."""
    try:
        for key, value in {"format": STATE_FORMAT, **expected}.items():
            found = mapping("it", state)[key]
            if type(found) is not type(value) or found != value:
                raise InputError(f"its {key} is {brief(found)}, and this sampler needs {value!r}.")
        yield
    except KeyError as missing:
        raise InputError(f"Cannot load the state: it lacks {missing}. Pass what state_dict() gave.") from None
    except InputError as error:
        reason = str(error).removeprefix("Cannot load the state: ")  # states nest
        raise InputError(f"Cannot load the state: {reason}") from None
