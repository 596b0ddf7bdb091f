"""From finished experts to their gate, their blends, and the table of all."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from filecmp import cmp as have_same_content
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.packing import pack_all
from wcacl_fast.config import ExpertsConfig
from wcacl_fast.files import atomically
from wcacl_fast.inference.blend import blended
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.model.gate import Gate, refit_gate, train_gate
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.objectives import mean_loss
from wcacl_fast.model.storage import ENCODER_WEIGHTS
from wcacl_fast.plan.plan import Plan
from wcacl_fast.run.folder import Results, Run, on_first_rank
from wcacl_fast.run.parts import Parts
from wcacl_fast.scoring.evaluation import sampled
from wcacl_fast.tasks import Task
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.experts.table import BASE, GAIN_MEASURES, LEARNT, Part, gate_table, systems_table
from wcacl_fast.workflows.finished_run import GATE_FILE

log = logging.getLogger(__name__)

_GATE_ROWS = 2000  # per task: ample for two small layers
_TEMPERATURES = [2 ** (half / 2) for half in range(13)]  # 1 to 64


def gate_and_blend(
    plan: Plan,
    ranks: Ranks,
    settings: ExpertsConfig,
    tasks: Sequence[Task],
    folder: Run,
    runs: dict[str, Path],
) -> Results:
    """`tasks` have the rows to choose on as their dev rows; the experiment's own have those to report."""
    train, names = plan.settings.train, [task.name for task in tasks]
    rows = {
        "gate": [(task, "train", task.train.sample_rows(_GATE_ROWS)) for task in tasks],
        "trial": _parts(tasks, train.eval_rows),
        "dev": _parts(plan.tasks, train.eval_rows),
        "test": _parts([replace(task, dev=task.test) for task in plan.tasks if task.test], None),
    }
    kept = Parts(folder, ranks)

    @cache
    def base() -> NetworkModel:
        network = plan.network()
        on_first_rank(ranks, lambda: folder.save_model(network, plan))
        return NetworkModel.of(network, ranks, train.max_tokens)

    def trained(system: str) -> NetworkModel:
        with ranks.together():
            network = load_base(str(Run(folder.path / runs[system]).model)).network()
        return NetworkModel.of(network, ranks, train.max_tokens)

    def features(which: str) -> list[Tensor]:
        parts = kept.arrays(
            f"features {which}",
            lambda: [base().mean_states(examples).numpy() for _, _, examples in rows[which]],
        )
        return list(map(torch.from_numpy, parts))

    def logits(system: str, which: str) -> list[np.ndarray]:
        def compute() -> list[np.ndarray]:
            log.info("Scoring %s on the %s rows", system, which)
            model = base() if system == BASE else trained(system)
            return [model.logits(examples, task) for task, _, examples in rows[which]]

        return kept.arrays(f"logits {[BASE, *runs].index(system)} {which}", compute)

    def blends_of(which: str) -> list[Callable[..., Tensor]]:
        """Gives a function for each part, from a gate's scores to the blended logits."""
        by_part = zip(rows[which], *(logits(name, which) for name in names), strict=True)
        return [partial(blended, each, examples, task) for (task, _, examples), *each in by_part]

    trial = features("trial")
    by_task = [
        torch.cat([means for means, part in zip(trial, rows["trial"], strict=True) if part[0] is task])
        for task in tasks
    ]
    gate, accuracies = train_gate(features("gate"), by_task, settings.hidden, plan.settings.seed)
    packed = [(task.head, pack_all(examples)) for task, _, examples in rows["trial"]]
    trials = list(zip(packed, blends_of("trial"), trial, strict=True))

    def blend_loss(gate: Gate) -> Tensor:
        """The loss tells more on a few dozen rows than F1 does."""
        losses = [mean_loss(head, blend(gate(means)), batch) for (head, batch), blend, means in trials]
        return torch.stack(losses).mean()

    gate.temperature.fill_(
        _best_temperature(gate, blend_loss) if settings.temperature == "fit" else settings.temperature
    )
    learnt = refit_gate(gate, blend_loss)

    def table(which: str) -> dict:
        pairs = list(zip(blends_of(which), features(which), strict=True))
        outputs = {system: logits(system, which) for system in (BASE, *runs)} | {
            "hard": [blend(gate(means), "hard").numpy() for blend, means in pairs],
            "even": [blend(torch.zeros(len(means), len(names))).numpy() for blend, means in pairs],
            "soft": [blend(gate(means)).numpy() for blend, means in pairs],
            LEARNT: [blend(learnt(means)).numpy() for blend, means in pairs],
        }
        return systems_table(outputs, rows[which])

    answering, chosen = ("soft", gate) if settings.gate == "task" else (LEARNT, learnt)
    systems, gating = table("dev"), gate_table([gate(means) for means in features("dev")], rows["dev"])
    history = [
        {"step": step, "accuracy": dict(zip(names, accuracies[step], strict=True))} for step in accuracies
    ]
    results = {
        **_headline(systems[answering]),
        "gate_accuracy": fmean(gating["accuracy"].values()),
        "gate": gating | {"temperature": float(gate.temperature), "history": history},
        "chosen_on": settings.choose_on,
        "gain_measure": GAIN_MEASURES[tasks[0].head.kind],
        "systems": {
            name: row | ({"run": str(runs[name])} if name in runs else {}) for name, row in systems.items()
        },
    }
    if rows["test"]:
        tested = table("test")
        results |= {"test": _headline(tested[answering]), "test_systems": tested}
    on_first_rank(ranks, lambda: _store(folder, chosen, list(runs.values())))
    return results


def _parts(tasks: Sequence[Task], rows: int | None) -> list[Part]:
    return [(task, *split) for task in tasks for split in sampled(task.dev, rows).items()]


def _headline(system: Results) -> Results:
    return {key: system[key] for key in ("tasks", "average", "worst")}


def _best_temperature(gate: Gate, loss_of: Callable[[Gate], Tensor]) -> float:
    def loss(temperature: float) -> float:
        gate.temperature.fill_(temperature)
        return float(loss_of(gate))

    return min(_TEMPERATURES, key=loss)


def _store(folder: Run, gate: Gate, runs: Sequence[Path]) -> None:
    """Experts on a frozen encoder share the base's file. A hard link leaves each an ordinary run."""
    with folder.writing(), atomically(folder.path / GATE_FILE) as draft:
        gate.save(draft)
    base = folder.model / ENCODER_WEIGHTS
    for file in (Run(folder.path / run).model / ENCODER_WEIGHTS for run in runs):
        with suppress(OSError):  # not every file system has links
            if not file.samefile(base) and have_same_content(file, base, shallow=False):
                with atomically(file) as draft:
                    os.link(base, draft)
