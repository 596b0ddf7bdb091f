"""On a frozen run, a new task trains a copy of the head that it would share with an earlier one."""

from dataclasses import replace

from wcacl_fast.config import Experiment
from wcacl_fast.data.presets import preset_of
from wcacl_fast.kinds.settings import default_head, head_name
from wcacl_fast.model.base import Base
from wcacl_fast.plan.reading import with_new_qa_heads


def with_copied_heads(settings: Experiment, base: Base, for_presets: bool = True) -> tuple[Experiment, Base]:
    """A task that names the `head` itself asks to train that one."""
    if not settings.model.frozen or settings.experts or settings.transfer:
        return settings, base
    known, heads, tasks = base.known_heads, dict(base.heads), []
    inherited = {head_name(task.config, known) for task in base.inherited_by(settings)}
    for task in settings.task:
        preset = preset_of(task) if for_presets and not task.head else None
        if preset and (lent := head_name(task, known)) in inherited - {default_head(task)}:
            heads[replace(known[lent], name=task.name)] = base.heads[known[lent]]
            task = task.replace(label_map=task.label_map or dict(preset.label_map))
        tasks.append(task)
    return with_new_qa_heads(settings.replace(task=tasks), base), replace(base, heads=heads)
