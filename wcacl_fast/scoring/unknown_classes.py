"""Scoring rows of classes that a model was never trained on, and so always gets wrong."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.classes import UnknownClasses, listed
from wcacl_fast.tasks import Task

log = logging.getLogger(__name__)


def with_any_classes(spec: TaskSpec, load: Callable[[TaskSpec], Task], whose: str = "") -> Task:
    """Loads rows under a head that is widened by their unknown classes, for `Widened` to answer.

    A file with no known class at all is refused, since its labels are probably another task's.
    """
    try:
        return load(spec)
    except UnknownClasses as error:
        if not error.has_known:
            raise
        unknown = error.unknown
    wider = replace(spec, head=replace(spec.head, labels=(*spec.head.labels, *unknown)))
    wider.kind.check()
    log.warning(
        "%stask %r was not trained on %s, so rows with such a label count as mistakes. Correct the label, or "
        "train on it.",
        *(whose, spec.name, listed(unknown)),
    )
    return load(wider)


class Widened(Model):
    """Gives no probability to the labels that a task's head has beyond the one that was trained."""

    def __init__(self, model: Model, trained: Mapping[str, Head]) -> None:
        self._model, self._trained = model, trained

    def logits(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        head = self._trained[task.head.name]
        logits = self._model.logits(examples, replace(task, head=head))
        return np.pad(logits, ((0, 0), (0, task.head.width - head.width)), constant_values=-np.inf)
