"""Shows ZeRO each layer as one flat parameter, so that its hooks and copies run once for the layer."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from wcacl_fast.model.encoders.packed import PackedLayer
from wcacl_fast.model.network import Network
from wcacl_fast.training.backends.flat import Layout

_Place = tuple[Tensor, torch.Size, tuple[int, ...], int]  # a flat parameter; a view's shape, strides, offset


class FlatLayer(nn.Module):
    """Parameters that `group_of` tells apart, by their names in the network, get a flat one each.

    The layer is no submodule, and has weights only during a call: views of the flat ones.
    """

    def __init__(
        self, layer: PackedLayer, name: str, group_of: Callable[[str], Hashable], regathers: bool
    ) -> None:
        super().__init__()
        self._layer, self._regathers = (layer,), regathers
        groups: dict[Hashable, dict[str, Tensor]] = {}
        for full_name, parameter in sorted(layer.named_parameters(name), key=lambda pair: pair[1].ndim):
            groups.setdefault((parameter.requires_grad, group_of(full_name)), {})[full_name] = parameter
        self.layouts: dict[Tensor, Layout] = {}
        for number, members in enumerate(groups.values()):
            layout, first = Layout(members), next(iter(members.values()))
            flat = nn.Parameter(layout.flattened(members, first.device), first.requires_grad)
            self.register_parameter(f"flat_{number}", flat)
            self.layouts[flat] = layout
        self._without_weights = dict.fromkeys(layer._parameters)
        layer._parameters.update(self._without_weights)

    def forward(self, *arguments: Any) -> Any:
        [layer] = self._layer
        weights: dict[str, Any] = layer._parameters
        for flat, layout in self.layouts.items():
            weights.update((name.rpartition(".")[2], view) for name, view in layout.views(flat).items())
        try:
            with self._saving_places():
                return layer(*arguments)
        finally:
            weights.update(self._without_weights)

    def _saving_places(self) -> AbstractContextManager:
        """A view that was saved for the backward pass would keep alive what stage 3 means to free."""
        if not self._regathers:
            return nullcontext()
        flats = {flat.untyped_storage().data_ptr(): flat for flat in self.layouts}

        def place_of(x: Tensor) -> Tensor | _Place:
            if (flat := flats.get(x.untyped_storage().data_ptr())) is None:
                return x.detach()
            return flat, x.shape, x.stride(), int(x.storage_offset() - flat.storage_offset())

        def at(saved: Tensor | _Place) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            flat, shape, strides, offset = saved
            return flat.detach().as_strided(shape, strides, flat.storage_offset() + offset)

        return saved_tensors_hooks(place_of, at)


def flatten_layers(
    network: Network, group_of: Callable[[str], Hashable], regathers: bool
) -> dict[Tensor, Layout]:
    """Returns what each trained parameter now holds: first the layers', whose sizes keep all aligned."""
    layouts: dict[Tensor, Layout] = {}
    for name, layer in list(network.named_modules()):
        if isinstance(layer, PackedLayer):
            network.set_submodule(name, flat_layer := FlatLayer(layer, name, group_of, regathers))
            layouts |= flat_layer.layouts
    for name, parameter in network.named_parameters():
        layouts.setdefault(parameter, Layout({name: parameter}))
    return {parameter: layout for parameter, layout in layouts.items() if parameter.requires_grad}
