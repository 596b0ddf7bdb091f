"""Tells from the base encoder's mean output which data set a row came from, and so which expert suits it."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from wcacl_fast.errors import InputError
from wcacl_fast.run import migrate

_STEPS, _STEPS_PER_TRIAL, _ROWS_PER_TASK = 500, 10, 32
_REFIT_STEPS, _REFIT_RATE, _REFIT_PENALTY = 100, 0.01, 0.05


class Gate(nn.Module):
    centre: Tensor
    spread: Tensor
    temperature: Tensor

    def __init__(self, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, experts))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("temperature", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        """[rows, H] -> [rows, experts], ready for a softmax."""
        return self.layers((features - self.centre) / self.spread) / self.temperature

    def save(self, path: Path) -> None:
        save_file(self.state_dict(), path, migrate.header("gate"))

    @classmethod
    def load(cls, path: Path) -> "Gate":
        try:
            migrate.require_readable(path, "gate", safe_open(path, "pt").metadata())
            tensors = load_file(path)
        except (OSError, SafetensorError, KeyError, TypeError) as error:
            raise InputError(f"{path} cannot be read ({error}). Restore it from a copy.") from error
        gate = cls(len(tensors["centre"]), len(tensors["layers.0.bias"]), len(tensors["layers.2.bias"]))
        gate.load_state_dict(tensors)
        return gate.requires_grad_(False)


class TrainedGate(NamedTuple):
    gate: Gate
    accuracies: dict[int, list[float]]  # by step: each task's on the trial rows, in percent


def train_gate(train: Sequence[Tensor], trial: Sequence[Tensor], hidden: int, seed: int) -> TrainedGate:
    """From each task's features, [rows, H]. All tasks count alike, whatever their size.

    The gate kept is the one that recognises its worst task best on `trial`; of equals, that of least loss.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        gate, everything = Gate(train[0].shape[1], hidden, len(train)), torch.cat(list(train))
        gate.centre.copy_(everything.mean(dim=0))
        gate.spread.copy_((everything - gate.centre).std().clamp(min=1e-6))
        optimizer = torch.optim.AdamW(gate.parameters(), lr=1e-3)
        labels, kept = torch.arange(len(train)).repeat_interleave(_ROWS_PER_TASK), {}
        for step in range(1, _STEPS + 1):
            rows = torch.cat([task[torch.randint(len(task), (_ROWS_PER_TASK,))] for task in train])
            F.cross_entropy(gate(rows), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % _STEPS_PER_TRIAL == 0:
                kept[step] = copy.deepcopy(gate).requires_grad_(False)
    scores = {step: list(map(candidate, trial)) for step, candidate in kept.items()}
    best = max(kept, key=lambda step: _merit(scores[step]))
    return TrainedGate(kept[best], {step: _accuracies(scores[step]) for step in scores})


def refit_gate(gate: Gate, loss_of: Callable[[Gate], Tensor]) -> Gate:
    """A copy whose last layer has learnt to lower the blend's own loss.

    That loss is known on few rows. So the layer starts from the even blend, and a penalty holds it near that.
    """
    gate = copy.deepcopy(gate)
    last = gate.layers[-1].requires_grad_()
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    gate.temperature.fill_(1)
    optimizer = torch.optim.Adam(last.parameters(), lr=_REFIT_RATE, weight_decay=_REFIT_PENALTY)
    for _ in range(_REFIT_STEPS):
        loss_of(gate).backward()
        optimizer.step()
        optimizer.zero_grad()
    return gate.requires_grad_(False)


def _accuracies(scores: Sequence[Tensor]) -> list[float]:
    return [100 * float((rows.argmax(dim=1) == task).float().mean()) for task, rows in enumerate(scores)]


def _merit(scores: Sequence[Tensor]) -> tuple[float, float]:
    worst = min(_accuracies(scores))
    return worst, sum(float(rows.log_softmax(dim=1)[:, task].mean()) for task, rows in enumerate(scores))
