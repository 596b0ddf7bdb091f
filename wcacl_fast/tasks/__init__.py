"""From a task's settings to its tokenised examples, and from logits to its scores."""

from wcacl_fast.tasks.earlier_rows import leaks_from_earlier
from wcacl_fast.tasks.leaks import leaks_between, leaks_of_held_out
from wcacl_fast.tasks.loading import InMemory, load_for_evaluation, load_task, load_tasks
from wcacl_fast.tasks.locations import IN_MEMORY
from wcacl_fast.tasks.prediction import Trained
from wcacl_fast.tasks.prefixes import warn_of_forgotten_prefixes
from wcacl_fast.tasks.settings import head_name, kind_of, resolved
from wcacl_fast.tasks.task import HELD_OUT, Task

__all__ = [
    "HELD_OUT",
    "IN_MEMORY",
    "InMemory",
    "Task",
    "Trained",
    "head_name",
    "kind_of",
    "leaks_between",
    "leaks_from_earlier",
    "leaks_of_held_out",
    "load_for_evaluation",
    "load_task",
    "load_tasks",
    "resolved",
    "warn_of_forgotten_prefixes",
]
