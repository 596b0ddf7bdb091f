"""Random encoders and examples, so that the checks need no download."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_model

from wcacl_fast.batching.packing import Item
from wcacl_fast.data.examples import Examples, Head, offsets_of
from wcacl_fast.model.encoders import PACKED
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.network import Network

LENGTHS = (70, 1, 33, 16, 2, 17, 64, 5)  # of a pass's sequences

_WORDS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz")
_FIRST_WORD = _WORDS.index("a")  # a family may pad with any before it
_HEADS = (Head("topic", "classification", ("a", "b", "c")), Head("span", "qa", ("start", "end")))

# Heads of 64, as flash attention wants them. The families share all they can, and so their compiled kernels.
_SMALL = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 256,
    "max_position_embeddings": 128,
    "vocab_size": len(_WORDS),
    "type_vocab_size": 2,
    "pad_token_id": 0,
    "layer_norm_eps": 1e-12,
}
# What a family needs besides, to be small and to reach each of its ops.
_FAMILY_SETTINGS: dict[str, dict[str, Any]] = {
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": "p2c|c2p",
        "position_buckets": 32,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
    },
    "distilbert": {"hidden_dim": 256},
    "electra": {"embedding_size": 64},
    "modernbert": {"local_attention": 32, "attention_dropout": 0.1, "mlp_dropout": 0.1}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
}


def families() -> dict[str, dict[str, Any]]:
    """A `model_type` for each architecture that runs packed, with the settings of a small one."""
    firsts = {architecture: family for family, architecture in reversed(PACKED.items())}
    return {family: _SMALL | _FAMILY_SETTINGS.get(family, {}) for family in sorted(firsts.values())}


def write_encoder(
    parent: Path, family: str, settings: Mapping[str, Any], drops_attention: bool = True
) -> Path:
    """The same weights on every rank. No bias or LayerNorm keeps a neutral value, which hides faults."""
    config = transformers.AutoConfig.for_model(family, **settings)
    if not drops_attention:
        config.update({key: 0.0 for key in vars(config) if "attention" in key and "dropout" in key})
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.6 / config.hidden_size**0.5
    folder = Path(mkdtemp(dir=parent))
    config.save_pretrained(folder)
    save_model(model, str(folder / "model.safetensors"))  # `save_pretrained` would write on rank 0 alone
    transformers.BertTokenizer(vocab={word: id_ for id_, word in enumerate(_WORDS)}).save_pretrained(folder)
    return folder


def network_from(encoder: Path, dropout: float | None = None) -> Network:
    """With a head for sentences and one for tokens."""
    return load_base(str(encoder), dropout).network(_HEADS)


def random_items(lengths: Sequence[int], every_token: bool, seed: int, weight: float) -> list[Item]:
    """With `every_token`, every other one is for the head that reads tokens."""
    random, offsets, count = np.random.default_rng(seed), offsets_of(lengths), len(lengths)
    heads = np.arange(count) % 2 * every_token
    choices = np.where(heads, lengths, len(_HEADS[0].labels))
    examples = Examples(
        tokens=random.integers(_FIRST_WORD, len(_WORDS), offsets[-1], dtype=np.int32),
        segments=random.integers(2, size=offsets[-1], dtype=np.uint8),
        offsets=offsets,
        targets=np.sort(random.integers(choices[:, None], size=(count, 2))).astype(np.float32),
        rows=np.arange(count),
    )
    return [Item(examples, number, lengths[number], int(heads[number]), weight) for number in range(count)]
