"""From an experiment to all that a run needs. A mistake in the input shows here, before any step."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from wcacl_fast.config import Experiment, TrainConfig
from wcacl_fast.engine.extensions import NO_EXTENSIONS, Extensions
from wcacl_fast.engine.placement import Placement
from wcacl_fast.engine.prepared import Prepared
from wcacl_fast.engine.recipe import Recipe
from wcacl_fast.engine.start import Start
from wcacl_fast.errors import InputError
from wcacl_fast.hardware import A_GPU, DTYPES
from wcacl_fast.plan import card
from wcacl_fast.run.folder import RECORD_FORMAT, Run
from wcacl_fast.tasks import InMemory, Task
from wcacl_fast.training.backends.deepspeed.settings import read_ds_config
from wcacl_fast.training.course import is_timed, plans_in_force
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.ranks.variables import naming_lost_variables

log = logging.getLogger(__name__)

_META_DEFAULTS = {"log_every": 1, "checkpoint_every": 10}  # a meta-step is a dozen steps


def prepare(
    experiment: Experiment,
    ranks: Ranks,
    ds_config: Path | None = None,
    in_memory: InMemory | None = None,
    out: Path | None = None,
    is_part: bool = False,
    extensions: Extensions = NO_EXTENSIONS,
    for_gpu: bool = False,
) -> Prepared:
    """`out` is the folder that the work is for. What was begun there goes on as it began.

    `is_part` says that the experiment is not that folder's own, but one of several within it.
    `for_gpu` has the recipe choose the encoder and the length as on a GPU.
    """
    run_format, begun_as, finished = _beginning(out, ranks)
    begun_as, deepspeed = None if is_part else begun_as, None
    machine = A_GPU if for_gpu else ranks.machine()
    precision = card.precision(machine).value
    if begun_as and begun_as.train.precision in DTYPES:
        precision = begun_as.train.precision
    with ranks.together():
        extensions.require_fitting([task.name for task in experiment.tasks])
        experiment = _exact_enough(experiment)
        if ds_config:
            experiment, deepspeed = read_ds_config(ds_config, experiment, ranks, precision)
        recipe = Recipe(experiment, machine, begun_as, run_format)
    for turn in (ranks.leads, not ranks.leads):  # one rank downloads and fills the cache for all
        with ranks.together(), naming_lost_variables():
            if turn:
                recipe.choose_encoder(in_memory)
                start = Start(recipe.experiment.model, experiment.seed, run_format)
                recipe.choose_length(start.positions)
                recipe.choose_targets()
                recipe.choose_what_trains(start)
                tasks = start.load_tasks(
                    start.with_own_qa_heads(recipe.experiment), start.known_heads, in_memory
                )
    _require_same_data(tasks, ranks)
    tasks = recipe.with_head_types(start, tasks)
    recipe.choose_training(start, tasks, own_optimizer=bool(deepspeed and deepspeed.optimizer))
    experiment = _filled_in(recipe.experiment, start, tasks, precision)
    experiment = experiment.replace(train=_planned_as_begun(experiment.train, begun_as, finished))
    deepspeed = deepspeed and replace(deepspeed, train=experiment.train)
    return Prepared(
        experiment, extensions.attached_to(tasks), start, Placement(ranks, machine, deepspeed, extensions)
    )


def _beginning(out: Path | None, ranks: Ranks) -> tuple[int, Experiment | None, bool]:
    """The format and the experiment of the run in `out`, if there is one, and whether it is finished."""
    folder = Run(out) if ranks.leads and out else None
    with ranks.together():
        found = [folder.format, folder.settings(), folder.finished] if folder else [None, None, False]
    version, settings, finished = ranks.everyones(found)[0]
    return version or RECORD_FORMAT, settings and Experiment.model_validate(settings), finished


def _planned_as_begun(train: TrainConfig, begun_as: Experiment | None, finished: bool) -> TrainConfig:
    """A timed run resumes by its first plan, or before format 4 by its steps. A new one has neither."""
    if not begun_as:
        return train.replace(plans=None) if is_timed(train) else train
    begun, plans = begun_as.train, plans_in_force(train)
    is_as_it_went = finished and is_timed(begun) and plans and plans[:1] == begun.plans
    return train.replace(steps=begun.steps, plans=begun.plans) if is_timed(train) or is_as_it_went else train


def _exact_enough(experiment: Experiment) -> Experiment:
    """Second-order MAML moves the weights by less than sixteen bits can show."""
    train = experiment.train
    if not (experiment.meta and experiment.meta.algorithm == "maml"):
        return experiment
    if train.precision not in ("auto", "fp32"):
        raise InputError(
            f'train.precision is "{train.precision}", which would round away the small differences that '
            'meta.algorithm = "maml" measures. Set it to "fp32".'
        )
    return experiment.replace(train=train.replace(precision="fp32"))


def _require_same_data(tasks: Sequence[Task], ranks: Ranks) -> None:
    """Nodes may hold copies of their own. Ranks that then draw different batches hang, or go wrong."""
    own = {task.name: task.fingerprint for task in tasks}
    first = ranks.everyones(own)[0]
    with ranks.together():
        if differing := [name for name in first | own if first.get(name) != own.get(name)]:
            raise InputError(
                f"task {differing[0]!r} has other data than on rank 0. Give every node the same files."
            )


def _filled_in(experiment: Experiment, start: Start, tasks: Sequence[Task], precision: str) -> Experiment:
    train = experiment.train
    if train.precision == "auto":
        train = train.replace(precision=precision)
    if experiment.meta:
        if train.share_rows:
            raise InputError(
                "train.share_rows does not go with [meta], which adapts to one task at a time. Remove it."
            )
        unset: Mapping[str, int] = {
            key: value for key, value in _META_DEFAULTS.items() if key not in train.model_fields_set
        }
        train = train.replace(**unset)
        if train.steps:
            log.warning("train.steps has no effect under [meta], which takes meta.steps meta-steps.")
    own = tasks[len(tasks) - len(experiment.task) :]  # GLUE's come first
    return experiment.replace(
        model=start.filled_in(experiment.model), train=train, task=[task.config for task in own]
    )
