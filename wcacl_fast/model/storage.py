"""A run's `model/` folder: an ordinary `transformers` encoder and tokeniser, with the heads beside them."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedTokenizerBase

from wcacl_fast.data.examples import Head
from wcacl_fast.data.files import file_digest
from wcacl_fast.errors import InputError
from wcacl_fast.model.adapters.base import AdapterDesign, AdapterWeights
from wcacl_fast.model.encoders import Encoder
from wcacl_fast.model.heads.base import HeadWeights
from wcacl_fast.model.heads.pooling import Layer, PoolerDesign, Weights
from wcacl_fast.model.network import Network, OwnWeights
from wcacl_fast.model.ngrams import Ngrams
from wcacl_fast.run import migrate

if TYPE_CHECKING:  # it takes a second and a half to import
    from transformers import PreTrainedModel

MODEL_FOLDER = "model"
HEAD_NAMES = "heads.json"
ENCODER_WEIGHTS = "model.safetensors"
_HEAD_WEIGHTS = "heads.safetensors"
_CHECKSUMS = "SHA256SUMS"  # as `sha256sum --check` reads them
_WEIGHT_FILES = (ENCODER_WEIGHTS, _HEAD_WEIGHTS)


def stock_pooler(backbone: "PreTrainedModel") -> nn.Linear | None:
    """The linear layer of the pooler that comes with a `transformers` encoder."""
    pooler = getattr(backbone, "pooler", None)
    linear = getattr(pooler, "dense", pooler)
    return linear if isinstance(linear, nn.Linear) else None


def save_stock(model: "PreTrainedModel", tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Not `model.save_pretrained`: it imports DeepSpeed wherever that is installed, which takes seconds."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    safetensors.torch.save_model(model, str(folder / ENCODER_WEIGHTS), {"format": "pt"})
    _share(folder / ENCODER_WEIGHTS)
    tokenizer.save_pretrained(folder)


def save_model(network: Network, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    pooler, heads = network.heads.pooler, network.split()
    backbone = network.encoder.to_transformers()
    if not pooler.design.on_sentences:
        backbone.pooler = None
    elif linear := stock_pooler(backbone):
        linear.load_state_dict({part: x.clone() for part, x in pooler.weights().items()}, assign=True)
    save_stock(backbone, tokenizer, folder)

    groups = {"pooler": pooler.weights()} | {
        f"heads.{head.name}": weights.head.parts for head, weights in heads.items()
    }
    groups |= {
        f"adapters.{head.name}": weights.adapter.parts for head, weights in heads.items() if weights.adapter
    }
    groups |= {
        f"ngrams.{head.name}": weights.ngrams._asdict() for head, weights in heads.items() if weights.ngrams
    }
    tensors = {
        f"{name}.{part}": x.detach().clone() for name, parts in groups.items() for part, x in parts.items()
    }
    save_file(tensors, folder / _HEAD_WEIGHTS)
    _share(folder / _HEAD_WEIGHTS)
    entries = {
        head.name: head.as_json()
        | {"type": weights.head.type, "adapter": weights.adapter and asdict(weights.adapter.design)}
        for head, weights in heads.items()
    }
    migrate.write(folder / HEAD_NAMES, {"pooler": asdict(pooler.design), "heads": entries})
    checksums = "".join(f"{file_digest(folder / name)}  {name}\n" for name in _WEIGHT_FILES)
    (folder / _CHECKSUMS).write_text(checksums, encoding="ascii")


def require_intact(folder: Path) -> None:
    """Damaged weights would load without complaint, and only answer worse."""
    if not (record := folder / _CHECKSUMS).is_file():
        return
    recorded = record.read_text(encoding="ascii", errors="replace").split()
    for name in _WEIGHT_FILES:
        if (folder / name).is_file() and file_digest(folder / name) not in recorded:
            raise InputError(
                f"{folder / name} is damaged: it does not match the checksum that its run stored. Restore it "
                f"from a copy; or if you replaced it on purpose, delete {record}."
            )


def _share(weights: Path) -> None:
    """safetensors lets only the owner read its files, and a server often runs as someone else."""
    shutil.copymode(weights.with_name("config.json"), weights)


def load_heads(folder: Path, encoder: Encoder) -> tuple[PoolerDesign, Weights, dict[Head, OwnWeights]]:
    """The pooler's design and weights, and the heads in their order. `encoder` is the one in that folder."""
    content = migrate.read_heads(folder / HEAD_NAMES, encoder.config.model_type if encoder.packed else None)
    try:
        tensors = load_file(folder / _HEAD_WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{folder / _HEAD_WEIGHTS} cannot be read: {error}. Restore it from a copy."
        ) from error
    groups: dict[str, Weights] = {"pooler": {}}
    for key in sorted(tensors, reverse=True):
        name, _, part = key.rpartition(".")
        groups.setdefault(name, {})[part] = tensors[key].clone()

    heads = {}
    for name, entry in content["heads"].items():
        head = Head.from_json(name, entry)
        adapter = entry["adapter"] and AdapterWeights(
            AdapterDesign(**entry["adapter"]), groups[f"adapters.{name}"]
        )
        ngrams = Ngrams(**groups[f"ngrams.{name}"]) if f"ngrams.{name}" in groups else None
        heads[head] = OwnWeights(HeadWeights(entry["type"], groups[f"heads.{name}"]), adapter, ngrams)
    layers = tuple(Layer(**layer) for layer in content["pooler"].pop("layers", ()))
    return PoolerDesign(**content["pooler"], layers=layers), groups["pooler"], heads
