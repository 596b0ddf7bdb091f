"""Which of a task's two classes is the positive one, where the user has not said."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.kinds.classes import RANKING_METRICS
from wcacl_fast.tasks.task import Task

log = logging.getLogger(__name__)

_YES, _NO = {"+1", "true", "yes", "positive", "pos"}, {"0", "-1", "false", "no", "none", "other"}
_INITIALS = {("y", "n"), ("t", "f")}


def with_positive(task: Task, earlier: Sequence[TaskRecord]) -> Task:
    """Writes the choice into the task's settings. One that an `earlier` run made for it stays."""
    config = task.config
    if config.kind != "classification" or config.positive or config.preset:
        return task
    if len(counts := task.kind.label_counts(task.train)) != 2 or "1" in counts:  # which needs no writing down
        return task
    before = next((each.config for each in earlier if each.config.name == task.name), None)
    label, reason = _chosen(counts)
    if before and (before.positive in counts or (not before.positive and before.metric)):
        label, reason = before.positive or list(counts)[-1], "as in the earlier run"
    if {"f1", *RANKING_METRICS} & set(config.metric or ()):
        log.info("task %r: the positive class is %r, %s. `positive` names another.", task.name, label, reason)
    return replace(task, config=config.replace(positive=label))


def _chosen(counts: Mapping[str, int]) -> tuple[str, str]:
    first, last = counts
    for label, other in (last, first), (first, last):
        ours, theirs = label.casefold().strip(), other.casefold().strip()
        is_denied = re.fullmatch(rf"no[nt]?[\W_]*{re.escape(ours)}", theirs)  # as by "not_spam"
        if ours in _YES or theirs in _NO or (ours, theirs) in _INITIALS or is_denied:
            return label, "by its name"
    return min(last, first, key=counts.__getitem__), "which is the rarer"
