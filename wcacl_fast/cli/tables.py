"""Results as tables on standard output."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from wcacl_fast.cli.text import printable, shorten
from wcacl_fast.config.tasks import ERRORS

Results = Mapping[str, Any]

_LABELS_SHOWN = 6
_SCORE_COLUMNS = "score", "95% interval", "constant", "tfidf", "examples", "share", "metrics"


def scores(results: Results) -> None:
    """A column that no task has is left out."""
    cells = {name: _task_cells(task) for name, task in results["tasks"].items()}
    cells |= {key: {"score": results[key]} for key in ("average", "worst")}
    header = [column for column in _SCORE_COLUMNS if any(column in row for row in cells.values())]
    rows = [(name, *(row.get(column, "") for column in header)) for name, row in cells.items()]
    print_table(("task", *header), rows, left=("metrics",))
    if "chosen_on" in results and "systems" not in results:
        print("These rows also chose the step that was kept, which flatters their scores.")
    if "earlier" in results:
        print("\nThe earlier run's tasks, on their dev rows:")
        print_table(
            ("task", "before", "after"), [(name, *own.values()) for name, own in results["earlier"].items()]
        )
    if "test" in results:
        print("\nOn the test files:")
        scores(results["test"])


def _task_cells(task: Results) -> dict[str, object]:
    cells = {"score": task["score"], "examples": task["examples"], "metrics": _pairs(task["metrics"])}
    if ERRORS & task["metrics"].keys():  # in the labels' own unit, which may be tiny
        metrics = {name: f"{value:.4g}" for name, value in task["metrics"].items()}
        cells |= {"score": f"{task['score']:.4g}", "metrics": _pairs(metrics)}
    if "interval" in task:
        cells["95% interval"] = " to ".join(
            format(end, ".3g" if ERRORS & task["metrics"].keys() else ".0f") for end in task["interval"]
        )
    if "share" in task:
        cells["share"] = f"{task['share']:.0%}"
    return cells | task.get("baselines", {})


def transfer(results: Results) -> None:
    settings = results["settings"]
    rows = [
        (name, *(_spread(setting["tasks"][name], "score") for setting in settings.values()))
        for name in next(iter(settings.values()))["tasks"]
    ]
    rows.append(("average", *(_spread(setting, "average") for setting in settings.values())))
    print_table(("task", *map(_fraction, settings)), rows)


def experts(results: Results) -> None:
    names, gate = list(results["tasks"]), results["gate"]
    rows: list[Sequence[object]] = [
        (
            system,
            *(row["tasks"][name]["score"] for name in names),
            row["average"],
            "" if system == "base" else "{mean:+.1f} ({low:+.1f} to {high:+.1f})".format(**row["gain"]),
        )
        for system, row in results["systems"].items()
    ]
    rows.append(("gate accuracy", *gate["accuracy"].values(), results["gate_accuracy"], ""))
    print_table(("system", *names, "average", f"{results['gain_measure']} over base (95%)"), rows)
    flag = (
        "THE REPORTED ROWS, which flatters them"
        if results["chosen_on"] == "dev"
        else "held-out training rows"
    )
    print(f"Temperature {gate['temperature']:.3g}. Choices were made on {flag}.")


def comparison(results: Results) -> None:
    strategies = results["strategies"]
    fractions = list(strategies[results["best"]].get("transfer", ()))
    rows = [
        (
            name,
            _spread(row, "average"),
            _spread(row, "worst", "worst_std"),
            *(_spread(row["transfer"][key], "average") for key in fractions),
            *(row[key] for key in ("seeds", "steps", "seconds", "verdict")),
        )
        for name, row in strategies.items()
    ]
    header = (
        "strategy",
        "average",
        "worst task",
        *map(_fraction, fractions),
        "seeds",
        "steps",
        "seconds",
        "verdict",
    )
    print_table(header, rows, left=("verdict",))


def data(results: Results) -> None:
    header = "task", "train", "dev", "skipped", "mean tokens", "most tokens", "truncated", "labels in train"
    keys = "train", "dev", "skipped", "mean_length", "max_length", "truncated"
    rows = [
        (name, *(task[key] for key in keys), _pairs(task["labels"], _LABELS_SHOWN))
        for name, task in results["tasks"].items()
    ]
    print_table(header, rows, left=header[-1:])
    for name, task in results["tasks"].items():
        print(printable(f"A row of {name}, as it was understood:"))
        for key, value in task["example"].items():
            print(printable(f"  {key}: {shorten(json.dumps(value, ensure_ascii=False))}"))


def calibrations(results: Results) -> None:
    rows = [(name, *_calibration_cells(own)) for name, own in results["tasks"].items()]
    header = (
        "task",
        "rows",
        "temperature",
        "thresholds",
        "calibration error",
        "score",
        "sure",
        "right when sure",
    )
    print_table(header, rows)
    print(
        "Figures are cross-validated. An arrow leads from the uncalibrated one."
        if rows
        else "The run is uncalibrated."
    )


def _calibration_cells(own: Results) -> list[object]:
    figures = own["figures"]

    def change(key: str, spec: str) -> str:
        return f"{figures[key]['before']:{spec}} -> {figures[key]['after']:{spec}}" if key in figures else ""

    shares = (figures.get("sure", {}).get(key) for key in ("share", "precision"))
    return [
        figures["rows"],
        f"{own['temperature']:.2f}",
        len(own["thresholds"]) + bool(own["no_answer_threshold"]),
        change("calibration_error", ".3f"),
        change("score", ".1f"),
        *("" if share is None else f"{share:.1%}" for share in shares),
    ]


def export(results: Results) -> None:
    if quantised := results.get("quantised"):
        rows = [
            (name, own["fp32"], own["int8"], f"{own['int8'] - own['fp32']:+.1f}")
            for name, own in quantised.items()
        ]
        print_table(("task", "fp32", "int8", "change"), rows)
    print(results["export"])


def guesses(results: Results) -> None:
    header = "name", "kind", "text", "label", "train", "dev", "test"
    rows = [[_joined(task.get(key, "")) for key in header] for task in results["tasks"]]
    print_table(("task", *header[1:]), rows, left=header)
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


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[str] = ()) -> None:
    """The first column, and those named in `left`, hold words; the others hold figures."""
    columns = [
        Column(
            Text(printable(name)), justify="left" if name in (header[0], *left) else "right", overflow="fold"
        )
        for name in header
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # a row stays on one line of a file
    console.print(table)


def _joined(value: object) -> str:
    return " + ".join(map(str, value)) if isinstance(value, list) else str(value)


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"
    return printable(str(value))


def _spread(values: Results, key: str, std_key: str = "std") -> str:
    return _cell(values[key]) + ("" if values[std_key] is None else f" ± {values[std_key]:.1f}")


def _fraction(key: str) -> str:
    return f"{100 * float(key):g}% of rows" if float(key) else "zero-shot"


def _pairs(values: Mapping[str, object], limit: int | None = None) -> str:
    shown = [f"{name} {_cell(value)}" for name, value in values.items()][:limit]
    return ", ".join(shown) + (f" and {len(values) - len(shown):,} more" if len(shown) < len(values) else "")
