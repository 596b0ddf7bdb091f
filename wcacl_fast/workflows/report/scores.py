"""The tables of one model's scores."""

from collections.abc import Mapping
from typing import Any

from wcacl_fast.workflows.report.blocks import Cell, Section, Table, number, score

Scores = Mapping[str, Any]  # "tasks", "average" and "worst"

_BASELINES = {"constant": "Constant answer", "tfidf": "TF-IDF"}
_COUNTS = {
    "examples": ("Rows scored", ","),
    "train_rows": ("Rows trained on", ","),
    "share": ("Share of batches", ".1%"),
    "passes": ("Passes", ",.2f"),
}


def score_table(scores: Scores, title: str = "") -> Table:
    tasks = scores["tasks"]
    counts = {key: count for key, count in _COUNTS.items() if any(key in task for task in tasks.values())}
    appraisals = {name: _appraisal(task) for name, task in tasks.items()}
    beside = list(dict.fromkeys(column for own in appraisals.values() for column in own))
    rows = [
        (
            name,
            [
                score(task["score"], task.get("std")),
                *(Cell(appraisals[name].get(column, number(None))) for column in beside),
                Cell(_metrics(task), words=True),
                *(Cell(number(task.get(key), spec)) for key, (_, spec) in counts.items()),
            ],
        )
        for name, task in tasks.items()
    ]
    totals = [("Average", [score(scores["average"], scores.get("std"))]), ("Worst", [score(scores["worst"])])]
    return Table(
        ["Task", "Score", *beside, "Metrics", *(head for head, _ in counts.values())], rows, totals, title
    )


def _appraisal(task: Mapping[str, Any]) -> dict[str, str]:
    interval = {"95% interval": " to ".join(map(number, task["interval"]))} if "interval" in task else {}
    return interval | {_BASELINES[name]: number(value) for name, value in task.get("baselines", {}).items()}


def _metrics(task: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}\u00a0{number(value)}" for name, value in task.get("metrics", {}).items())


def class_section(title: str, scores: Scores) -> Section:
    tables = [
        Table(
            ["Class", "F1", "Precision", "Recall", "Examples"],
            [(label, _class_cells(own)) for label, own in task["classes"].items()],
            title=name,
            folded=True,
        )
        for name, task in scores["tasks"].items()
        if task.get("classes")
    ]
    return Section(title, tables=tables)


def _class_cells(own: Mapping[str, float]) -> list[Cell]:
    rates = [Cell(number(own[key])) for key in ("precision", "recall")]
    return [score(own["f1"]), *rates, Cell(number(own["examples"], ","))]


def side_by_side(systems: Mapping[str, Scores], title: str = "") -> Table:
    """Tasks down and systems across, with the highest of each row in bold."""

    def row(values: list[tuple[float | None, float | None]]) -> list[Cell]:
        best = max((value for value, _ in values if value is not None), default=None)
        return [
            Cell(number(value, std=std), strong=len(values) > 1 and value is not None and value == best)
            for value, std in values
        ]

    names = dict.fromkeys(name for system in systems.values() for name in system["tasks"])
    tasks = {name: [system["tasks"].get(name, {}) for system in systems.values()] for name in names}
    rows = [
        (name, row([(task.get("score"), task.get("std")) for task in own])) for name, own in tasks.items()
    ]
    averages = row([(system.get("average"), system.get("std")) for system in systems.values()])
    return Table(["Task", *systems], rows, [("Average", averages)], title)
