"""How a model of `sentence-transformers` was pooled in its training."""

import json
import logging
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from transformers.utils import cached_file

from wcacl_fast.errors import InputError
from wcacl_fast.model.heads.pooling import Pooling

log = logging.getLogger(__name__)

MODULES = "modules.json"
_COMPANIONS = ("1_Pooling/config.json", "config_sentence_transformers.json", "sentence_bert_config.json")
# Newer files name a mode, and older ones have a switch for each.
_POOLINGS: dict[str, Pooling] = {"cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean"}


def sentence_pooling(name: str, commit: str | None = None) -> Pooling | None:
    """None for a model of another origin."""
    remedy = 'Set it to "first" or "mean".'
    try:
        modules = read_json(name, commit, MODULES) if _is_sentence_model(name, commit) else []
        folder = next((module["path"] for module in modules if module["type"].endswith(".Pooling")), None)
        if folder is None:
            return None
        config = read_json(name, commit, f"{folder}/config.json")
        switched = [
            key.removeprefix("pooling_mode_")
            for key in config
            if key.startswith("pooling_mode_") and config[key]
        ]
        named = config.get("pooling_mode") or switched
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"model.pooling: how {name} pools cannot be read ({cause}). {remedy}") from error
    mode = named if isinstance(named, str) else " and ".join(named)
    if mode not in _POOLINGS:
        raise InputError(f"model.pooling: {name} was trained with {mode!r}, which is not offered. {remedy}")
    return _POOLINGS[mode]


def _is_sentence_model(name: str, commit: str | None) -> bool:
    """Offline, a list of modules that is not cached counts as absent, unless there is a sign of one."""
    if Path(name).is_dir():
        return Path(name, MODULES).is_file()
    try:
        return bool(hub.hf_hub_download(name, MODULES, revision=commit))
    except hub.errors.RemoteEntryNotFoundError:
        return False
    except hub.errors.LocalEntryNotFoundError as error:  # also for a mirror's 404, which gives no reason
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        is_noted_as_absent = hub.try_to_load_from_cache(name, MODULES, revision=commit)
        if status == HTTPStatus.NOT_FOUND or is_noted_as_absent:
            return False
        if status or _has_signs_of_a_sentence_model(name, commit):
            raise
    log.warning(
        "model.pooling: the hub is out of reach, and no %s of %s is cached, so it is not taken for one of "
        "sentence-transformers. If it is one, set model.pooling, or run `wcacl check` with a network first.",
        MODULES,
        name,
    )
    return False


def _has_signs_of_a_sentence_model(name: str, commit: str | None) -> bool:
    cached = (hub.try_to_load_from_cache(name, file, revision=commit) for file in _COMPANIONS)
    return name.startswith("sentence-transformers/") or any(isinstance(path, str) for path in cached)


def read_json(name: str, commit: str | None, file: str) -> Any:
    return json.loads(Path(str(cached_file(name, file, revision=commit))).read_bytes())
