"""Which column says that rows belong together, so that one would give another's label away."""

from collections import Counter
from collections.abc import Sequence

from wcacl_fast.data.examples import fixed_order
from wcacl_fast.data.formats.columns import plain
from wcacl_fast.data.spellings import essence
from wcacl_fast.errors import InputError
from wcacl_fast.workflows.init import names
from wcacl_fast.workflows.init.profile import Column, Holds

OF_GROUPS = Holds.IDS, Holds.PEOPLE

_LEAST_GROUPS = 10
_TELLING = 0.5  # of the way from chance to certainty
_AFFORDABLE = 0.25  # of the training rows, which are left out if a scored file has their group


def foretelling(groups: Sequence[str], labels: Sequence[str]) -> tuple[int, float]:
    """Counts the rows whose group came before, and says how well that row told their label: chance is 0."""
    latest, hits, labels = dict[str, str](), [], list(map(essence, labels))
    for row in fixed_order(len(labels)):  # in a sorted file, any rows that lie near each other agree
        group, label = groups[row], labels[row]
        if group in latest:
            hits.append(latest[group] == label)
        if group:
            latest[group] = label
    chance = sum((count / len(labels)) ** 2 for count in Counter(labels).values())
    return len(hits), (sum(hits) / len(hits) - chance) / (1 - chance) if hits and chance < 1 else 0.0


def repeated_ids(columns: Sequence[Column], texts: Sequence[Column]) -> list[Column]:
    """Lists the ids that several rows share. One that only stands for a text or a class says nothing new."""
    ids = [one for one in columns if one.holds in OF_GROUPS and not one.mentions(names.CLASS)]
    return [
        column
        for column in ids
        if column.distinct < 0.995 * len(column.values)
        and not any(_stands_for(column, text) for text in texts)
    ]


def gathers(column: Column, unit: Column) -> bool:
    """Whether each unit, such as a sentence, lies within one of its values, and some share one."""
    pairs = {pair for pair in zip(unit.texts, column.texts, strict=True) if all(pair)}
    return column.distinct < len(pairs) <= unit.distinct


def _stands_for(column: Column, text: Column) -> bool:
    pairs = {pair for pair in zip(column.texts, text.texts, strict=True) if pair[0]}
    return len(pairs) <= column.distinct + (len(column.values) - column.distinct) / 20


def best_to_split_by(
    ids: Sequence[Column], labels: Sequence[Column], scored: Sequence[Column], has_dev: bool, where: str
) -> Column | None:
    """Takes the id that tells most about the labels. `scored` are the columns of the dev and test files."""
    n_classes = max((one.distinct for one in labels if one.as_label is Holds.CLASSES), default=2)
    merits = {}
    for column in ids:
        outcomes = [foretelling(column.texts, label.texts) for label in labels]
        n_shared = len(column.values) - column.distinct
        n_repeated, skill = max(outcomes, key=lambda outcome: outcome[1], default=(n_shared, 0.0))
        is_telling = skill > _TELLING
        least = min(_LEAST_GROUPS, 2 * n_classes) if is_telling else _LEAST_GROUPS  # to judge each class
        if column.distinct < least or max(column.counts.values()) >= len(column.cells) / 2:
            continue
        shared = {text for one in scored if plain(one.name) == plain(column.name) for text in one.counts}
        lost = sum(column.counts[text] for text in shared) / len(column.cells)
        if is_telling and lost > _AFFORDABLE:
            raise InputError(
                f"{where}: {lost:.0%} of its rows share their {column.name!r} with a dev or test row, and "
                "the label goes with it, so the score would be too high. Give all rows as training files, "
                f"or --split-by {column.name!r} to leave those rows out, or --split-by '' to accept it."
            )
        if is_telling or not (has_dev or lost > _AFFORDABLE):
            merits[column] = n_repeated * max(skill, 0.01)
    return max(merits, key=merits.__getitem__, default=None)
