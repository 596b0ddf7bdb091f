"""Measures what the recipe needs to choose an encoder. The first rank does that for all."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

import torch

from wcacl_fast.errors import InputError
from wcacl_fast.fitting.frozen import FrozenEncoder, sample_to_solve
from wcacl_fast.model.stock import commit_of, read_tokenizer
from wcacl_fast.plan import card, effort, encoders, recipe
from wcacl_fast.plan.rules import DataFacts, Facts
from wcacl_fast.run.folder import on_first_rank
from wcacl_fast.tasks import InMemory
from wcacl_fast.tasks.language import Survey, survey
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.ranks.variables import naming_lost_variables

log = logging.getLogger(__name__)

Load = Callable[[Facts], DataFacts]

_LENGTH, _TOKENS, _MOST_ROWS, _LEAST_ROWS = 96, 20_000, 1000, 200  # the last three are shared by the tasks


def with_evidence(
    facts: Facts, load: Load, ranks: Ranks, in_memory: InMemory | None, only_looks: bool
) -> Facts:
    """Adds the surveys and the probes. A plan that `only_looks` probes nothing, and for a GPU fetches all."""

    def measure() -> tuple[Mapping[str, Survey], Mapping[str, float | None]]:
        with naming_lost_variables():
            found = _surveyed(facts, in_memory)
            if not only_looks:
                return found.surveys, _probed(found, load, ranks.device).probes or _out_of_reach(found)
            if names := encoders.worth_probing(found):
                log.info("Training will choose among these encoders: %s", ", ".join(names))
            for name in names * facts.machine.on_gpu:
                _loaded(found, name, load)
            return found.surveys, {}

    surveys, probes = on_first_rank(ranks, measure)
    return replace(facts, surveys={name: Survey(*each) for name, each in surveys.items()}, probes=probes)


def _surveyed(facts: Facts, in_memory: InMemory | None) -> Facts:
    needs_sizes = effort.flops_in_the_minutes(facts) and not facts.machine.on_gpu
    if not (tasks := [task for task in facts.settings.tasks if needs_sizes or not task.preset]):
        return facts
    try:
        english = read_tokenizer(encoders.SMALL_ENGLISH)
    except InputError as error:  # a node with no network may have only the encoder for a GPU
        log.info("The texts are taken to be English, and nothing is probed: %s", error)
        return facts
    surveys = {task.name: survey(task, english, (in_memory or {}).get(task.name)) for task in tasks}
    # Every preset is English, though SST-2's fragments do not all look it.
    surveys |= {task.name: surveys[task.name]._replace(foreign=0) for task in tasks if task.preset}
    return replace(facts, surveys=surveys)


def _probed(facts: Facts, load: Load, device: torch.device) -> Facts:
    """An encoder that cannot be had, as on a node with no network, is passed over."""
    for name in encoders.worth_probing(facts):
        log.info("Probing %s", name)
        try:
            share = _share_removed(_loaded(facts, name, load), device)
        except InputError as error:
            log.info("It is passed over: %s", error)
            share = None
        facts = replace(facts, probes={**facts.probes, name: share})
        if encoders.is_settled(facts):
            break
    return facts


def _out_of_reach(facts: Facts) -> dict[str, None]:
    """A language model that the time would choose is passed over too, if it cannot be had."""
    try:
        if name := encoders.for_the_minutes(facts):
            commit_of(name, None)
    except InputError as error:
        log.info("%s is passed over: %s", name, error)
        return {str(name): None}
    return {}


def _loaded(facts: Facts, name: str, load: Load) -> DataFacts:
    model = facts.settings.model
    model = model.replace(encoder=name, pooling="mean", max_length=model.max_length or _LENGTH)
    with _silenced():
        return load(replace(facts, settings=facts.settings.replace(model=model)))


def _share_removed(facts: DataFacts, device: torch.device) -> float:
    """The rows are drawn by what the survey found, so that every encoder gets the same."""
    precision = (recipe.precision(facts) or card.precision(facts.machine)).value
    frozen, shares = FrozenEncoder(facts.base, precision, Ranks(device), 0, None), []
    for task in facts.tasks:
        found = facts.surveys[task.name]
        length = min(found.tokens / found.texts, _LENGTH)
        rows = max(min(_TOKENS / length, _MOST_ROWS) / len(facts.tasks), _LEAST_ROWS)
        sample = sample_to_solve(task, round(rows), length)
        fit = frozen.fit(task, sample, frozen.features(task, sample))
        shares.append(1 - fit.mean_loss / (task.kind.prior_loss(sample) or 1))
    return fmean(shares)


@contextmanager
def _silenced() -> Iterator[None]:
    """The choices and warnings of the encoder that wins are logged when it is loaded for good."""
    package = logging.getLogger("wcacl_fast")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)
