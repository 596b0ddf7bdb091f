"""Any other encoder of `transformers`, padded on the way in and packed again on the way out."""

import copy
import inspect

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from wcacl_fast.batching.packing import Batch
from wcacl_fast.errors import InputError
from wcacl_fast.model.encoders.base import Encoder


class PaddedEncoder(Encoder):
    packed = False

    def __init__(self, backbone: PreTrainedModel) -> None:
        super().__init__()
        self.config, self.backbone = backbone.config, backbone
        # The heads bring their own pooler. This one would never get a gradient, so it is kept in a plain
        # list, where it is no parameter of ours, until the model is saved.
        self._set_aside = [getattr(backbone, "pooler", None)]
        backbone.pooler = None
        self.takes_segments = "token_type_ids" in inspect.signature(backbone.forward).parameters
        first_position = getattr(getattr(backbone, "embeddings", None), "padding_idx", -1) + 1
        self.max_length = getattr(self.config, "max_position_embeddings", 512) - first_position

    def forward(self, batch: Batch, key: Tensor | None, first_only: bool) -> Tensor:
        if self.backbone.training != (key is not None):
            self.backbone.train(key is not None)
        places = batch.owners.long(), batch.positions.long()

        def padded(values: Tensor, fill: int = 0) -> Tensor:
            grid = values.new_full((batch.shape.sequences, batch.shape.max_length), fill)
            return grid.index_put_(places, values).long()

        inputs = {
            "input_ids": padded(batch.tokens, self.config.pad_token_id or 0),
            "attention_mask": padded(torch.ones_like(batch.tokens)),
        }
        if self.takes_segments:
            inputs["token_type_ids"] = padded(batch.segments)
        hidden = self.backbone(**inputs).last_hidden_state
        return hidden[:, 0] if first_only else hidden[places]

    def pads_on(self, device: torch.device) -> bool:
        return True

    def recompute_activations(self) -> None:
        # Its name changed within 5.x.
        enable = getattr(self.backbone, "activation_checkpointing_enable", None)
        try:
            (enable or self.backbone.gradient_checkpointing_enable)({"use_reentrant": False})
        except ValueError as error:
            raise InputError(
                f"train.activation_checkpointing: {self.config.model_type} encoders do not support it. "
                "Set it to false, and lower train.max_tokens instead."
            ) from error

    def layer_list(self) -> nn.ModuleList | None:
        lists = (module for module in self.backbone.modules() if isinstance(module, nn.ModuleList))
        found = [each for each in lists if len(each) == self.config.num_hidden_layers]
        return found[0] if len(found) == 1 else None  # XLM has a list for each part of a layer

    def to_transformers(self) -> PreTrainedModel:
        model = copy.deepcopy(self.backbone)
        model.pooler = copy.deepcopy(self._set_aside[0])
        return model
