"""Which columns the model reads, and whether it compares them."""

import re
from collections.abc import Sequence
from itertools import permutations
from statistics import StatisticsError, correlation

from wcacl_fast.data.sketches import sketched
from wcacl_fast.data.spellings import essence
from wcacl_fast.errors import InputError
from wcacl_fast.workflows.init import names
from wcacl_fast.workflows.init.groups import foretelling
from wcacl_fast.workflows.init.profile import Column, Holds

_SPARSE = 0.25  # of the fullest text's cells
_OF_PAIRS = re.compile(r"entail|contradict|paraphras|duplicate|similar|relevan|related|equivalen|match|same")


def prose_in(columns: Sequence[Column]) -> list[Column]:
    """A sentence's tags look like a text too, and are none."""
    texts = [column for column in columns if column.holds is Holds.PROSE]
    pairs = permutations(texts[:4], 2)
    tags = [tags for words, tags in pairs if tags.tags(words) and words.vocabulary > 2 * tags.vocabulary]
    return [column for column in texts if column not in tags]


def unfit_texts(texts: Sequence[Column], labels: Sequence[Column], where: str) -> dict[Column, str]:
    """Says why some of these are no input. At least one always is."""
    fullest = max(text.fullness for text in texts)
    unfit = {text: "nearly empty" for text in texts if text.fullness < _SPARSE * fullest}
    for text in sorted(texts, key=lambda text: (text.is_named(names.DOCUMENT), text.distinct)):
        given_away = next((label for label in labels if _gives_away(text, label, texts)), None)
        if given_away and len(unfit | {text: ""}) < len(texts):
            unfit[text] = f"it gives {given_away.name!r} away"
    left = [text for text in texts if text not in unfit]
    later = [text for text in left if text.mentions(names.AFTERWARDS)]
    if 0 < len(later) < len(left) and not any(text.is_named(names.ASKING) for text in left):
        raise InputError(
            f"{where}: {later[0].name!r} may have been written once the label was known, and new rows would "
            "then lack it. Name each column that the model is to read with --text COLUMN."
        )
    return unfit


def _gives_away(text: Column, label: Column, texts: Sequence[Column]) -> bool:
    """It is the label in other words, or names it, or is a stock phrase that goes with it.

    What is named like the customer's own words may well name the label, and a subject may be a stock phrase.
    """
    rows = [(cell, answer) for cell, answer in zip(text.texts, label.texts, strict=True) if cell and answer]
    if text.repeats and text.distinct == label.distinct == len(set(rows)):
        return True
    is_named_as_input = text.is_named(names.DOCUMENT | names.ASKING) and not text.mentions(
        names.CLASS | names.AFTERWARDS
    )
    naming = [len(answer) > 2 and essence(answer) in essence(cell) for cell, answer in rows[:500]]
    if not is_named_as_input and sum(naming) > 0.8 * len(naming):
        return True
    is_monotonous = any(_n_wordings(other) > 2 * _n_wordings(text) for other in texts)
    if is_named_as_input and (text.is_named(names.HEADING | names.ASKING) or not is_monotonous):
        return False
    phrases = [re.sub(r"\d+", "", cell) for cell, _ in rows]
    n_repeated, skill = foretelling(phrases, [answer for _, answer in rows])
    return n_repeated > len(rows) / 2 and skill > 0.9


def _n_wordings(text: Column) -> int:
    """A ticket's number or a "Re:" makes no new one."""
    return len(set(sketched([re.sub(r"\d+", "", cell[:999]) for cell in text.counts])[0].tolist()))


def way_to_combine(texts: Sequence[Column], labels: Sequence[Column]) -> str | None:
    """Gives the key `texts`, or None if nothing tells."""
    stems = {names.stem_of(text.name) for text in texts}
    are_twins = len(texts) == 2 and len(stems) == 1 and len(min(stems)) > 1
    if not are_twins and all(text.is_named(names.DOCUMENT) for text in texts):
        return "joined"
    if len(texts) > 2:
        return None
    said = " ".join(word for label in labels for word in (label.name, *list(label.counts)[:5])).lower()
    if are_twins or any(text.is_named(names.ASKING) for text in texts) or _OF_PAIRS.search(said):
        return "pair"
    if any(text.is_named(names.HEADING) for text in texts):
        return "joined"
    if any(_goes_with_overlap(label, *texts) for label in labels):
        return "pair"
    shorter, longer = sorted(text.length for text in texts)
    return "joined" if longer > 3 * shorter else None


def _goes_with_overlap(label: Column, first: Column, second: Column) -> bool:
    """Whether the label depends, beyond chance, on how many words two texts share."""
    words = [[set(text.lower().split()) for text in column.texts] for column in (first, second)]
    overlaps = [len(one & other) / max(len(one | other), 1) for one, other in zip(*words, strict=True)]
    if label.numbers and len(label.numbers.values) == len(overlaps):
        outcomes = [label.numbers.values]
    else:
        outcomes = [[float(text == one) for text in label.texts] for one, _ in label.counts.most_common(3)]
    try:
        return any(abs(correlation(overlaps, one)) > max(0.25, 3 / len(one) ** 0.5) for one in outcomes)
    except StatisticsError:  # one of them never varies
        return False
