"""The strategies by name."""

from collections.abc import Callable, Collection
from inspect import signature
from typing import Any

from numpy.typing import ArrayLike

from wcacl_fast.errors import InputError, suggest
from wcacl_fast.sampling import checks
from wcacl_fast.sampling.counterfactual import Counterfactual
from wcacl_fast.sampling.exp3s import Exp3S
from wcacl_fast.sampling.robust import Robust
from wcacl_fast.sampling.static import Annealed, Fixed, Proportional, Sqrt, Uniform
from wcacl_fast.sampling.strategy import Strategy
from wcacl_fast.sampling.worst_case import WorstCase

MAX_TASKS = 1_000_000

STRATEGIES: dict[str, Callable[..., Strategy]] = {
    WorstCase.name: WorstCase,
    Robust.name: Robust,
    Uniform.name: Uniform,
    Proportional.name: Proportional,
    Sqrt.name: Sqrt,
    Annealed.name: Annealed,
    Fixed.name: Fixed,
    Exp3S.name: Exp3S,
    Counterfactual.name: Counterfactual,
}


def strategy_options(name: str) -> set[str]:
    """The options that `make_strategy` takes for this strategy."""
    if not isinstance(name, str) or name not in STRATEGIES:
        raise InputError(f"Unknown strategy {name!r}. {suggest(str(name), STRATEGIES)}")
    return set(signature(STRATEGIES[name]).parameters) - {"sizes"}


def implied_strategy(options: Collection[str]) -> str:
    """Names the strategy that takes the most of these options. A tie goes to `robust`, the default."""
    taken = {name: strategy_options(name) for name in (Robust.name, *STRATEGIES)}
    known = sorted(set().union(*taken.values()))
    for option in options:
        if option not in known:
            raise InputError(f"No strategy has the option {option!r}. {suggest(option, known)}")
    return max(taken, key=lambda name: len(taken[name].intersection(options)))


def make_strategy(name: str, sizes: ArrayLike, **options: Any) -> Strategy:
    """Builds a strategy of docs/sampler.md by its name, for tasks with `sizes` training rows each."""
    known = sorted(strategy_options(name))
    for option in options:
        if option not in known:
            raise InputError(f"The strategy {name!r} has no option {option!r}. {suggest(option, known)}")
    for option, parameter in signature(STRATEGIES[name]).parameters.items():
        if option in known and option not in options and parameter.default is parameter.empty:
            raise InputError(f"The strategy {name!r} needs the option {option!r}.")
    if (n_tasks := len(checks.entries("sizes", sizes))) > MAX_TASKS:
        raise InputError(f"sizes has {n_tasks:,} tasks, and the limit is {MAX_TASKS:,}. Merge some.")
    rows = checks.integers("sizes", sizes, least=1)
    if not rows:
        raise InputError("sizes is empty: give the number of rows of each task.")
    return STRATEGIES[name](rows, **options)
