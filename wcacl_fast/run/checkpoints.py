"""One safetensors file per checkpoint. Its tensors are whole, so any back end and ranks can resume it."""

import json
import logging
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from wcacl_fast.errors import InputError, TrainingError
from wcacl_fast.files import atomically, remove_abandoned
from wcacl_fast.run import migrate

log = logging.getLogger(__name__)

_KEPT = 2  # the older one stands in if the newer is damaged
_LEFTOVERS = (".step-*.partial", ".tmp*")  # of a save that was killed: our draft, and that of safetensors

# "weights", a moment or "best" -> a parameter's name -> its value
Groups = Mapping[str, Mapping[str, Tensor]]


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: Any = safe_open(path, framework="pt")
        self._header = self._file.metadata() or {}

    @property
    def state(self) -> dict[str, Any]:
        return json.loads(self._header["state"])

    def tensors(self) -> Groups:
        """They are mapped from the file, so a rank reads only the shards that it copies."""
        groups: dict[str, dict[str, Tensor]] = {}
        for key in sorted(self._file.keys()):
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = self._file.get_tensor(key)
        return {group: migrate.checkpoint_tensors(self._header, groups[group]) for group in groups}

    def verify(self) -> None:
        migrate.require_readable(self.path, "checkpoint", self._header)
        names = sorted(self._file.keys())
        tensors = ((name, self._file.get_tensor(name)) for name in names)
        if _checksum(self._header, tensors) != self._header["crc32"]:
            raise ValueError("its content does not match its checksum")


def save_checkpoint(folder: Path, step: int, state: Mapping[str, Any], groups: Groups) -> None:
    tensors = {f"{group}/{name}": value for group in groups for name, value in groups[group].items()}
    if broken := next((name for name, value in tensors.items() if not value.sum().isfinite()), None):
        raise TrainingError(
            f"step {step}: {broken} is no longer finite. Lower train.lr. The last checkpoint is kept."
        )
    header = migrate.header("checkpoint") | {"state": json.dumps(state)}
    header["crc32"] = _checksum(header, sorted(tensors.items()))
    path = folder / f"step-{step}.safetensors"
    try:
        folder.mkdir(exist_ok=True)
        for pattern in _LEFTOVERS:
            remove_abandoned(folder, pattern)
        with atomically(path) as draft:
            save_file(tensors, draft, header)
    except (OSError, SafetensorError) as error:
        raise TrainingError(
            f"{path} cannot be written ({error}). Earlier checkpoints are kept: make room, and continue with "
            "--resume."
        ) from error
    for old in _newest_first(folder)[_KEPT:]:
        old.unlink()


def newest_sound_checkpoint(folder: Path) -> Path | None:
    """Damaged ones are named and set aside."""
    for path in _newest_first(folder):
        try:
            Checkpoint(path).verify()
        except InputError:
            raise
        except OSError as error:  # no sign of damage, and going back would lose its steps
            raise InputError(
                f"{path} cannot be read ({error}). Make it readable, or remove it to go further back."
            ) from error
        except (SafetensorError, KeyError, ValueError) as error:
            aside = path.rename(path.with_suffix(".damaged"))
            log.warning(
                "%s is damaged (%s). It is now %s, and the run goes further back.", path, error, aside.name
            )
        else:
            return path
    return None


def _newest_first(folder: Path) -> list[Path]:
    steps = {path: path.stem.removeprefix("step-") for path in folder.glob("step-*.safetensors")}
    return sorted((path for path in steps if steps[path].isdecimal()), key=lambda path: -int(steps[path]))


def _checksum(header: Mapping[str, str], tensors: Iterable[tuple[str, Tensor]]) -> str:
    crc = zlib.crc32((header["format"] + header["state"]).encode())
    for name, tensor in tensors:
        crc = zlib.crc32(tensor.numpy().data, zlib.crc32(f"{name}{list(tensor.shape)}".encode(), crc))
    return f"{crc:08x}"
