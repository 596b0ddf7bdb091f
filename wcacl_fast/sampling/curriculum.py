"""The native curriculum, with checked arguments and a state that is plain JSON."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from wcacl_fast import _sampler
from wcacl_fast.errors import InputError
from wcacl_fast.sampling import checks

_LOWEST_ID = -(2**63)


class Curriculum(_sampler.Curriculum):
    """Chooses which task to train next, favouring those with the highest losses.

    A round is `propose()`, scoring one batch per proposal, and `choose(ids, losses)`.
    Wrong use raises `ValueError` and changes nothing.

    Args:
        n_tasks: The number of tasks.
        phi: How often the worst task is chosen outright. Otherwise tasks are drawn in proportion to loss.
        gamma: The exploration rate of the bandit that proposes batches.
        draws: Proposals per round beyond one per task. By default, two per task.
        capacity: The most batches that wait in a task's queue.
        task_weights: One factor per task, which multiplies its loss.
        seed: From 0 to 2**64 - 1.
    """

    def __init__(
        self,
        n_tasks: int,
        phi: float = 0.5,
        gamma: float = 0.001,
        draws: int | None = None,
        capacity: int = 50,
        task_weights: ArrayLike | None = None,
        seed: int = 0,
    ) -> None:
        n_tasks = checks.integer("n_tasks", n_tasks, least=1)
        super().__init__(n_tasks, _options(phi, gamma, draws, capacity, task_weights, seed))

    @property
    def phi(self) -> float:
        """How often the worst task is chosen outright. It can be set at any time."""
        return self._phi

    @phi.setter
    def phi(self, phi: float) -> None:
        self._phi = checks.number("phi", phi, most=1)

    def state_dict(self) -> dict[str, Any]:
        """The settings and all progress, even within a round, as plain JSON data."""
        state = {"format": checks.STATE_FORMAT, "n_tasks": self._n_tasks, **self._save()}
        return state | {"random": checks.write_generator(state["random"])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues exactly from `state`, with its settings. The number of tasks must be the same."""
        with checks.loading(state, n_tasks=self._n_tasks):
            settings = {key: state[key] for key in ("phi", "gamma", "draws", "capacity", "task_weights")}
            self._restore(
                _options(**settings, seed=checks.read_generator(state["random"])),
                checks.numbers("log_weights", state["log_weights"], least=-checks.LARGEST),
                [_queue(f"queues[{i}]", q) for i, q in enumerate(checks.entries("queues", state["queues"]))],
                None if state["drawn"] is None else checks.integers("drawn", state["drawn"]),
                checks.integers("dropped", state["dropped"], least=_LOWEST_ID),
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._n_tasks,), self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)


def _options(
    phi: Any, gamma: Any, draws: Any, capacity: Any, task_weights: Any, seed: Any
) -> _sampler.Options:
    return _sampler.Options(
        checks.number("phi", phi, most=1),
        checks.number("gamma", gamma, most=1),
        None if draws is None else checks.integer("draws", draws),
        checks.integer("capacity", capacity, least=1),
        None if task_weights is None else checks.numbers("task_weights", task_weights),
        checks.seed(seed),
    )


def _queue(name: str, saved: Any) -> list[tuple[int, float]]:
    queue = checks.mapping(name, saved)
    ids = checks.integers(f"{name}.ids", queue["ids"], least=_LOWEST_ID)
    losses = checks.numbers(f"{name}.losses", queue["losses"])
    if len(ids) != len(losses):
        raise InputError(f"{name} must have one loss per id: {len(ids)}, not {len(losses)}.")
    return list(zip(ids, losses, strict=True))
