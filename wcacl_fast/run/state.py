"""All that a run carries from step to step, into a checkpoint and back. Every rank makes these calls."""

import logging
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torch import Tensor

from wcacl_fast.run.checkpoints import Checkpoint, newest_sound_checkpoint, save_checkpoint
from wcacl_fast.run.folder import Run
from wcacl_fast.training.backends.base import WEIGHTS
from wcacl_fast.training.loop import Loop

log = logging.getLogger(__name__)

WeightsByName = dict[str, Tensor]

_BEST = "best"


@dataclass
class Standing:
    """What a run keeps track of around its loop."""

    reviewed: int = -1  # the last step that was evaluated and logged, as far as either was due
    seconds: float = 0.0
    startup_seconds: float = 0.0
    best_score: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0


def save_state(folder: Run, loop: Loop, standing: Standing, best: WeightsByName) -> None:
    backend, ranks = loop.backend, loop.backend.ranks
    state: dict[str, Any] = {
        "loop": loop.state_dict(),
        "backend": backend.state_dict(),
        "run": asdict(standing),
    }
    groups = {which: backend.gather(which) for which in (WEIGHTS, *backend.moments)}
    with ranks.together():
        if ranks.leads:
            state["logged_bytes"] = folder.logged_bytes()
            save_checkpoint(folder.checkpoints, loop.step, state, groups | {_BEST: best})


def restore_state(folder: Run, loop: Loop) -> tuple[Standing, WeightsByName]:
    """Takes the loop and the log back to the last sound checkpoint, or to the start if there is none."""
    backend, ranks = loop.backend, loop.backend.ranks
    with ranks.together():
        path = newest_sound_checkpoint(folder.checkpoints) if ranks.leads else None
    standing, best, logged_bytes = Standing(), {}, 0
    if file_name := ranks.everyones(path and path.name)[0]:
        with ranks.together():
            checkpoint = Checkpoint(folder.checkpoints / file_name)
        state = checkpoint.state
        for which in (WEIGHTS, *backend.moments):
            backend.scatter(partial(checkpoint.read, which), which)
        backend.load_state_dict(state["backend"])
        loop.load_state_dict(state["loop"])
        standing, logged_bytes = Standing(**state["run"]), state["logged_bytes"]
        if standing.best_step is not None:
            best = {name: checkpoint.read(_BEST, name).clone() for name in backend.shapes}
        log.info("Resuming from %s", checkpoint.path)
    with ranks.together():
        if ranks.leads:
            folder.rewind_log(logged_bytes)
    return standing, best
