"""Results as tables, which the terminal and the report both show. Every string here is plain text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wcacl_fast.terms import ERRORS

Results = Mapping[str, Any]


@dataclass(frozen=True)
class Cell:
    text: str
    bar: float | None = None  # its length, 0 to 1
    heat: float | None = None  # its shade, 0 to 1
    strong: bool = False
    words: bool = False  # set as prose, not as a number
    runs: Sequence[str] = ()  # relative folders whose reports it links to


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]  # the first heads the rows' names
    rows: Sequence[tuple[str, Sequence[Cell]]]
    totals: Sequence[tuple[str, Sequence[Cell]]] = ()
    title: str = ""
    folded: bool = False


Value = Cell | str | float | None
Record = Mapping[str, Value]  # a row's values, by their columns

MISSING = Cell("–")


def number(value: float | None, spec: str = ",.1f", std: float | None = None) -> str:
    if value is None:
        return MISSING.text
    return format(value, spec) + ("" if std is None else f" ± {std:{spec}}")


def cell(value: Value) -> Cell:
    if isinstance(value, int | float):
        return Cell(f"{value:,}" if isinstance(value, int) else number(value))
    return MISSING if value is None else Cell(value) if isinstance(value, str) else value


def score(value: float | None, std: float | None = None, spec: str = ",.1f") -> Cell:
    """Correlations can be negative, and then have no bar."""
    return Cell(number(value, spec, std), bar=min(max(value or 0, 0) / 100, 1))


def tabulate(corner: str, entries: Results, record: Callable[[Results], Record], **layout: Any) -> Table:
    """Builds a row from the record of each named entry. A column in which all values are None is left out."""
    named = [(name, record(entry)) for name, entry in entries.items()]
    columns = [key for key in (named[0][1] if named else ()) if any(row[key] is not None for _, row in named)]
    rows = [(name, [cell(row[column]) for column in columns]) for name, row in named]
    return Table([corner, *columns], rows, **layout)


def score_table(scores: Results, brief: bool = False) -> Table:
    """Lists one model's tasks. `brief` rounds the intervals and the shares, for a narrow terminal."""
    totals = [("Average", [score(scores["average"], scores.get("std"))]), ("Worst", [score(scores["worst"])])]
    return tabulate("Task", scores["tasks"], lambda task: _task_record(task, brief), totals=totals)


def _task_record(task: Results, brief: bool) -> Record:
    metrics, baselines, digits = task.get("metrics", {}), task.get("baselines", {}), int(not brief)
    # An error is in the labels' own unit, which may be tiny.
    spec, end_spec = (".4g", ".3g") if ERRORS & metrics.keys() else (",.1f", f".{digits}f")
    space = " " if brief else "\N{NO-BREAK SPACE}"

    def optional(values: Results, key: str, spec: str) -> str | None:
        return number(values[key], spec) if key in values else None

    figure = score(task["score"], task.get("std"), spec)
    if task.get("scored_on") == "training":
        figure = replace(figure, text=f"{figure.text} (training score)")
    return {
        "Score": figure,
        "95% interval": " to ".join(number(end, end_spec) for end in task.get("interval", ())) or None,
        "Constant answer": optional(baselines, "constant", spec),
        "TF-IDF": optional(baselines, "tfidf", spec),
        "Metrics": Cell(", ".join(key + space + number(metrics[key], spec) for key in metrics), words=True),
        "Rows scored": optional(task, "examples", ","),
        "Rows trained on": optional(task, "train_rows", ","),
        "Share of batches": optional(task, "share", f".{digits}%"),
        "Passes": optional(task, "passes", ",.2f"),
    }


def note_on_folds(results: Results) -> str:
    """Says which procedure the cross-validated scores are of, if there are any."""
    names = [name for name, task in results["tasks"].items() if task.get("scored_on") == "cross-validation"]
    if not names:
        return ""
    k = results.get("train", {}).get("folds")
    return (
        f"Cross-validated{f' in {k} folds' if k else ''}: {', '.join(names)}. Each row was answered by a "
        "model that was trained like the final one, from the same encoder, but without that row's fold. The "
        "final model has trained on every row."
    )


def earlier_table(results: Results) -> Table:
    changes = results.get("earlier", {})
    return tabulate("Task", changes, lambda task: {when.title(): score(task[when]) for when in task})


def teacher_table(results: Results) -> Table:
    def record(name: str, teacher: Results) -> Record:
        figure, speeds = score(teacher["score"]), teacher["rows_per_second"]
        if teacher["scored_on"] != "dev" and teacher["score"] is not None:
            figure = replace(figure, text=f"{figure.text} ({teacher['scored_on']})")
        tested = results.get("test", {}).get("tasks", {}).get(name, {}).get("score")
        return {
            "Student": score(results["tasks"][name]["score"]),
            "Teacher": figure,
            "Student, test": tested,
            "Teacher, test": teacher.get("test"),
            "Same answers": f"{teacher['agreement']:.1f}%" if "agreement" in teacher else None,
            "Rows a second": f"{speeds['student']:,.0f} against {speeds['teacher']:,.0f}",
        }

    tasks = results.get("teacher", {}).get("tasks", {})
    return tabulate("Task", {name: record(name, task) for name, task in tasks.items()}, lambda row: row)


def note_on_teacher(results: Results) -> str:
    unscored = [name for name, task in results["tasks"].items() if task["score"] is None]
    if not ("teacher" in results and unscored):
        return ""
    return (
        f"The teacher has trained on every labelled row of {', '.join(unscored)}, and its answers give them "
        "away. Score the student on new rows, with `wcacl evaluate --data`."
    )


def strategy_record(row: Results) -> Record:
    return {
        "Average": score(row["average"], row.get("std")),
        "Worst task": number(row["worst"], std=row.get("worst_std")),
        "Verdict": Cell(row["verdict"], words=True, strong=row["verdict"] == "best"),
        "p": number(row.get("p_value"), ".2g"),
        "Seeds": row.get("seeds"),
        "Steps": row.get("steps"),
        "Seconds": number(row.get("seconds")),
    }


def side_by_side(systems: Mapping[str, Results], title: str = "") -> Table:
    """Sets tasks down and systems across, with the highest of each row in bold."""

    def row(entries: list[Results], key: str) -> list[Cell]:
        pairs = [(entry.get(key), entry.get("std")) for entry in entries]
        known = [value for value, _ in pairs if value is not None]
        best = [max(known)] if known and len(entries) > 1 else []
        return [Cell(number(value, std=std), strong=value in best) for value, std in pairs]

    by_system = [system["tasks"] for system in systems.values()]
    names = dict.fromkeys(name for tasks in by_system for name in tasks)
    rows = [(name, row([tasks.get(name, {}) for tasks in by_system], "score")) for name in names]
    return Table(["Task", *systems], rows, [("Average", row(list(systems.values()), "average"))], title)
