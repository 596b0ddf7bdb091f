"""For each parameter: its weight decay, its multiple of the learning rate, and whether it trains at all."""

from typing import NamedTuple

from torch import nn

from wcacl_fast.config import TrainConfig
from wcacl_fast.model.network import Network


class Treatment(NamedTuple):
    weight_decay: float
    rate: float  # times the schedule's


def trained_parameters(network: Network) -> dict[str, nn.Parameter]:
    """The others are frozen: they get no gradient and no optimiser state, and no checkpoint holds them."""
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def parameter_groups(network: Network, train: TrainConfig) -> dict[Treatment, dict[str, nn.Parameter]]:
    """The trained parameters by name. Weight decay applies to matrices, and not to biases and LayerNorm."""
    rates = _rates(network, train)
    groups: dict[Treatment, dict[str, nn.Parameter]] = {}
    for name, parameter in sorted(trained_parameters(network).items(), key=lambda pair: pair[1].ndim == 1):
        treatment = Treatment(train.weight_decay * (parameter.ndim > 1), rates[parameter])
        groups.setdefault(treatment, {})[name] = parameter
    return groups


def _rates(network: Network, train: TrainConfig) -> dict[nn.Parameter, float]:
    return dict.fromkeys(network.parameters(), 1.0)
