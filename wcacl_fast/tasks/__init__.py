"""From a task's settings to its tokenised examples, and from logits to its scores."""

from wcacl_fast.tasks.loading import load_for_evaluation, load_task
from wcacl_fast.tasks.locations import IN_MEMORY
from wcacl_fast.tasks.prediction import Trained, load_for_prediction, load_in_step
from wcacl_fast.tasks.prefixes import warn_of_forgotten_prefixes
from wcacl_fast.tasks.settings import head_name, kind_of, resolved
from wcacl_fast.tasks.task import HELD_OUT, Task

__all__ = [
    "HELD_OUT",
    "IN_MEMORY",
    "Task",
    "Trained",
    "head_name",
    "kind_of",
    "load_for_evaluation",
    "load_for_prediction",
    "load_in_step",
    "load_task",
    "resolved",
    "warn_of_forgotten_prefixes",
]
