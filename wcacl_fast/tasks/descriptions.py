"""What a task's classes mean, as texts: their names, where those are words, and their `descriptions`."""

import re

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.sequencer import Collector, Sequencer
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.classes import ClassKind
from wcacl_fast.kinds.settings import labels_one_text

_BETWEEN_WORDS = re.compile(r"[_/.:|-]+|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]{2}")


def class_texts(task: TaskSpec) -> dict[int, str]:
    """By the head's output. Empty unless two classes can be told apart by them."""
    if not (isinstance(task.kind, ClassKind) and labels_one_text(task.config)):
        return {}
    texts = {
        output: " ".join(_BETWEEN_WORDS.sub(" ", name).split())
        for output, name in task.kind.names.items()
        if _WORD.search(name)
    }
    for label, description in (task.config.descriptions or {}).items():
        output = task.kind.outputs[label]
        texts[output] = f"{texts[output]}: {description}" if output in texts else description
    return texts if len(texts) > 1 else {}


def class_rows(task: TaskSpec, sequencer: Sequencer) -> Examples | None:
    """Each class's text, labelled as that class."""
    if not (texts := class_texts(task)):
        return None
    collector, reader = Collector(), task.reader
    for sequence in sequencer.encode([[text] for text in texts.values()], reader.max_length, reader.prefix):
        collector.add(sequence)
    plain_weight = task.kind.name == "multilabel"  # a single class stores its weight less 1
    return collector.examples(np.array([[output, plain_weight] for output in texts]))
