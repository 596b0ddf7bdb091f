"""Where the checks run, and what a training run would use there."""

import json
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from wcacl_fast.config import Experiment, TaskConfig, TrainConfig
from wcacl_fast.errors import InputError
from wcacl_fast.hardware import Machine
from wcacl_fast.model.network import Network
from wcacl_fast.training.backends.base import Backend
from wcacl_fast.training.backends.deepspeed.backend import zero_backend
from wcacl_fast.training.backends.deepspeed.file import Table
from wcacl_fast.training.backends.deepspeed.internals import import_deepspeed
from wcacl_fast.training.backends.deepspeed.settings import DeepSpeedSettings, read_ds_config
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.ranks.faults import cause_of

_USUAL = {"zero_optimization": {"stage": 2}}  # as in the project's ds.json


@dataclass(frozen=True)
class Site:
    ranks: Ranks
    folder: Path  # this rank's own, for the time of the checks
    train: TrainConfig
    deepspeed: DeepSpeedSettings | None  # the user's, or else the usual; None if DeepSpeed is not installed
    trains_under_zero: bool
    deepspeed_fault: str | None = None  # why it cannot be imported

    def backend(self, network: Network) -> Backend:
        """That of a run which is started like this."""
        if self.deepspeed and self.trains_under_zero:
            self.ranks.everyones(None)  # this notices a rank that is gone, for which DeepSpeed would wait
            return zero_backend(network, self.train, self.ranks, self.deepspeed)
        return PlainBackend(network, self.train, self.ranks)

    def under(self, config: Table, train: TrainConfig) -> "Site":
        """With another ds.json, made from the user's. Errors still name theirs."""
        assert self.deepspeed
        settings = _read(_written(config, self.folder), train, self.ranks)
        # An optimiser of PyTorch's takes another way through ZeRO than the fused one.
        optimizer = self.deepspeed.optimizer and {"type": "SGD", "params": {}}
        settings = replace(settings, path=self.deepspeed.path, optimizer=optimizer)
        return Site(self.ranks, self.folder, settings.train, settings, trains_under_zero=True)


def site_of(ranks: Ranks, ds_config: Path | None, folder: Path) -> Site:
    settings, fault = None, None
    with ranks.together():
        if ds_config or find_spec("deepspeed"):
            settings = _read(ds_config or _written(_USUAL, folder), TrainConfig(), ranks)
            try:
                import_deepspeed()  # before `transformers` does, with all its noise
            except InputError:
                raise
            except Exception as error:  # a broken installation fails in any way
                fault = f"{type(error).__name__}: {cause_of(error)}"
        elif ranks.size > 1:
            raise InputError("several ranks need DeepSpeed. Run: pip install 'wcacl-fast[deepspeed]'")
    train = (
        settings.train
        if settings
        else TrainConfig().replace(precision=Machine.of(ranks.device).best_precision)
    )
    return Site(ranks, folder, train, settings, ds_config is not None or ranks.size > 1, fault)


def _written(config: Table, folder: Path) -> Path:
    path = folder / "ds.json"
    path.write_text(json.dumps(config))
    return path


def _read(path: Path, train: TrainConfig, ranks: Ranks) -> DeepSpeedSettings:
    experiment = Experiment(train=train, task=[TaskConfig(name="unread", train="unread.csv")])
    return read_ds_config(path, experiment, ranks)[1]
