"""For each parameter: its weight decay, its multiple of the learning rate, and whether it trains at all."""

from typing import NamedTuple

from torch import nn

from wcacl_fast.config import TrainConfig
from wcacl_fast.errors import InputError
from wcacl_fast.model.encoders import Encoder
from wcacl_fast.model.network import Network


class Treatment(NamedTuple):
    rate: float  # times the schedule's
    weight_decay: float


def freeze(network: Network, train: TrainConfig, *parts: nn.Module | nn.Parameter) -> Network:
    """These parts, and all parameters whose rate is 0. Call it before a back end takes the network."""
    for parameter, rate in _rates(network, train).items():
        parameter.requires_grad_(rate > 0)
    for part in parts:
        part.requires_grad_(False)
    return network


def lowest_parameters(encoder: Encoder, count: int) -> list[nn.Parameter]:
    """Those of so many layers, and of the embeddings below them.

    A padded encoder's other weights outside its layers count too, since any might feed the lowest layer.
    """
    if not count:
        return []
    layers = encoder.layer_list()
    if layers is None or count > len(layers):
        raise InputError(
            f"model.frozen_layers is {count}, but this {encoder.config.model_type} encoder has "
            f"{len(layers or ())} layers with weights of their own. Lower it."
        )
    in_layers = set(layers.parameters())
    outside = {name: p for name, p in encoder.named_parameters() if p not in in_layers}
    below = [p for name, p in outside.items() if "embed" in name or not encoder.packed]
    return [*below, *layers[:count].parameters()]


def trained_parameters(network: Network) -> dict[str, nn.Parameter]:
    """The others are frozen: they get no gradient and no optimiser state, and no checkpoint holds them."""
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def treatments(network: Network, train: TrainConfig) -> dict[str, Treatment]:
    """Of the trained parameters, equal ones together. Only matrices decay, and not biases and LayerNorm."""
    rates = _rates(network, train)
    by_name = {
        name: Treatment(rates[parameter], train.weight_decay * (parameter.ndim > 1))
        for name, parameter in trained_parameters(network).items()
    }
    return dict(sorted(by_name.items(), key=lambda pair: pair[1]))


def require_layers(encoder: Encoder, train: TrainConfig) -> nn.ModuleList:
    """Those that `layer_decay` counts."""
    layers = encoder.layer_list()
    if layers is None and train.layer_decay != 1:
        raise InputError(
            f"train.layer_decay: this {encoder.config.model_type} encoder does not keep each layer's weights "
            "together and to itself, so a layer cannot be given a rate. Remove the key."
        )
    return layers or nn.ModuleList()


def _rates(network: Network, train: TrainConfig) -> dict[nn.Parameter, float]:
    encoder, decay = network.encoder, train.layer_decay
    rates = dict.fromkeys([*network.heads.parameters(), *network.adapters.parameters()], train.head_lr_factor)
    if decay == 1:
        return rates | dict.fromkeys(encoder.parameters(), 1.0)
    layers = require_layers(encoder, train)
    for name, parameter in encoder.named_parameters():  # what is in no layer lies below all, or above
        rates[parameter] = decay ** len(layers) if "embed" in name else 1.0
    for depth, layer in enumerate(reversed(layers)):
        rates |= dict.fromkeys(layer.parameters(), decay**depth)
    return rates
