"""From an experiment to its Plan: loads and measures what the rules need, between their stages.

A mistake in the input shows here, before any step.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wcacl_fast.config import Experiment, ModelConfig
from wcacl_fast.data.lineage import Start
from wcacl_fast.data.sequencer import keep_text_as_text
from wcacl_fast.errors import InputError
from wcacl_fast.fitting.probes import with_evidence
from wcacl_fast.hardware import DTYPES, Machine
from wcacl_fast.kinds import Kind
from wcacl_fast.model.base import Base
from wcacl_fast.model.loading import load_base
from wcacl_fast.plan import card, recipe
from wcacl_fast.plan.copies import with_copied_heads
from wcacl_fast.plan.exclusions import require_consistent, require_runnable_here
from wcacl_fast.plan.extensions import NO_EXTENSIONS, Extensions
from wcacl_fast.plan.plan import Conventions, Decisions, Plan
from wcacl_fast.plan.reading import read_tasks, with_inherited_tasks, with_known_rows
from wcacl_fast.plan.rules import BaseFacts, DataFacts, Facts, Known, Stage, is_open
from wcacl_fast.plan.teacher import Teacher
from wcacl_fast.plan.unlabelled import for_a_student, for_self_teaching
from wcacl_fast.run.folder import source_of
from wcacl_fast.tasks import InMemory, Task
from wcacl_fast.tasks.cross_validation import can_be_folded, cross_validated
from wcacl_fast.terms import COMPARING_HEADS
from wcacl_fast.training.backends.deepspeed.settings import read_ds_config
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.ranks.variables import naming_lost_variables

log = logging.getLogger(__name__)

_META_DEFAULTS = {"log_every": 1, "checkpoint_every": 10}  # a meta-step is a dozen steps
_UNDECIDED = Decisions()


def make_plan(
    experiment: Experiment,
    ranks: Ranks,
    ds_config: Path | None = None,
    begun: Decisions = _UNDECIDED,
    in_memory: InMemory | None = None,
    extensions: Extensions = NO_EXTENSIONS,
    only_for: Machine | None = None,
    to_ship: bool = False,
    teacher: Teacher | None = None,
) -> Plan:
    """Every rank makes this call. What was decided when a run was `begun` is not decided again.

    A plan that is `only_for` a machine is made as on that one, to be looked at and not to be fitted. One
    that is `to_ship` aims at the best model by any means. A study of training needs plain steps instead.
    """
    machine, settings, deepspeed = only_for or ranks.machine(), experiment, None
    floats = card.precision(machine).value
    if begun.settings and begun.settings.train.precision in DTYPES:
        floats = begun.settings.train.precision
    with ranks.together():
        if settings.train.teacher and not teacher:
            raise InputError("train.teacher is only for `wcacl train` and `wcacl distill`. Remove it.")
        extensions.require_fitting([task.name for task in settings.tasks])
        if settings.meta and settings.meta.algorithm == "maml" and settings.train.precision == "auto":
            settings = settings.replace(train=settings.train.replace(precision="fp32"))
        if ds_config:
            settings, deepspeed = read_ds_config(ds_config, settings, ranks, floats)
    if begun.settings:
        settings = _at_the_commit_of(begun.settings, recipe.with_choices_of(begun.settings, settings))
    decides = settings.train.recipe == "auto" and not begun.settings

    def decided(stage: Stage[Known], facts: Known) -> Known:
        return stage.decide(facts) if decides else facts

    def load(facts: Facts) -> DataFacts:
        before, conventions = decided(recipe.LOADING, facts), begun.conventions
        base = _load_base(before.settings, conventions, is_new=not begun.settings)
        loaded = decided(recipe.READING, BaseFacts(**vars(before), base=base))
        loaded = _restarted(loaded, conventions, may_go_on=decides and "train.restart" in loaded.reasons)
        to_read, base = with_copied_heads(loaded.settings, loaded.base, conventions.keeps_trained_parts)
        to_read = with_inherited_tasks(to_read, base)
        added = to_read.task[len(loaded.settings.task) :]
        listed = loaded.settings.replace(task=[*loaded.settings.task, *added])
        to_read, known = teacher.lending_to(to_read, base) if teacher else (to_read, base)
        tasks = read_tasks(to_read, known, conventions, known.known_heads, in_memory)
        tasks = for_a_student(tasks, base, in_memory) if teacher else tasks
        has_optimizer = bool(deepspeed and deepspeed.optimizer)
        return DataFacts(
            **vars(replace(loaded, settings=listed, base=base)),
            tasks=tasks,
            ds_config_has_optimizer=has_optimizer,
        )

    first = Facts(settings, begun.reasons, machine, to_ship, surveys={}, probes={})
    if decides and is_open(settings, "model.encoder"):
        first = with_evidence(first, load, ranks, in_memory, only_looks=bool(only_for))
    for turn in (ranks.leads, not ranks.leads):  # one rank downloads and fills the cache for all
        with ranks.together(), naming_lost_variables():
            if turn:
                read = load(first)
    base, tasks = read.base, read.tasks
    _require_alike(ranks, read.settings.model.encoder, base, tasks)
    read = decided(recipe.HEADS, read)
    tasks = extensions.attached_to(_with_chosen_heads(tasks, read.settings))
    facts = decided(recipe.TRAINING, replace(read, tasks=tasks))

    settings = _filled_in(facts.settings, base, tasks, floats)
    deepspeed = deepspeed and replace(deepspeed, train=settings.train)
    plan = Plan(
        settings,
        facts.reasons,
        begun.conventions,
        base,
        tasks,
        machine,
        deepspeed,
        extensions,
        teacher=teacher,
    )
    if settings.train.folds and any(map(can_be_folded, tasks)):
        tasks, folds = cross_validated(tasks, settings.train.folds)
        plan = replace(plan, tasks=tasks, folds=folds).with_train(eval_every=0)
    elif settings.train.folds:
        log.warning("train.folds has no effect, since no task's score comes from its training file.")
    with ranks.together():
        require_consistent(plan)
        if not only_for:
            require_runnable_here(plan)
        if to_ship and not teacher:
            plan = for_self_teaching(plan, in_memory)
    if settings.train.self_teach:  # whose rows have only now been read
        _require_alike(ranks, settings.model.encoder, base, plan.tasks)
    return plan


def _at_the_commit_of(begun: Experiment, settings: Experiment) -> Experiment:
    """A branch or a tag may have moved since the run began."""
    model, commit = settings.model, begun.model.revision
    if not commit or model.encoder != begun.model.encoder:
        return settings
    if model.revision not in (None, commit):
        log.warning(
            "model.revision is %r, but the run keeps the commit that it began with, %s.",
            model.revision,
            commit,
        )
    return settings.replace(model=model.replace(revision=commit))


def _load_base(settings: Experiment, conventions: Conventions, is_new: bool) -> Base:
    model = settings.model
    pooling = None if is_open(settings, "model.pooling") else model.pooling
    base = load_base(
        model.encoder,
        model.dropout,
        revision=model.revision,
        layers=model.layers,
        pooling=pooling,
        random_seed=None if model.pretrained else settings.seed,
        unpadded=conventions.unpadded,
        grows_table=conventions.grows_table,
        keeps_trained_parts=conventions.keeps_trained_parts,
    )
    if is_new:
        base.require_faithful()
    if base.is_a_run and (teacher := settings.train.teacher):
        if source_of(model.encoder).path != Path(teacher):
            raise InputError(
                f"A student starts from an encoder or from its teacher, and {model.encoder} is another run."
            )
        return base
    if base.is_a_run and not base.heads:
        raise InputError(
            f"model.layers would cut off the layers that the heads of {model.encoder} read. Remove the key, "
            "or let `wcacl distill` teach the shallower model."
        )
    if base.is_a_run:  # whose tasks go on reading special tokens as they did
        return _with_lineage(base, settings, is_new)
    if not conventions.reads_special_tokens:
        keep_text_as_text(base.tokenizer)
    start = Start(model.encoder, pooling, revision=base.commit, layers=model.layers)
    return replace(base, start=start) if model.pretrained else base


def _restarted(facts: BaseFacts, conventions: Conventions, may_go_on: bool) -> BaseFacts:
    """Follows `train.restart`. If that cannot be done, a run that `may_go_on` keeps the earlier weights."""
    settings, former = facts.settings, facts.base
    if not settings.train.restart:
        return facts
    try:
        base = _before_training(former, settings, conventions)
    except InputError as error:
        if not may_go_on:
            raise InputError(f"train.restart: {error} To go on from its weights, set it to false.") from error
        log.warning("The update goes on from the earlier weights, since it cannot start again: %s", error)
        reasons = {key: reason for key, reason in facts.reasons.items() if key != "train.restart"}
        settings = settings.replace(train=settings.train.replace(restart=False))
        return replace(facts, settings=settings, reasons=reasons)
    earlier = [record.forgotten() for record in former.earlier]
    return replace(facts, base=replace(base, earlier=earlier, former=former, start=former.origin))


def _before_training(former: Base, settings: Experiment, conventions: Conventions) -> Base:
    if not (origin := former.origin):
        raise InputError(f"{settings.model.encoder} is not a run that the recipe cross-validated.")
    if settings.model.frozen or not settings.train.replay:
        raise InputError("all earlier tasks have to train again, with train.replay and no model.frozen.")
    if not source_of(settings.model.encoder).results()["train"]["steps"]:
        return replace(former, heads={})
    keys = origin._asdict() | {"weights": None, "dropout": settings.model.dropout}
    model = ModelConfig.model_validate({key: value for key, value in keys.items() if value is not None})
    base = _load_base(settings.replace(model=model), conventions, is_new=False)
    if base.checksum() != origin.weights:
        raise InputError(f"{origin.encoder} no longer has the weights that the earlier run started from.")
    return base


def _with_lineage(base: Base, settings: Experiment, is_new: bool) -> Base:
    source = source_of(settings.model.encoder)
    if source.experiment_file.is_file() and source.experiment().experts:
        log.warning(
            "%s blends several models, and this run starts from their base alone. To start from an expert, "
            "and keep its tasks, name its folder in experts/.",
            source.path,
        )
    elif source.experiment_file.is_file() and source.finished:
        earlier = with_known_rows(source.with_rows(source.task_records()), settings, base)
        return replace(base, earlier=earlier, origin=source.origin())
    elif is_new and settings.train.recipe == "auto" and is_open(settings, "train.replay"):
        raise InputError(
            f"model.encoder: {settings.model.encoder} lacks the files of its finished run, which say what it "
            "was trained on. A run on it would forget that, and might be scored on rows that it has seen. "
            "Name the run's whole folder, or set train.replay = false and give `dev` rows that are new to it."
        )
    elif lost := sorted(base.known_heads.keys() - {task.head or task.name for task in settings.tasks}):
        log.warning(
            "%s has the heads %s, but lacks the files of its run, so this run will not answer their tasks. "
            "To keep them, name the run's whole folder as the encoder.",
            *(settings.model.encoder, lost),
        )
    return base


def _require_alike(ranks: Ranks, encoder: str, base: Base, tasks: Sequence[Task]) -> None:
    """Nodes may hold copies of their own. Ranks that then draw different batches hang, or go wrong."""
    here = {"the run has another encoder or pooling": [Path(encoder).name, base.commit, base.design.pooling]}
    here |= {f"task {task.name!r} has other data": [task.fingerprint] for task in tasks}
    first = ranks.everyones(here)[0]
    with ranks.together():
        if differing := [what for what in first | here if first.get(what) != here.get(what)]:
            raise InputError(f"{differing[0]} than on rank 0. Give every node the same files.")


def _with_chosen_heads(tasks: Sequence[Task], settings: Experiment) -> list[Task]:
    chosen: dict[str, dict] = {task.name: {"scheme": task.scheme} for task in settings.task if task.scheme}
    chosen |= {
        task.name: {"head_type": task.head_type}
        for task in settings.task
        if task.head_type in COMPARING_HEADS
    }
    return [
        replace(task, config=task.config.replace(**chosen[task.name])) if task.name in chosen else task
        for task in tasks
    ]


def _filled_in(settings: Experiment, base: Base, tasks: Sequence[Task], floats: str) -> Experiment:
    """Replaces the defaults that depend on something else by what they have come to."""
    model, train = settings.model, settings.train
    if train.precision == "auto":
        train = train.replace(precision=floats)
    if train.is_timed:
        train = train.replace(plans=None)  # those of another run
    if settings.meta:
        train = train.replace(
            **{key: n for key, n in _META_DEFAULTS.items() if key not in train.model_fields_set}
        )
        if train.steps and not train.plans:
            log.warning("train.steps has no effect under [meta], which takes meta.steps meta-steps.")
    longest = min(Kind.default_max_length, base.encoder.max_length)
    model = model.replace(
        max_length=model.max_length or longest,
        pooling=base.design.pooling,
        revision=None if base.former else base.commit,
    )
    listed = tasks[len(tasks) - len(settings.task) :]  # GLUE's come first
    return settings.replace(model=model, train=train, task=[task.config for task in listed])
