"""Any other encoder of `transformers`, padded on the way in and packed again on the way out."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch, pack_all
from wcacl_fast.data.examples import Examples, offsets_of
from wcacl_fast.errors import InputError
from wcacl_fast.model.encoders.base import Branches, Encoder
from wcacl_fast.ops.attention.cudnn import without_cudnn

if TYPE_CHECKING:  # it takes a second and a half to import
    from transformers import PreTrainedModel

_SHORT, _LONG = 8, 32  # the lengths that show whether padding matters
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


class PaddedEncoder(Encoder):
    packed = False

    def __init__(self, backbone: "PreTrainedModel") -> None:
        super().__init__()
        self.config, self.backbone = backbone.config, backbone
        # The heads bring their own pooler. This one would never get a gradient, so it is kept in a plain
        # list, where it is no parameter of ours, until the model is saved.
        self._set_aside = [getattr(backbone, "pooler", None)]
        backbone.pooler = None
        self._minds_padding = False
        self.takes_segments = "token_type_ids" in inspect.signature(backbone.forward).parameters
        first_position = getattr(getattr(backbone, "embeddings", None), "padding_idx", -1) + 1
        self.max_length = getattr(self.config, "max_position_embeddings", 512) - first_position

    def forward(self, batch: Batch, key: Tensor | None, first_only: bool, branches: Branches = ()) -> Tensor:
        assert not branches
        if self.backbone.training != (key is not None):
            self.backbone.train(key is not None)
        if self._minds_padding and key is None and batch.shape.sequences > 1:
            return torch.cat([self(alone, None, first_only) for alone in _one_by_one(batch)])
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
        with without_cudnn():
            hidden = self.backbone(**inputs).last_hidden_state
        return hidden[:, 0] if first_only else hidden[places]

    @torch.no_grad()
    def keep_rows_apart(self) -> None:
        """Some architectures let padding into their result, and with it the lengths of other rows."""
        lengths = [_SHORT, min(_LONG, self.max_length)]
        tokens = getattr(self.config, "vocab_size", 128) - 1 - np.arange(sum(lengths), dtype=np.int32) % 7
        batch = _unlabelled(tokens, np.zeros_like(tokens), lengths).to(self.backbone.device)
        together, alone = self(batch, None, False)[:_SHORT], self(next(_one_by_one(batch)), None, False)
        self._minds_padding |= bool((together - alone).norm() > _ROUNDING[alone.dtype] * alone.norm())

    def pads_on(self, device: torch.device) -> bool:
        return True

    def recompute_activations(self) -> None:
        # Its name changed within 5.x.
        enable = getattr(self.backbone, "activation_checkpointing_enable", None)
        options = {"use_reentrant": False, "context_fn": _around_both_computations}
        try:
            (enable or self.backbone.gradient_checkpointing_enable)(options)
        except ValueError as error:
            raise InputError(
                f"train.activation_checkpointing: {self.config.model_type} encoders do not support it. "
                "Set it to false, and lower train.max_tokens instead."
            ) from error
        self.backbone.disable_input_require_grads()  # or the backward pass would go through frozen layers

    def layer_list(self) -> nn.ModuleList | None:
        lists = (module for module in self.backbone.modules() if isinstance(module, nn.ModuleList))
        found = [each for each in lists if len(each) == self.config.num_hidden_layers]
        return found[0] if len(found) == 1 else None  # XLM has a list for each part of a layer

    def to_transformers(self) -> "PreTrainedModel":
        model = copy.deepcopy(self.backbone)
        model.pooler = copy.deepcopy(self._set_aside[0])
        return model


def _around_both_computations() -> tuple[AbstractContextManager, AbstractContextManager]:
    """A layer is computed again in the backward pass, outside `forward`, and must take the same kernel."""
    return nullcontext(), without_cudnn()


def _one_by_one(batch: Batch) -> Iterator[Batch]:
    tokens, segments = batch.tokens.cpu().numpy(), batch.segments.cpu().numpy()
    for start, stop in pairwise(batch.offsets.tolist()):
        yield _unlabelled(tokens[start:stop], segments[start:stop], [stop - start]).to(batch.tokens.device)


def _unlabelled(tokens: np.ndarray, segments: np.ndarray, lengths: list[int]) -> Batch:
    count = len(lengths)
    return pack_all(
        Examples(tokens, segments, offsets_of(lengths), np.zeros((count, 1), np.float32), np.arange(count))
    )
