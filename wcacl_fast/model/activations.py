"""The activations of `transformers`, imported at first use, since they bring much of it along."""

from torch import nn


def activation_named(name: str) -> nn.Module:
    from transformers.activations import ACT2FN

    return ACT2FN[name]
