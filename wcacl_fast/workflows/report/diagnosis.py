"""Where a model goes wrong: its confusions, its worst mistakes, and how far its confidence can be trusted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wcacl_fast.workflows.report.blocks import Plot, Section, shaded_counts
from wcacl_fast.workflows.report.plots import against_the_diagonal
from wcacl_fast.workflows.tables import Cell, Table, number

ByTask = Mapping[str, Mapping[str, Any]]

_MOST_CLASSES = 12  # of a matrix that can be read
_LONGEST_HEADER = 70  # characters. Beyond them, columns are numbered
_MOST_PAIRS = 15
_LONGEST_TEXT = 240


def diagnosis_sections(diagnoses: ByTask, calibrations: ByTask) -> list[Section]:
    def having(key: str) -> list[tuple[str, Any]]:
        return [(name, diagnosis[key]) for name, diagnosis in diagnoses.items() if diagnosis.get(key)]

    return [
        Section(
            "Confusions",
            "Rows by their true class (down) and the answer (across), shaded by their share of the true "
            "class.",
            [table for name, entries in having("confusion") for table in _confusion(name, entries)],
        ),
        Section(
            "Answers against truths",
            "The true number (across) and the answer (up), for a sample of rows. On the line they are equal.",
            plots=[_scatter(name, np.array(points, dtype=float)) for name, points in having("points")],
        ),
        Section(
            "Worst mistakes",
            "The most confident ones, or for numbers the farthest off. They are often wrong labels. `wcacl "
            "evaluate --errors` lists all, and `wcacl report --texts` shows their texts here.",
            [_mistakes(name, mistakes) for name, mistakes in having("mistakes")],
        ),
        Section(
            "Reliability",
            "Rows are grouped by the model's confidence (across), and each group's share of right answers is "
            "drawn (up). Below the line, the model is too sure. The figure is the mean distance from the "
            "line.",
            plots=[
                plot
                for name in {**diagnoses, **calibrations}
                for plot in _reliability(name, diagnoses, calibrations)
            ],
        ),
    ]


def _confusion(task: str, entries: Sequence[Sequence[Any]]) -> list[Table]:
    """With many classes, the matrix has those that are confused most, and a list has the commonest
    confusions."""
    counts = Counter({(truth, answer): count for truth, answer, count in entries})
    totals, confused = Counter[str](), Counter[str]()
    for (truth, answer), count in counts.items():
        totals[truth] += count
        confused.update({truth: count, answer: count} if truth != answer else {truth: 0})
    shown = sorted(label for label, _ in confused.most_common(_MOST_CLASSES))
    has_more, rows = len(shown) < len(confused), []
    numbered = sum(map(len, shown)) > _LONGEST_HEADER
    columns = [str(place) for place in range(1, len(shown) + 1)] if numbered else shown
    for truth, column in zip(shown, columns, strict=True):
        answers = [counts[truth, answer] for answer in shown]
        answers += [totals[truth] - sum(answers)] * has_more
        rows.append((f"{column}. {truth}" if numbered else truth, shaded_counts(answers, zero="")))
    if not has_more:
        return [Table(["True class", *columns], rows, title=task)]
    mistaken = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]][:_MOST_PAIRS]
    listed = [
        (truth, [Cell(answer, words=True), Cell(f"{count:,}"), Cell(number(count / totals[truth], ".0%"))])
        for (truth, answer), count in mistaken
    ]
    return [
        Table(
            ["True class", *columns, "Others"],
            rows,
            title=f"{task}: the {len(shown)} most confused of {len(confused):,} classes",
        ),
        Table(
            ["True class", "Answer", "Rows", "Of the true class"],
            listed,
            title=f"{task}: the commonest confusions",
        ),
    ]


def _mistakes(task: str, mistakes: Sequence[Mapping[str, Any]]) -> Table:
    keys = [key for key, value in mistakes[0].items() if key not in ("place", "id") and value is not None]
    rows = [
        (row.get("place") or row.get("id") or str(rank), [_cell(row[key]) for key in keys])
        for rank, row in enumerate(mistakes, 1)
    ]
    return Table(["Row", *(key[:1].upper() + key[1:] for key in keys)], rows, title=task, folded=True)


def _cell(value: Any) -> Cell:
    if isinstance(value, float):
        return Cell(number(value, ".4g"))
    if isinstance(value, list):
        value = "; ".join(_entity(item) if isinstance(item, dict) else item for item in value)
    text = value or "(none)"
    return Cell(text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…", words=True)


def _entity(entity: Mapping[str, Any]) -> str:
    return ("{label}: {text}" if "text" in entity else "{label} at {start} to {end}").format(**entity)


def _scatter(task: str, points: np.ndarray) -> Plot:
    return against_the_diagonal(task, f"MAE {np.abs(np.diff(points)).mean():.3g}", points, joined=False)


def _reliability(task: str, diagnoses: ByTask, calibrations: ByTask) -> list[Plot]:
    raw, fitted = diagnoses.get(task, {}), calibrations.get(task, {}).get("figures", {})
    curves = {task: (raw["reliability"], raw["calibration_error"])} if "reliability" in raw else {}
    if "reliability" in fitted:
        curves[f"{task}, calibrated"] = fitted["reliability"], fitted["calibration_error"]["after"]
    return [
        against_the_diagonal(title, f"{error:.3f}", np.array(groups)[:, :2], joined=True, span=(0, 1))
        for title, (groups, error) in curves.items()
    ]
