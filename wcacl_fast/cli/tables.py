"""Results as tables on standard output."""

import json
import shlex
from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from wcacl_fast.terms import ERRORS
from wcacl_fast.text import printable, shorten
from wcacl_fast.workflows import tables
from wcacl_fast.workflows.tables import MISSING, Cell, Record, Results, Table, cell, number, tabulate

_LABELS_SHOWN, _CLASSES_SHOWN = 6, 200
_CHANGES = "{changed:,} of {0:,} answers changed: {better:,} for the better, and {worse:,} for the worse."
_SCORE_HEADINGS = {  # the report's columns that a terminal has room for, under shorter names
    "Task": "task",
    "Score": "score",
    "95% interval": "95% interval",
    "Constant answer": "constant",
    "TF-IDF": "tfidf",
    "Rows scored": "examples",
    "Share of batches": "share",
    "Metrics": "metrics",
}


def scores(results: Results) -> None:
    _print(tables.score_table(results, brief=True), _SCORE_HEADINGS)
    if note := tables.note_on_folds(results):
        print(printable(note))
    if chose := [name for name, task in results["tasks"].items() if "chose_thresholds" in task]:
        print(printable(f"Cross-validated, since these rows chose the thresholds: {', '.join(chose)}."))
    if "chosen_on" in results and "systems" not in results:
        print("These rows also chose the step that was kept, which flatters their scores.")
    if results.get("earlier"):
        print("\nThe earlier run's tasks, on their dev rows:")
        _print(tables.earlier_table(results), _lowered("Task", "Before", "After"))
    if "test" in results:
        print("\nOn the test files:")
        scores(results["test"])
    if "teacher" in results:
        print("\nBeside its teacher:")
        _print(table := tables.teacher_table(results), _lowered(*table.columns))
        if note := tables.note_on_teacher(results):
            print(printable(note))


def evaluation(results: Results) -> None:
    scores(results)
    for name, task in results["tasks"].items():
        if sure := task.get("sure"):
            right = "" if sure["precision"] is None else f", and {sure['precision']:.1f}% of those are right"
            print("\n" + printable(f"{name}: {sure['share']:.1f}% of the answers are sure{right}."))
        if other := task.get("against"):
            print("\n" + printable(f"{name}: {_standing(task, other)}"))
            print(_CHANGES.format(task["examples"], **other))
        if classes := task.get("classes"):
            print()
            _print_classes(name, classes, other.get("classes", {}) if other else {})
        for column, values in task.get("by", {}).items():
            print()
            _print(
                tabulate(
                    f"{name} by {column}",
                    {key or "(empty)": row for key, row in values.items()},
                    _value_record,
                )
            )
    if judged := results.get("requirements"):
        print()
        _print(Table(("requirement", "figure", "value", "met"), list(map(_verdict_row, judged))))


def _standing(task: Results, other: Results) -> str:
    (low, high), spec = other["interval"], _spec_of(task)
    verdict = "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"
    return (
        f"it is {verdict} {other['run']}, which scores {other['score']:{spec}} on the same rows. The "
        f"difference is {_gain(other, spec)}."
    )


def _print_classes(task: str, classes: Results, before: Results) -> None:
    shown = (
        classes if len(classes) <= _CLASSES_SHOWN else sorted(classes, key=lambda label: classes[label]["f1"])
    )
    rows = {
        label: classes[label]
        | {f"{key} before": before.get(label, {}).get(key) for key in ("precision", "recall", "f1")}
        for label in list(shown)[:_CLASSES_SHOWN]
    }
    _print(tabulate(task, rows, dict))
    if len(classes) > len(rows):
        print(f"These have the lowest F1 of {len(classes):,} classes. --json has them all.")


def _value_record(row: Results) -> Record:
    spec, other = _spec_of(row), row.get("against")
    return {
        "score": number(row["score"], spec),
        "95% interval": " to ".join(number(end, spec) for end in row["interval"]),
        "examples": row["examples"],
        "before": other and number(other["score"], spec),
        "difference": other and _gain(other, spec),
    }


def _gain(other: Results, spec: str) -> str:
    return "{0:+{spec}} ({1:+{spec}} to {2:+{spec}})".format(
        other["difference"], *other["interval"], spec=spec
    )


def _spec_of(scores: Results) -> str:
    return ".4g" if ERRORS & scores["metrics"].keys() else ".1f"


def _verdict_row(verdict: Results) -> tuple[str, list[Cell]]:
    value = "no score" if verdict["value"] is None else f"{verdict['value']:g}"
    return verdict["requirement"], [
        Cell(verdict["figure"], words=True),
        Cell(value),
        Cell("yes" if verdict["met"] else "NO"),
    ]


def transfer(results: Results) -> None:
    table = tables.side_by_side({_fraction(key): setting for key, setting in results["settings"].items()})
    _print(table, _lowered(*table.columns))


def experts(results: Results) -> None:
    names, gate, rows = list(results["tasks"]), results["gate"], []
    for system, row in results["systems"].items():
        gain = "" if system == "base" else "{mean:+.1f} ({low:+.1f} to {high:+.1f})".format(**row["gain"])
        rows.append((system, [*(row["tasks"][name]["score"] for name in names), row["average"], gain]))
    rows.append(("gate accuracy", [*gate["accuracy"].values(), results["gate_accuracy"]]))
    columns = "system", *names, "average", f"{results['gain_measure']} over base (95%)"
    _print(Table(columns, [(name, list(map(cell, values))) for name, values in rows]))
    flattered = results["chosen_on"] == "dev"
    chosen_on = "THE REPORTED ROWS, which flatters them" if flattered else "held-out training rows"
    print(f"Temperature {gate['temperature']:.3g}. Choices were made on {chosen_on}.")


def comparison(results: Results) -> None:
    def transfers(row: Results) -> Record:
        settings = row.get("transfer", {}).items()
        return {_fraction(key): number(setting["average"], std=setting["std"]) for key, setting in settings}

    rows = results["strategies"]
    table = tabulate("Strategy", rows, lambda row: {**tables.strategy_record(row), **transfers(row)})
    first = "Strategy", "Average", "Worst task", *transfers(rows[results["best"]])
    _print(table, _lowered(*first, "Seeds", "Steps", "Seconds", "Verdict"))


def data(results: Results) -> None:
    _print(tabulate("task", results["tasks"], _data_record))
    for name, task in results["tasks"].items():
        if "folds" in task:
            print(printable(f"{name} is shown in one of {task['folds']} folds. In the end, all rows train."))
        print(printable(f"A row of {name}, as it was understood:"))
        for key, value in task["example"].items():
            print(printable(f"  {key}: {shorten(json.dumps(value, ensure_ascii=False))}"))


def _data_record(task: Results) -> Record:
    labels = [f"{label} {cell(count).text}" for label, count in task["labels"].items()]
    more = f" and {len(labels) - _LABELS_SHOWN:,} more" if len(labels) > _LABELS_SHOWN else ""
    return {key: task[key] for key in ("train", "dev", "skipped")} | {
        "mean tokens": task["mean_length"],
        "most tokens": task["max_length"],
        "truncated": task["truncated"],
        "labels in train": Cell(", ".join(labels[:_LABELS_SHOWN]) + more, words=True),
    }


def calibrations(results: Results) -> None:
    if results["tasks"]:
        _print(tabulate("task", results["tasks"], _calibration_record))
        print("Figures are cross-validated. An arrow leads from the uncalibrated one.")
    else:
        print("The run is uncalibrated.")


def _calibration_record(calibration: Results) -> Record:
    figures = calibration["figures"]
    sure = {key: f"{share:.1%}" for key, share in figures.get("sure", {}).items() if share is not None}

    def change(key: str, spec: str) -> str:
        return f"{figures[key]['before']:{spec}} -> {figures[key]['after']:{spec}}" if key in figures else ""

    return {
        "rows": figures["rows"],
        "temperature": f"{calibration['temperature']:.2f}",
        "map": "yes" if calibration.get("confidence_map") else None,
        "thresholds": len(calibration["thresholds"]) + bool(calibration["no_answer_threshold"]),
        "calibration error": change("calibration_error", ".3f"),
        "score": change("score", ".1f"),
        "sure": sure.get("share", ""),
        "right when sure": sure.get("precision", ""),
    }


def audit(results: Results) -> None:
    _print(tabulate("task", results["tasks"], dict))
    written(results)


def written(results: Results) -> None:
    print(printable(f"{results['rows']:,} row(s) are in {results['out']}"))


def export(results: Results) -> None:
    def record(task: Results) -> Record:
        change = None if task["fp32"] is None else f"{task['int8'] - task['fp32']:+.1f}"
        return {
            "fp32": task["fp32"],
            "int8": task["int8"],
            "change": change,
            "agreement": task.get("agreement"),
        }

    if quantised := results.get("quantised"):
        _print(tabulate("task", quantised, record))
    print(results["export"])


def guesses(results: Results) -> None:
    keys = "kind", "text", "label", "train", "dev", "test"
    rows = [(task["name"], [_joined(task.get(key, "")) for key in keys]) for task in results["tasks"]]
    _print(Table(("task", *keys), rows))
    for name, example in results["examples"].items():
        texts = " | ".join(repr(text if len(text) <= 80 else f"{text[:77]}...") for text in example["texts"])
        print(printable(f"The first row of {name!r}: {texts} -> {str(example['label'])[:200]}"))
    for note in results["notes"]:
        print(printable(note))
    print(printable(f"Next: wcacl train {shlex.quote(results['experiment'])}"))


def facts(results: Results) -> None:
    for key, value in results.items():
        text = ", ".join(value) if isinstance(value, list) else value
        if key.endswith("_bytes"):
            key, text = key.replace("cache_bytes", "cache_size").removesuffix("_bytes"), decimal(value)
        print(f"{key.replace('_', ' '):<21}{'none' if text in (None, '') else text}")


def checks(results: Results) -> None:
    """A line each, unwrapped, so that it can be pasted as it is."""
    for check in results["checks"]:
        print(f"{'ok' if check['ok'] else 'FAILED':<8}{check['name']:<11}{printable(check['detail'])}")


def _print(table: Table, headings: Mapping[str, str] | None = None) -> None:
    """`headings` picks and orders the columns, and renames them."""
    shown = list(enumerate(table.columns))
    if headings:
        shown = [(table.columns.index(key), name) for key, name in headings.items() if key in table.columns]
    named = [*table.rows, *((name.lower(), cells) for name, cells in table.totals)]
    rows = [dict(enumerate([Cell(name, words=True), *cells])) for name, cells in named]
    columns = [
        Column(Text(printable(name)), justify="left" if rows[0][place].words else "right", overflow="fold")
        for place, name in shown
    ]
    grid = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        values = (row.get(place, MISSING) for place, _ in shown)
        grid.add_row(*(Text("" if value is MISSING else printable(value.text)) for value in values))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # a row stays on one line of a file
    console.print(grid)


def _lowered(*columns: str) -> dict[str, str]:
    return {column: column.lower() for column in columns}


def _joined(value: object) -> Cell:
    return Cell(" + ".join(map(str, value)) if isinstance(value, list) else str(value), words=True)


def _fraction(key: str) -> str:
    return f"{100 * float(key):g}% of rows" if float(key) else "zero-shot"
