"""Walks the arguments of an operator. PyTorch's pytrees would take most of a rehearsal's time."""

from torch import Tensor


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [x for part in value for x in tensors_in(part)]
    return tensors_in(list(value.values())) if isinstance(value, dict) else []


def mapped(function, value, kind):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return [mapped(function, part, kind) for part in value]
    if isinstance(value, dict):
        return {name: mapped(function, part, kind) for name, part in value.items()}
    return value
