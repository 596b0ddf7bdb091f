"""The pages of the commands that make several runs: experts, comparisons and transfer."""

from collections.abc import Mapping, Sequence

import numpy as np

from wcacl_fast.workflows.report.blocks import Page, Plot, Section, heat_map, shaded_counts
from wcacl_fast.workflows.report.history import History
from wcacl_fast.workflows.report.plots import Curve, overlaid
from wcacl_fast.workflows.report.run import class_section, cost_section
from wcacl_fast.workflows.tables import (
    Cell,
    Record,
    Results,
    Table,
    number,
    score,
    score_table,
    side_by_side,
    strategy_record,
    tabulate,
)

_FLATTERED = (
    "The experts and the gate were chosen on the dev rows that are reported here, which flatters these "
    'scores. Set experts.choose_on = "held-out" for a fair figure.'
)


def experts_page(results: Results) -> Page:
    systems, gate = results["systems"], results["gate"]
    headlines = {
        "Soft blend's average": number(results["average"]),
        "Worst task": number(results["worst"]),
        "Gate accuracy": number(results["gate_accuracy"]),
        "Chosen on": f"{results['chosen_on']} rows",
    }
    sections = [
        Section(
            "Systems",
            f"The gain is in {results['gain_measure']} over the base model, with a 95% bootstrap interval. "
            "It is bold where the interval excludes zero.",
            [tabulate("System", systems, _system_record)],
        ),
        Section("Scores per task", "The highest of each row is bold.", [side_by_side(systems)]),
        Section(
            "Test scores",
            "Scored once, at the end.",
            [side_by_side(results["test_systems"])] if "test_systems" in results else [],
        ),
        Section("The soft blend", tables=[score_table(results)]),
        Section(
            "The gate",
            "Dev rows by their true task (down) and the gate's choice (across), shaded by their share of the "
            f"true task. The soft blend's temperature is {number(gate.get('temperature'), '.3g')}.",
            [_confusion(gate)],
            _gate_curves(gate),
        ),
        class_section("The soft blend per class", results),
        cost_section(results.get("train", {}), "Of all experts' runs together."),
    ]
    return Page("Experts", headlines, sections, [_FLATTERED] if results["chosen_on"] == "dev" else [])


def _gate_curves(gate: Results) -> list[Plot]:
    if not (history := gate.get("history")):
        return []
    steps = np.array([line["step"] for line in history])
    curves = {
        name: (steps, np.array([line["accuracy"][name] for line in history])) for name in gate["accuracy"]
    }
    return overlaid(curves, history[-1]["step"], "Its accuracy by step, on the rows that chose it")


def _system_record(system: Results) -> Record:
    gain = system.get("gain")
    return {
        "Average": score(system["average"]),
        "Worst": number(system["worst"]),
        "Gain": gain and Cell(f"{gain['mean']:+.1f}", strong=not gain["low"] <= 0 <= gain["high"]),
        "Interval": gain and f"{gain['low']:+.1f} to {gain['high']:+.1f}",
        "Run": Cell("", words=True, runs=[system["run"]] if "run" in system else []),
    }


def _confusion(gate: Results) -> Table:
    names, rows = list(gate["confusion"]), []
    for name, chosen in gate["confusion"].items():
        counts = shaded_counts([chosen.get(other, 0) for other in names])
        rows.append((name, [*counts, Cell(number(gate["accuracy"][name]))]))
    return Table(["True task", *names, "Accuracy"], rows)


def comparison_page(results: Results, histories: Mapping[str, Sequence[History]]) -> Page:
    strategies = results["strategies"]
    best = strategies[results["best"]]
    headlines = {
        "Highest average": results["best"],
        "Its average": number(best["average"], std=best.get("std")),
        "Its worst task": number(best["worst"], std=best.get("worst_std")),
    }
    warnings = []
    if close := [name for name, row in strategies.items() if row["verdict"] == "within noise"]:
        warnings.append(f"The lead of {results['best']} is within the noise over: {', '.join(close)}.")
    if any(row["verdict"] == "one seed" for row in strategies.values()):
        warnings.append("One seed cannot tell a difference from noise. Add --seeds 3 --resume.")
    shares = {
        task: [row["tasks"].get(task, {}).get("share") for row in strategies.values()]
        for task in best["tasks"]
    }
    transfers = {name: row["transfer"] for name, row in strategies.items() if "transfer" in row}
    fractions = dict.fromkeys(fraction for by_fraction in transfers.values() for fraction in by_fraction)
    runs = [(name, [Cell("", words=True, runs=row.get("runs", []))]) for name, row in strategies.items()]
    sections = [
        Section(
            "Strategies",
            "Mean ± standard deviation over seeds. The verdict compares each average with the highest, by "
            "Welch's t-test with Bonferroni's correction for all pairs of rows.",
            [tabulate("Strategy", strategies, strategy_record)],
        ),
        Section("Scores per task", "The highest of each row is bold.", [side_by_side(strategies)]),
        *_curve_sections(histories),
        Section("Share of batches", tables=[heat_map(["Task", *strategies], shares, ".1%")]),
        Section(
            "Transfer",
            "Scores on new data sets, after training on a part of their rows.",
            [
                side_by_side({name: row[key] for name, row in transfers.items() if key in row}, _shots(key))
                for key in fractions
            ],
        ),
        Section("Runs", tables=[Table([], runs)]),
    ]
    return Page("Comparison", headlines, sections, warnings)


def _curve_sections(histories: Mapping[str, Sequence[History]]) -> list[Section]:
    last = max((history.last_step for seeds in histories.values() for history in seeds), default=0)
    averages = {name: _mean([history.dev("average") for history in runs]) for name, runs in histories.items()}
    losses = [plot for name, seeds in histories.items() for plot in overlaid(seeds[0].losses(), last, name)]
    return [
        Section("Dev average by step", "The mean over seeds.", plots=overlaid(averages, last, "All rows")),
        Section(
            "Training loss by step", "Of each row's first seed, with all tasks on one scale.", plots=losses
        ),
    ]


def _mean(curves: Sequence[Curve]) -> Curve:
    """As far as the shortest goes."""
    length = min(len(steps) for steps, _ in curves)
    return curves[0][0][:length], np.mean([values[:length] for _, values in curves], axis=0)


def transfer_page(results: Results) -> Page:
    settings = {_shots(fraction): scores for fraction, scores in results["settings"].items()}
    headlines = {name: number(scores["average"], std=scores.get("std")) for name, scores in settings.items()}
    note = "Mean ± standard deviation over repeats, each on another sample of rows. The highest is bold."
    sections = [Section("Scores per task", note, [side_by_side(settings)])]
    sections += [Section(name, tables=[score_table(scores)]) for name, scores in settings.items()]
    return Page("Transfer", headlines, sections)


def _shots(fraction: str) -> str:
    return f"{100 * float(fraction):g}% of the rows" if float(fraction) else "Zero-shot"
