"""From a task's settings to its tokenised examples."""

from wcacl_fast.data.locations import IN_MEMORY
from wcacl_fast.kinds.settings import head_name, resolved
from wcacl_fast.tasks.leaks import leaks_between, leaks_from_earlier, leaks_of_held_out
from wcacl_fast.tasks.loading import InMemory, load_for_evaluation, load_tasks, with_tenths_held_out
from wcacl_fast.tasks.prefixes import warn_of_forgotten_prefixes
from wcacl_fast.tasks.task import HELD_OUT, Task

__all__ = [
    "HELD_OUT",
    "IN_MEMORY",
    "InMemory",
    "Task",
    "head_name",
    "leaks_between",
    "leaks_from_earlier",
    "leaks_of_held_out",
    "load_for_evaluation",
    "load_tasks",
    "resolved",
    "warn_of_forgotten_prefixes",
    "with_tenths_held_out",
]
