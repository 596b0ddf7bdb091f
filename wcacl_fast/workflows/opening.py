"""What `predict` and `serve` take as a model: a run or an export. Only a run brings PyTorch along."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from wcacl_fast.errors import InputError
from wcacl_fast.serving import Export

if TYPE_CHECKING:
    from wcacl_fast.workflows.finished_run import FinishedRun

Opened: TypeAlias = "FinishedRun | Export"


def open_model(path: Path, overrides: Sequence[str] = (), blend: str | None = None) -> Opened:
    if path.is_dir() or not (path.is_file() or path.suffix == ".onnx"):
        _require("torch", f"{path} is no export, and a run needs PyTorch. Export it, or install in full.")
        from wcacl_fast.workflows.finished_run import FinishedRun

        return FinishedRun(path, overrides, blend)
    if overrides or blend:
        flag = "--set" if overrides else "--blend"
        raise InputError(f"{path} is an export, whose settings are fixed. Leave out {flag}, or give the run.")
    _require("onnxruntime", f"{path} is no run, and an export needs ONNX Runtime: pip install onnxruntime.")
    try:
        return Export(path)
    except InputError as error:
        if path.suffix == ".onnx" or not error.__cause__:
            raise
        raise InputError(f"{path} is neither a run nor an ONNX export. Name the model first.") from error


def _require(library: str, message: str) -> None:
    if not find_spec(library):
        raise InputError(message)
