"""A finished `experts` run: the base in `model/`, a run per expert, and the gate."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.config import TrainConfig
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.inference.network import Predictor
from wcacl_fast.kinds import KINDS, TaskSpec
from wcacl_fast.model.gate import Gate
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.storage import load_heads, require_intact
from wcacl_fast.run.folder import Run
from wcacl_fast.run.parts import folder_name
from wcacl_fast.training.ranks import Ranks, single
from wcacl_fast.workflows.experts.blends import BLENDINGS, Experts
from wcacl_fast.workflows.trained_model import LOADING, Answer, TrainedModel

GATE_FILE = "gate.safetensors"


def expert_folder(name: str) -> Path:
    """Within the run."""
    return Path("experts", folder_name(name))


def load_predictor(run: Path, train: TrainConfig, ranks: Ranks) -> Predictor:
    with ranks.together():
        network = load_base(str(Run(run).model)).network()
    return Predictor.of(network, train, ranks)


class Mixture(TrainedModel):
    def __init__(self, path: Path, overrides: Sequence[str] = (), blend: str = "soft") -> None:
        super().__init__(path, overrides)
        self.blend, self.gate = blend, Gate.load(path / GATE_FILE)
        self.names = list(self.results["gate"]["accuracy"])
        self.usual_names = self.own_names  # the gate knows no inherited task
        self.configs = {name: self.configs[name] for name in self.own_names}
        self._expert = cache(self._load_expert)

    def logits(self, examples: Examples, head: Head) -> np.ndarray:
        experts, gate = self._ask(examples, head)
        return experts.blend(gate, self.blend)

    def _load_expert(self, name: str) -> Predictor:
        """Experts on a frozen encoder share it in memory."""
        folder = Run(self.folder.path / expert_folder(name)).model
        with LOADING:
            if not self.experiment.model.frozen:
                return self.predictor_of(load_base(str(folder)))
            require_intact(folder)
            design, pooler, heads = load_heads(folder, self.pretrained.encoder)
            network = replace(self.pretrained, design=design, pooler=pooler, heads=heads).network()
            assert network.encoder is self.predictor.network.encoder  # and so in the right precision already
            return Predictor.of(network, self.experiment.train, single())

    def own_files(self) -> list[Path]:
        parts = [system["run"] for system in self.results["systems"].values() if "run" in system]
        return super().own_files() + [self.folder.path / entry for entry in (GATE_FILE, *parts)]

    def answers(self, tasks: Sequence[TaskSpec], chunks: Sequence[Examples]) -> list[list[Answer]]:
        return [self._blended(task, chunk) for task, chunk in zip(tasks, chunks, strict=True)]

    def _blended(self, task: TaskSpec, examples: Examples) -> list[Answer]:
        experts, gate = self._ask(examples, task.head)
        rows = BLENDINGS[task.head.kind].predictions(task.kind, experts, gate, self.blend)
        weights = (
            gate.softmax(dim=1) if self.blend == "soft" else torch.eye(len(self.names))[gate.argmax(dim=1)]
        )
        return [
            row | {"gate": dict(zip(self.names, own, strict=True))}
            for row, own in zip(rows, weights.tolist(), strict=True)
        ]

    def _ask(self, examples: Examples, head: Head) -> tuple[Experts, Tensor]:
        gate = self.gate(self.predictor.mean_states(examples))
        if self.blend == "soft":
            return Experts(
                [self._expert(name).logits(examples, head) for name in self.names], examples, head
            ), gate
        chosen = gate.argmax(dim=1).numpy()
        owners = chosen[examples.rows]
        owners = np.repeat(owners, examples.lengths) if KINDS[head.kind].per_token else owners
        logits = np.zeros((len(self.names), len(owners), len(head.labels)), dtype=np.float32)
        for number in np.unique(chosen):  # each expert sees only its own rows
            own = examples.take_rows(np.flatnonzero(chosen == number))
            logits[number, owners == number] = self._expert(self.names[number]).logits(own, head)
        return Experts(list(logits), examples, head), gate
