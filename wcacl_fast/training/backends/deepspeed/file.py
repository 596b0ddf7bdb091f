"""A user's `ds.json` as it is written, without "auto", and refused if it asks for what cannot be done."""

from collections.abc import Mapping
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wcacl_fast.errors import InputError

Table = dict[str, Any]

MICRO = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
TOTAL = "train_batch_size"
_MAIN_KEYS = (MICRO, ACCUMULATION, TOTAL, "gradient_clipping", "optimizer", "scheduler", "zero_optimization")

_DATA_PARALLEL_ONLY = "ranks share the examples here, and each runs the whole encoder"
_NO_SHARDS = "checkpoints and Reptile need the optimiser's state in memory. Offload all of it to the cpu"
_OWN_PRECISION = 'the kernels need weights in the type that they compute in. Use the "bf16" or "fp16" block'
_OWN_LOOP = "it needs DeepSpeed's own training loop"
# A key -> the values that turn it off, and why it has to be off.
_UNSUPPORTED: dict[str, tuple[tuple, str]] = {
    "pipeline.stages": ((1,), _DATA_PARALLEL_ONLY),
    "tensor_parallel.autotp_size": ((1,), _DATA_PARALLEL_ONLY),
    "tensor_parallel.tp_size": ((1,), _DATA_PARALLEL_ONLY),
    "tensor_parallel.tp.tp_size": ((1,), _DATA_PARALLEL_ONLY),
    "sequence_parallel_size": ((1,), _DATA_PARALLEL_ONLY),
    "expert_parallel.enabled": ((), _DATA_PARALLEL_ONLY),
    "zero_optimization.offload_optimizer.device": (("cpu", "none"), _NO_SHARDS),
    "zero_optimization.offload_optimizer.ratio": ((1,), _NO_SHARDS),
    "zero_optimization.offload_optimizer.super_offload": ((), _NO_SHARDS),
    "zero_optimization.offload_param.device": (("cpu", "none"), _NO_SHARDS),
    "zero_optimization.zenflow": ((), _NO_SHARDS),
    "zero_optimization.reflow": ((), _NO_SHARDS),
    "amp.enabled": ((), _OWN_PRECISION),
    "torch_autocast.enabled": ((), _OWN_PRECISION),
    "compile.deepcompile": ((), _OWN_LOOP),
    "autotuning.enabled": ((), _OWN_LOOP),
    "elasticity.enabled": ((), _OWN_LOOP),
    "optimizer.params.dampening": ((), "it spares the first step, which a checkpoint cannot tell apart"),
    "optimizer.params.initial_accumulator_value": ((), "the optimiser's state has to start at zero"),
    "scheduler.params.cycle_momentum": ((), "a scheduler sets the learning rate alone"),
}


class DsFile:
    """Keys are dotted, as in "zero_optimization.stage"."""

    def __init__(self, path: Path) -> None:
        self.path, self.table = path, _read(path)
        self._refuse_misspelt()
        self._refuse_unsupported()
        self._refuse_bad_numbers()

    def get(self, key: str, default: Any = None) -> Any:
        value: Any = self.table
        parts = key.split(".")
        for depth, part in enumerate(parts):
            if not isinstance(value, dict):
                raise self.error(".".join(parts[:depth]), "it should be a block of keys in braces")
            if part not in value:
                return default
            value = value[part]
        return value

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.path}: {key} is {self.get(key)!r}, but {problem.rstrip('.')}.")

    def _refuse_misspelt(self) -> None:
        """DeepSpeed passes over a top-level key that it does not know, and so would train at stage 0."""
        absent = [key for key in _MAIN_KEYS if key not in self.table]
        for key in self.table:
            near = get_close_matches(key, absent, n=1, cutoff=0.9)
            if near and key[0].isalpha():  # "_optimizer" is how JSON's users comment a block out
                raise InputError(f"{self.path}: {key}: unknown key. Did you mean {near[0]!r}?")

    def _refuse_unsupported(self) -> None:
        for key, (off, reason) in _UNSUPPORTED.items():
            if (value := self.get(key)) and value not in off:
                raise self.error(key, f"that is not supported: {reason}")

    def _refuse_bad_numbers(self) -> None:
        stage = self.get("zero_optimization.stage", 0)
        if type(stage) is not int or not 0 <= stage <= 3:
            raise self.error("zero_optimization.stage", "it should be 0, 1, 2 or 3")
        for key in (MICRO, ACCUMULATION, TOTAL):
            if type(self.get(key, 1)) is not int or self.get(key, 1) < 1:
                raise self.error(key, 'it should be a whole number from 1, or "auto"')


def _read(path: Path) -> Table:
    if not find_spec("deepspeed"):
        raise InputError("--ds_config needs DeepSpeed. Run: pip install 'wcacl-fast[deepspeed]'")
    import hjson  # as DeepSpeed reads it: comments and trailing commas are allowed

    try:
        table = hjson.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a DeepSpeed configuration.") from error
    except (ValueError, IndexError, RecursionError) as error:
        raise InputError(f"{path} is not JSON in UTF-8: {error}. Correct that place.") from error
    if not isinstance(table, Mapping):
        raise InputError(f"{path} is not a JSON object. Give the path of a DeepSpeed configuration.")
    return _without_auto(table)


def _without_auto(table: Mapping[str, Any]) -> Table:
    """The value "auto" is Hugging Face's. DeepSpeed crashes on it, or silently takes it for false."""
    return {
        key: _without_auto(value) if isinstance(value, Mapping) else value
        for key, value in table.items()
        if value not in ("auto", None)
    }
