"""Keeps a Trainer's work in a run's folder: its log and its checkpoints. Every rank makes these calls."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from wcacl_fast.errors import Interrupted
from wcacl_fast.hardware.ranks import Ranks
from wcacl_fast.run.checkpoints import Checkpoint, newest_sound_checkpoint, save_checkpoint
from wcacl_fast.run.folder import Run, on_first_rank
from wcacl_fast.run.progress import meter
from wcacl_fast.run.tensorboard import mirror
from wcacl_fast.training.trainer import Trainer

log = logging.getLogger(__name__)

# What a kill may cost: so many seconds, or this part of `train.minutes`.
_MOST_SECONDS, _OF_THE_BUDGET = 120, 0.05
_FOR_SAVING = 0.03  # of the time, at most. Large checkpoints on a slow disk come less often


def rewind(run: Run, ranks: Ranks) -> Checkpoint | None:
    """Takes the log back to the last sound checkpoint, or to the start if there is none."""

    def find() -> str | None:
        path = newest_sound_checkpoint(run.checkpoints)
        if not path and run.metrics.exists():
            log.info("Resuming at step 0, since %s has no checkpoint.", run.path)
        run.rewind_log(Checkpoint(path).state["logged_bytes"] if path else 0)
        return path.name if path else None

    name = on_first_rank(ranks, find)
    with ranks.together():
        return Checkpoint(run.checkpoints / name) if name else None


def train_in(run: Run, trainer: Trainer, checkpoint: Checkpoint | None, poll: Callable[..., Any]) -> None:
    """Trains from the checkpoint to the end, pausing after each step to write what is due."""
    loop, ranks, train = trainer.loop, trainer.ranks, trainer.loop.experiment.train
    if checkpoint:
        trainer.load_state_dict(checkpoint.state | {"tensors": checkpoint.tensors()})
        log.info("Resuming at step %d of %d, from %s", loop.step, loop.steps, checkpoint.path)
    with ranks.together(), run.writing():
        if ranks.leads:
            run.metrics.touch()  # also a run of no steps has a log
    board = run.tensorboard if train.tensorboard and ranks.leads else None
    with (
        meter(loop.steps, loop.step, loop.total("tokens")) as progress,
        mirror(board, trainer.standing.reviewed + 1) as plot,
    ):

        def run_until(step: int) -> None:
            for line in trainer.run(step):
                progress.loss = line["loss"]
                with ranks.together():
                    if ranks.leads:
                        run.log(line)
                        plot(line)

        run_until(loop.step)  # an evaluation may be due before any step
        interval = min(_MOST_SECONDS, _OF_THE_BUDGET * (loop.schedule.budget or math.inf))
        every, due = train.checkpoint_every, monotonic() + interval
        while not trainer.is_over:
            run_until(loop.step + 1)
            progress.show(loop.step, loop.steps, loop.total("tokens"))
            is_time = poll(every > 0 and monotonic() >= due)  # by any rank's clock
            if every and (is_time or loop.step % every == 0 or trainer.is_over):
                started = monotonic()
                save(run, trainer)
                due = monotonic() + max(interval, (monotonic() - started) / _FOR_SAVING)


@contextmanager
def saving_when_stopped(run: Run, trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        save(run, trainer)
        log.info("Saved %s at step %d.", run.path, trainer.step)
        raise


def save(run: Run, trainer: Trainer) -> None:
    state = trainer.state_dict()
    tensors = state.pop("tensors")
    with trainer.ranks.together():
        if trainer.ranks.leads:
            save_checkpoint(
                run.checkpoints, trainer.step, state | {"logged_bytes": run.logged_bytes()}, tensors
            )
