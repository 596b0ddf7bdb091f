"""What run.json holds of a plan, and what of that a resumed run has to match."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from wcacl_fast.config import Experiment
from wcacl_fast.config.file import flatten, leaves
from wcacl_fast.data.lineage import configs_as_json, keys_as_text
from wcacl_fast.plan.plan import Conventions, Decisions, Plan

Record = dict[str, Any]

GIVEN = "given from Python"

# They decide how a run is computed and watched, not what it computes, so a resumed run may change them.
_FREE_KEYS = (
    "max_tokens",
    "activation_checkpointing",
    "cuda_graphs",
    "checkpoint_every",
    "log_every",
    "tensorboard",
    "calibrate",
)
# What these lead to is compared instead.
_PATH_KEYS = ("path", "train", "dev", "test", "unlabelled", "class_names", "tidy")


def record_of(plan: Plan, **more_inputs: Any) -> Record:
    inputs = {
        "data": {f"task {task.name!r}": task.fingerprint for task in plan.tasks},
        # Random weights follow from the seed, though not to the last bit on every CPU.
        "weights": plan.base.checksum() if plan.settings.model.pretrained else 0,
        "ds_config": plan.deepspeed.identity if plan.deepspeed else {},
        GIVEN: plan.extensions.names(),
        **({"teacher": plan.teacher.digest} if plan.teacher else {}),
    }
    # The recipe's few steps can be taken again by an update. A user's own training is never thrown away.
    start = plan.base.start if plan.folds and "train.steps" in plan.reasons else None
    return {
        "experiment": plan.settings.model_dump(exclude_none=True),
        "reasons": dict(plan.reasons),
        "conventions": plan.conventions._asdict(),
        "inputs": json.loads(json.dumps(more_inputs | inputs)),
        "held_out": {
            task.name: keys_as_text(task.held_out) for task in plan.tasks if task.held_out is not None
        },
        "replayed": {task.name: configs_as_json(task.replayed) for task in plan.tasks if task.replayed},
        "origin": start and start._asdict() | {"weights": start.weights or inputs["weights"]},
        "inherited": [task._replace(head=None).as_json() for task in plan.base.inherited_by(plan.settings)],
    }


def decisions_in(record: Record) -> Decisions:
    if not record:
        return Decisions()
    settings = Experiment.model_validate(record["experiment"])
    return Decisions(settings, record["reasons"], Conventions(**record["conventions"]))


def changes(
    settings: tuple[Experiment, Experiment], inputs: tuple[Mapping[str, Any], Mapping[str, Any]]
) -> Iterator[str]:
    """Each pair is of then and now. Weights whose checksum is not known are taken to be the same."""
    then, now = map(_binding, settings, inputs)
    for key in then | now:
        if then.get(key) == now.get(key):
            continue
        if key.startswith("data."):
            yield f"{key.removeprefix('data.')}: its data has changed"
        elif key == "teacher":
            yield "train.teacher: that run has changed"
        elif key != "weights":
            yield f"{key} was {then.get(key)!r} and is now {now.get(key)!r}"
        elif then[key] is not None:
            yield "model.encoder: its weights have changed"


def _binding(settings: Experiment, inputs: Mapping[str, Any]) -> dict[str, Any]:
    free = {"predict.precision", "model.revision", *(f"train.{key}" for key in _FREE_KEYS)}
    free |= {f"task.{task.name}.{key}" for task in settings.tasks for key in _PATH_KEYS}
    keys = {key: value for key, value in flatten(settings).items() if key not in free}
    return {"tasks": [task.name for task in settings.tasks]} | keys | dict(leaves(inputs))
