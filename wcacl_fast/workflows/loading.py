"""Opens a finished run, whether it holds one model or a mixture of experts."""

from collections.abc import Sequence
from pathlib import Path

from wcacl_fast.errors import InputError, suggest
from wcacl_fast.run.folder import Run
from wcacl_fast.workflows.experts.mixture import Mixture
from wcacl_fast.workflows.trained_model import TrainedModel

_BLENDS = ("soft", "hard")


def open_run(path: Path, overrides: Sequence[str] = (), blend: str | None = None) -> TrainedModel:
    if blend not in (None, *_BLENDS):
        raise InputError(f"There is no blend {blend!r}. {suggest(str(blend), _BLENDS)}")
    if "gate" in Run(path).results():
        return Mixture(path, overrides, blend or "soft")
    if blend:
        raise InputError(f"{path} holds one model, and no experts to blend. Leave out --blend.")
    return TrainedModel(path, overrides)
