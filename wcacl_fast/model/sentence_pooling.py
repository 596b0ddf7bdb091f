"""How a model of `sentence-transformers` was pooled in its training."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from wcacl_fast.errors import InputError
from wcacl_fast.model.heads.pooling import Pooling

# Newer files name a mode, and older ones have a switch for each.
_POOLINGS: dict[str, Pooling] = {"cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean"}


def sentence_pooling(name: str) -> Pooling | None:
    """None for a model of another origin."""
    remedy = 'Set it to "first" or "mean".'
    try:
        modules = _read(name, "modules.json", required=False) or []
        folder = next((module["path"] for module in modules if module["type"].endswith(".Pooling")), None)
        if folder is None:
            return None
        config = _read(name, f"{folder}/config.json", required=True)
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


def _read(name: str, file: str, required: bool) -> Any:
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=required)
    return path and json.loads(Path(path).read_bytes())
