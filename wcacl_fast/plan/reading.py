"""How the base shapes the tasks: their lengths, their heads and the rows that they hold out."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from wcacl_fast.config import Experiment, TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS, TaskSpec
from wcacl_fast.kinds.ranking import Ranking
from wcacl_fast.kinds.settings import labels_one_text, labels_pairs
from wcacl_fast.model.base import Base
from wcacl_fast.model.heads import LINEAR
from wcacl_fast.plan.plan import Conventions
from wcacl_fast.tasks import (
    InMemory,
    Task,
    head_name,
    leaks_from_earlier,
    leaks_of_held_out,
    load_tasks,
    resolved,
    warn_of_forgotten_prefixes,
)
from wcacl_fast.tasks.loading import Splitting, with_rows_recovered
from wcacl_fast.tasks.positive import with_positive
from wcacl_fast.tasks.replay import require_readable
from wcacl_fast.terms import COMPARING_HEADS

log = logging.getLogger(__name__)

_MOST_LABELS_TO_SOLVE, _MOST_ROWS_FOR_NGRAMS, _MOST_ROWS_TO_RENEW = 300, 20_000, 20_000


def read_tasks(
    settings: Experiment,
    base: Base,
    conventions: Conventions,
    heads: Mapping[str, Head],
    in_memory: InMemory | None = None,
) -> list[Task]:
    """A task may borrow one of `heads`, or that of a task before it."""
    configs = _with_head_types([conventions.applied_to(task) for task in settings.tasks], base, heads)
    configs = [config.replace(max_length=_max_length(config, settings, base)) for config in configs]
    earlier = base.earlier if conventions.keeps_earlier_dev else ()
    replayed = (base.former or base).earlier if settings.train.replay else ()
    splitting = Splitting(not conventions.guards_scores, keeps_files(settings), replayed)
    tasks = load_tasks(
        configs, base.tokenizer, heads, in_memory, conventions.splits_alone, earlier, splitting
    )
    tasks = [
        replace(task, head=replace(task.head, positive=task.kind.positive()))
        if isinstance(task.kind, Ranking)
        else task
        for task in tasks
    ]
    if replayed and not settings.transfer:
        tasks = [replace(task, renews_head=_can_renew(task, tasks, base)) for task in tasks]
    for task in tasks:
        base.type_for(task.head, task.config.head_type)  # refuses one that cannot be
    unknown = [record for record in base.earlier if splitting.exact or not record.rows]
    notices = [notice for task in tasks for notice in task.notices]
    for warning in (*notices, *leaks_of_held_out(tasks), *leaks_from_earlier(tasks, unknown)):
        log.warning("%s", warning)
    warn_of_forgotten_prefixes([task.config for task in tasks], [task.config for task in base.earlier])
    return [with_positive(task, base.earlier) if conventions.chooses_positive else task for task in tasks]


def keeps_files(settings: Experiment) -> bool:
    """The papers' scores are on published splits, overlaps and all."""
    return settings.train.recipe == "paper"


def with_known_rows(records: Sequence[TaskRecord], settings: Experiment, base: Base) -> list[TaskRecord]:
    """Reads the rows of the saved model's tasks from their files, where its run has not recorded them."""
    return [
        record
        if record.rows
        else with_rows_recovered(record, trained_task(record, settings, base), base.tokenizer)
        for record in records
    ]


def changing_tasks(settings: Experiment, base: Base) -> list[TaskRecord]:
    """Lists the earlier tasks whose answers training changes, be they in the experiment or not."""
    known = base.known_heads
    trained = {task.head or head_name(task, known) for task in settings.tasks}
    return [
        task for task in base.earlier if not settings.model.frozen or head_name(task.config, known) in trained
    ]


def with_inherited_tasks(settings: Experiment, base: Base) -> Experiment:
    """Under `train.replay`, an earlier task that training would harm is trained too."""
    listed, added = {task.name for task in settings.tasks}, []
    for record in changing_tasks(settings, base) if settings.train.replay else ():
        if record.config.name not in listed:
            added.append(
                config := record.config.replace(max_length=_max_length(record.config, settings, base))
            )
            require_readable(resolved(config), Sequencer.of(base.tokenizer), settings.model.frozen)
    return settings.replace(task=[*settings.task, *added]) if added else settings


def described(task: TaskRecord, settings: Experiment, base: Base) -> TaskRecord:
    """Adds what a saved model settles of one of its tasks: the head, and how the rows are read for it."""
    name, max_length = head_name(task.config, base.known_heads), _max_length(task.config, settings, base)
    if name not in base.known_heads:
        raise InputError(
            f"The run has no head {name!r}. Keep the `name` and `kind` that it was trained with."
        )
    head_type = base.type_of(name)
    is_implied = head_type == LINEAR and task.config.head_type != LINEAR
    config = task.config.replace(max_length=max_length, head_type=None if is_implied else head_type)
    return task._replace(config=config, head=base.known_heads[name])


def spec_of(task: TaskRecord) -> TaskSpec:
    assert task.head
    known = {"fingerprint": task.fingerprint or "", "held_out": task.held_out, "replayed": task.replayed}
    return TaskSpec.of(task.config, task.head, **known)


def trained_task(task: TaskRecord, settings: Experiment, base: Base) -> TaskSpec:
    return spec_of(described(task, settings, base))


def with_new_qa_heads(settings: Experiment, base: Base) -> Experiment:
    """QA tasks share one head. A new one on a frozen run gets a copy, so that an inherited one keeps it."""
    hands_on = settings.model.frozen and not (settings.experts or settings.transfer)
    inherited = {head_name(task.config, base.known_heads) for task in base.inherited_by(settings)}
    if not (hands_on and "qa" in inherited):
        return settings
    known = {task.config.name for task in base.earlier}
    tasks = [
        task.replace(head=task.name)
        if task.name not in known and not task.head and resolved(task).kind == "qa"
        else task
        for task in settings.task
    ]
    return settings.replace(task=tasks)


def heads_to_solve(tasks: Sequence[Task], base: Base) -> list[Task]:
    """A new head is solved on its largest task. Under a user's loss, outputs may mean anything."""
    largest = {task.head: task for task in sorted(tasks, key=lambda task: len(task.train))}
    with_users_loss = {task.head for task in tasks if task.custom_loss}
    return [
        task
        for task in tasks
        if _is_solvable(task)
        and largest[task.head] is task
        and len(task.head.labels) <= _MOST_LABELS_TO_SOLVE
        and task.head not in with_users_loss
        and (task.renews_head or not base.has_trained(task.head))
    ]


def suits_ngrams(task: Task) -> bool:
    """With more rows, training learns what the words tell."""
    return labels_one_text(task.config) and task.train.n_rows <= _MOST_ROWS_FOR_NGRAMS


def _can_renew(task: Task, tasks: Sequence[Task], base: Base) -> bool:
    """The head has to be its own alone, and to read the encoder as a solver does."""
    weights = next((each for head, each in base.heads.items() if head.name == task.name), None)
    return (
        bool(weights and weights.head.type == LINEAR and not weights.adapter)
        and any(record.config.name == task.name for record in base.earlier)
        and [other for other in tasks if other.head.name == task.name] == [task]
        and task.train.n_rows <= _MOST_ROWS_TO_RENEW
    )


def _is_solvable(task: Task) -> bool:
    """A frozen encoder's vector of a whole pair says little of how its texts relate."""
    is_linear = task.config.head_type in (None, LINEAR)
    return not labels_pairs(task.config) if is_linear else task.config.head_type in COMPARING_HEADS


def _with_head_types(
    configs: Sequence[TaskConfig], base: Base, heads: Mapping[str, Head]
) -> list[TaskConfig]:
    types, typed = {name: base.type_of(name) for name in heads}, []
    for config in configs:
        name = head_name(config, types)
        typed.append(config := _reading_for(config, types.get(name)))
        if types.setdefault(name, config.head_type) not in (config.head_type, None, LINEAR):
            raise InputError(
                f"task {config.name!r}: its head {name!r} is {types[name]!r}. Remove `head_type`."
            )
    # A later task may be the one that names the type of a head which several share.
    named = {head_name(config, types): config.head_type for config in typed if config.head_type}
    return [_reading_for(config, named.get(head_name(config, types))) for config in typed]


def _reading_for(config: TaskConfig, head_type: str | None) -> TaskConfig:
    """A type of head may want its input in another way, also from a task that only borrows it."""
    return config if config.head_type or head_type in (None, LINEAR) else config.replace(head_type=head_type)


def _max_length(task: TaskConfig, settings: Experiment, base: Base) -> int:
    asked, positions = task.max_length or settings.model.max_length, base.encoder.max_length
    if asked and asked > positions:
        key = f"task.{task.name}.max_length" if task.max_length else "model.max_length"
        raise InputError(
            f"{key} is {asked}, but {settings.model.encoder} has {positions} positions. "
            f"Set it to {positions} or less."
        )
    return asked or min(KINDS[resolved(task).kind].default_max_length, positions)
