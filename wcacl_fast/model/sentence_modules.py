"""What a model of `sentence-transformers` has around its encoder: a prompt, and layers after the pooling."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.normalizers import Lowercase, Sequence
from transformers import PreTrainedTokenizerFast
from transformers.utils import cached_file

from wcacl_fast.errors import InputError
from wcacl_fast.model.heads.pooling import Layer, Pooling, Weights
from wcacl_fast.model.sentence_pooling import MODULES, read_json, sentence_pooling

log = logging.getLogger(__name__)

_WITHOUT_WEIGHTS = ("Pooling", "Normalize", "Dropout")
_OF_A_TOKENIZER = ("model_input_names", "model_max_length", "truncation_side")
_ACTIVATIONS = {
    "Identity": "linear",
    **{name: name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")},
}


class SentenceModules:
    """A model of another origin has none."""

    def __init__(self, name: str, commit: str | None) -> None:
        self._name, self._commit = name, commit
        listed = self._optional(MODULES) or []
        self._modules = [(module["type"].rpartition(".")[2], module["path"]) for module in listed[1:]]

    def default_prompt(self) -> str | None:
        config = (self._modules and self._optional("config_sentence_transformers.json")) or {}
        prompt = config.get("prompts", {}).get(config.get("default_prompt_name"))
        pooling = (prompt and self._optional(f"{dict(self._modules).get('Pooling')}/config.json")) or {}
        if not pooling.get("include_prompt", True):
            log.warning(
                "%s leaves its prompt out of the pooling. Here the heads learn with it in.", self._name
            )
        return prompt

    def trained_length(self) -> int | None:
        return self._reading().get("max_seq_length")

    def with_its_case(self, tokenizer: Any) -> Any:
        """A family's own class would build its normaliser anew on loading, so the plain one is taken."""
        if not (self._reading().get("do_lower_case") and tokenizer.is_fast):
            return tokenizer
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        if backend.normalizer and backend.normalizer.normalize_str("A").islower():
            return tokenizer
        backend.normalizer = Sequence([Lowercase(), *filter(None, [backend.normalizer])])
        kept = {key: getattr(tokenizer, key) for key in _OF_A_TOKENIZER}
        return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map, **kept)

    def _reading(self) -> dict[str, Any]:
        return (self._modules and self._optional("sentence_bert_config.json")) or {}

    def layers(self, pooling: Pooling, is_chosen: bool) -> tuple[tuple[Layer, ...], Weights]:
        """A last Normalize is left out, since it only shrinks what the heads read.

        Layers that cannot be used are refused, unless the pooling `is_chosen` by the user.
        """
        modules = self._modules[:]
        while modules and modules[-1][0] in _WITHOUT_WEIGHTS:
            modules.pop()
        if not modules or "Pooling" not in dict(self._modules):
            return (), {}
        try:
            if (trained_with := sentence_pooling(self._name, self._commit)) != pooling:
                raise ValueError(f"they were trained with model.pooling = {trained_with!r}")
            if modules[0][0] != "Pooling":
                raise ValueError(f"its module {modules[0][0]} comes before the pooling")
            found = [self._layer(kind, folder) for kind, folder in modules[1:] if kind != "Dropout"]
        except Exception as error:  # the readers of each file share no base class
            cause = f"the layers of {self._name} after its encoder cannot be used ({error})"
            if not is_chosen:
                raise InputError(f"model.encoder: {cause}. To do without them, set model.pooling.") from error
            log.warning("model.pooling is set, and %s.", cause)
            return (), {}
        weights = {
            f"layer{number}_{part}": parts[part].float().clone()
            for number, (layer, parts) in enumerate(found)
            for part in layer.parts
        }
        return tuple(layer for layer, _ in found), weights

    def _layer(self, kind: str, folder: str) -> tuple[Layer, Weights]:
        if kind == "Normalize":
            return Layer("unit"), {}
        config = read_json(self._name, self._commit, f"{folder}/config.json")
        if kind == "LayerNorm":
            return Layer("norm", config["dimension"]), self._weights(folder)
        activation = _ACTIVATIONS.get(config.get("activation_function", "Tanh").rpartition(".")[2])
        if kind != "Dense" or config.get("use_residual") or not activation:
            raise ValueError(f"a module such as {folder} is not offered")
        return Layer("dense", config["out_features"], activation, config["bias"]), self._weights(folder)

    def _weights(self, folder: str) -> Weights:
        fetch = partial(cached_file, self._name, revision=self._commit)
        try:
            tensors = load_file(str(fetch(f"{folder}/model.safetensors")))
        except OSError:
            older = str(fetch(f"{folder}/pytorch_model.bin"))
            tensors = torch.load(older, map_location="cpu", weights_only=True)
        return {key.rpartition(".")[2]: tensor for key, tensor in tensors.items()}

    def _optional(self, file: str) -> Any:
        try:
            with suppress(OSError):
                return read_json(self._name, self._commit, file)
        except ValueError as error:
            raise InputError(
                f"model.encoder: {file} of {self._name} is damaged ({error}). Restore it."
            ) from error
