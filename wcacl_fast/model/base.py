"""The Base: the weights that a run starts from, and the network that they become under its heads."""

import copy
import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from wcacl_fast.config import Experiment
from wcacl_fast.data.examples import CLASSIFIER, Head
from wcacl_fast.data.lineage import Start, TaskRecord
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.kinds import KINDS
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.adapters.base import AdapterDesign, AdapterWeights
from wcacl_fast.model.encoders import Encoder, PackedEncoder
from wcacl_fast.model.heads import HEAD_TYPES, LINEAR
from wcacl_fast.model.heads.base import HeadWeights
from wcacl_fast.model.heads.pooling import Normal, Pooler, PoolerDesign, Weights
from wcacl_fast.model.network import Network, OwnWeights
from wcacl_fast.model.outputs import matched_outputs

log = logging.getLogger(__name__)

_ONCE_COMPUTED = ("relative_key", "relative_key_query")  # by `transformers` 4, which ignored other values too


@dataclass(frozen=True)
class Base:
    """It is loaded once. Whatever trains, casts or moves weights takes a `copy`."""

    tokenizer: PreTrainedTokenizerBase
    encoder: Encoder
    design: PoolerDesign
    pooler: Weights | None = None
    heads: dict[Head, OwnWeights] = field(default_factory=dict)
    classifier: tuple[Head, OwnWeights] | None = None  # a hub model's, which has no task's name
    is_a_run: bool = False
    commit: str | None = None  # of a model on the hub
    embeds_sentences: bool = False  # by the mean. Only `pooling = "auto"` finds that out
    trained_length: int | None = None  # the most tokens that a sentence encoder is meant for
    earlier: Sequence[TaskRecord] = ()  # the tasks of the run that it is the model of
    start: Start | None = None  # if it has trained on no run's rows
    origin: Start | None = None  # of a run that can be started again
    former: "Base | None" = None  # the run that it starts again, whose heads lend their labels and no weights

    def copy(self) -> "Base":
        parts = ("encoder", "pooler", "heads", "classifier")
        return replace(self, **{part: copy.deepcopy(getattr(self, part)) for part in parts})

    def inherited_by(self, experiment: Experiment) -> list[TaskRecord]:
        """A run goes on answering the earlier tasks that its experiment does not list."""
        listed = {task.name for task in experiment.tasks}
        return [task for task in self.earlier if task.config.name not in listed]

    @property
    def has_adapters(self) -> bool:
        return any(weights.adapter for weights in self.heads.values())

    @property
    def prefix(self) -> str | None:
        """What the encoder expects before each text. Its configuration carries that from run to run."""
        return getattr(self.encoder.config, "text_prefix", None)

    @property
    def flops_per_token(self) -> int:
        """Estimates a forward pass's products. Training takes three times as many."""
        return 24 * self.encoder.config.num_hidden_layers * self.encoder.config.hidden_size**2

    @property
    def known_heads(self) -> dict[str, Head]:
        return {head.name: head for head in (self.former or self)._trained}

    @property
    def _trained(self) -> dict[Head, OwnWeights]:
        return self.heads | dict([self.classifier] if self.classifier else [])

    def checksum(self) -> int:
        """It ignores the weights' names and order, which may change with `transformers`."""
        of_heads = (part for weights in self._trained.values() for part in (weights.head, weights.adapter))
        above = [*(part.parts for part in of_heads if part), self.pooler or {}]
        tensors = [*self.encoder.parameters(), *(part for parts in above for part in parts.values())]
        sums = sorted(zlib.crc32(tensor.detach().contiguous().numpy().data) for tensor in tensors)
        return zlib.crc32(str(sums).encode())

    def require_faithful(self) -> None:
        """Only a new run asks this. One that exists was trained as the encoder is computed now."""
        config, key = self.encoder.config, "position_embedding_type"
        written = getattr(config, key, None)
        if written in _ONCE_COMPUTED and not self.is_a_run and not hasattr(type(config)(), key):
            raise InputError(
                f"model.encoder: {config.name_or_path} sets {key} to {written!r}, which `transformers` no "
                f"longer computes for {config.model_type}: it would run as if positions were absolute, and "
                "not as it was trained. Choose another encoder."
            )

    def type_of(self, name: str) -> str | None:
        """A head that is not trained has none."""
        known = self.known_heads
        return (self.former or self)._trained[known[name]].head.type if name in known else None

    def has_trained(self, head: Head) -> bool:
        return bool(self._trained_rows(head))

    def type_for(self, head: Head, asked: str | None) -> str:
        """A head that is trained already keeps its type. Any other gets the one asked for."""
        trained = self._trained[source].head.type if (source := self._source_of(head)) else None
        name = asked or trained or LINEAR
        if name not in HEAD_TYPES:
            raise InputError(
                f"head {head.name!r}: there is no head_type {name!r}. {suggest(name, HEAD_TYPES)}"
            )
        if self.has_trained(head) and name != trained:
            raise InputError(
                f"head {head.name!r} was trained as {trained!r}, not {name!r}. Remove `head_type`."
            )
        if KINDS[head.kind].per_token and not HEAD_TYPES[name].serves_tokens:
            raise InputError(f"head {head.name!r}: {name!r} does not label tokens. Remove `head_type`.")
        return name

    def network(
        self,
        heads: Sequence[Head] = (),
        dropouts: Mapping[str, float] | None = None,
        seed: int = 0,
        types: Mapping[str, str] | None = None,
        adapter: AdapterDesign | None = None,
        sets_others_aside: bool = False,
    ) -> Network:
        """Puts the encoder itself, not a copy, under the heads that it has and those asked for.

        Each of the latter that has no adapter gets one of that design.
        """
        config, generator = self.encoder.config, torch.Generator().manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator) * getattr(config, "initializer_range", 0.02)

        pooler = Pooler(self.design, self.pooler or self.design.fresh(config.hidden_size, normal))
        asked = {head.name: head for head in heads}
        aside = {
            head: self.heads[head] for head in self.heads if sets_others_aside and head.name not in asked
        }
        active = {head.name: head for head in self.heads if head not in aside} | asked
        firsts = {
            head: self._first_weights(head, self.type_for(head, (types or {}).get(name)), normal)
            for name, head in active.items()
        }
        weights = {
            head: OwnWeights(
                first,
                self._first_adapter(head, adapter if head.name in asked else None, normal),
                self.heads[head].ngrams if head in self.heads else None,
            )
            for head, first in firsts.items()
        }
        return Network(self.encoder, pooler, weights, dropouts or {}, aside)

    def _first_adapter(
        self, head: Head, design: AdapterDesign | None, normal: Normal
    ) -> AdapterWeights | None:
        trained = self._trained[source].adapter if (source := self._source_of(head)) else None
        if trained or not design:
            return trained
        assert isinstance(self.encoder, PackedEncoder)
        return AdapterWeights(design, ADAPTER_TYPES[design.type].fresh(design, self.encoder, normal))

    def _first_weights(self, head: Head, head_type: str, normal: Normal) -> HeadWeights:
        of_type, width = HEAD_TYPES[head_type], self.encoder.config.hidden_size
        parts = of_type.fresh(head, self.design.width(width) if of_type.reads_features else width, normal)
        source, rows = self._source_of(head), self._trained_rows(head)
        if source and rows:
            parts |= {
                part: x
                for part, x in self._trained[source].head.parts.items()
                if part not in ("weight", "bias")
            }
            for row, (weight, bias) in rows.items():
                parts["weight"][row], parts["bias"][row] = weight, bias
        elif source:
            log.warning(
                "Task %r gets a new head: its labels %s are not those of the encoder's classifier, %s.",
                *(head.name, list(head.labels), list(source.labels)),
            )
        return HeadWeights(head_type, parts)

    def _source_of(self, head: Head) -> Head | None:
        """A head starts from its namesake, or else from the shared QA head or a hub model's classifier."""
        trained = {each.name: each for each in self._trained}
        common = trained.get("qa" if head.kind == "qa" else CLASSIFIER)
        labels_texts = self.classifier and common and not any(KINDS[h.kind].per_token for h in (head, common))
        fits = common and (common.kind == head.kind or labels_texts)
        return trained.get(head.name) or (common if fits else None)

    def _trained_rows(self, head: Head) -> dict[int, tuple[Tensor, Tensor]]:
        """The last layer's rows are matched by name, since two models may order their labels differently."""
        if (source := self._source_of(head)) is None:
            return {}
        parts = self._trained[source].head.parts
        rows = list(zip(parts["weight"], parts["bias"], strict=True))
        if source.name == head.name:
            return dict(enumerate(rows))  # new labels come last
        zeros = torch.zeros_like(parts["weight"][0]), torch.zeros(())
        matched = {row: zeros if n is None else rows[n] for row, n in matched_outputs(head, source).items()}
        # A regression predicts what it did before, whatever its units.
        return {
            row: (w / head.deviation, (b - head.mean) / head.deviation) for row, (w, b) in matched.items()
        }
