"""The page of one training run or meta-run."""

import numpy as np

from wcacl_fast.workflows.report.blocks import Page, Section, heat_map
from wcacl_fast.workflows.report.diagnosis import ByTask, diagnosis_sections
from wcacl_fast.workflows.report.history import History
from wcacl_fast.workflows.report.plots import overlaid, plots
from wcacl_fast.workflows.tables import (
    Cell,
    Record,
    Results,
    Table,
    earlier_table,
    note_on_folds,
    note_on_teacher,
    number,
    score,
    score_table,
    tabulate,
    teacher_table,
)

_COSTS = {
    "steps": ("Steps", ","),
    "examples": ("Examples trained on", ","),
    "tokens": ("Tokens trained on", ","),
    "scored_tokens": ("Tokens scored for the sampler", ","),
    "seconds": ("Seconds of training", ",.1f"),
    "startup_seconds": ("Seconds of start-up", ",.1f"),
}


def run_page(results: Results, history: History, diagnoses: ByTask, calibrations: ByTask) -> Page:
    train, test, is_meta = results.get("train", {}), results.get("test"), history.has("inner_steps")
    rows = results.get("scored_on", "dev").capitalize()
    headlines = {f"{rows} average": number(results["average"]), "Worst task": number(results["worst"])}
    if test:
        headlines["Test average"] = number(test["average"])
    if "steps" in train:
        headlines["Meta-steps" if is_meta else "Steps"] = number(train["steps"], ",")
    kept = note_on_folds(results)
    if "best_step" in train:
        headlines["Step kept"] = number(train["best_step"], ",")
        kept = f"Of the model that was kept, from step {train['best_step']:,}. It was chosen on these rows."
    if any("chose_thresholds" in task for task in results["tasks"].values()):
        kept = f"{kept} Where these rows chose a task's thresholds, its score is cross-validated.".strip()
    if train.get("tokens") and train.get("seconds"):
        headlines["Tokens a second"] = number(train["tokens"] / train["seconds"], ",.0f")
    sections = [
        Section(f"{rows} scores", kept, [score_table(results)]),
        Section("Test scores", "Scored once, at the end.", [score_table(test)] if test else []),
        Section(
            "Earlier tasks",
            "The tasks of the run that this one started from, on their dev rows.",
            [earlier_table(results)],
        ),
        Section("Beside its teacher", note_on_teacher(results), [teacher_table(results)]),
        *diagnosis_sections(diagnoses, calibrations),
        _mix(results, history),
        *_curves(history, is_meta, rows),
        class_section(f"{rows} scores per class", results),
        class_section("Test scores per class", test or {"tasks": {}}),
        cost_section(train),
    ]
    warnings = [warning for task in results["tasks"].values() for warning in task.get("warnings", ())]
    return Page("Meta-run" if is_meta else "Training run", headlines, sections, warnings)


def _mix(results: Results, history: History) -> Section:
    epochs, tables = history.batches_per_epoch(), []
    if epochs:
        columns, batches = ["Epoch", *epochs], np.stack(list(epochs.values()), axis=1)  # [tasks, epochs]
        shares = dict(zip(history.tasks, (batches / batches.sum(axis=0)).tolist(), strict=True))
        tables.append(heat_map(columns, shares, ".1%", "Share of batches"))
        passes = {
            name: (task["passes"] * by_epoch / max(by_epoch.sum(), 1)).tolist()
            for (name, task), by_epoch in zip(results["tasks"].items(), batches, strict=True)
            if "passes" in task
        }
        if passes:
            tables.append(heat_map(columns, passes, ",.2f", "Passes over the task's data"))
    note = "Proportional sampling makes equal passes. Epochs are cut at the log's lines."
    return Section("Task mix per epoch", note, tables)


def _curves(history: History, is_meta: bool, rows: str) -> list[Section]:
    last, step = history.last_step, "meta-step" if is_meta else "step"
    overall = {f"{rows} average": history.dev("average"), f"Worst {rows.lower()} score": history.dev("worst")}
    overall |= {
        title: history.of_run(key)
        for key, title in [
            ("loss", "Training loss"),
            ("lr", "Learning rate"),
            ("beta", "Outer step size β"),
            ("inner_steps", "Inner steps K"),
        ]
    }
    return [
        Section(
            "Training loss",
            f"By {step}: all tasks on one scale, then each on its own. A task has a loss only when it is "
            "trained on.",
            plots=overlaid(history.losses(), last, "All tasks") + plots(history.losses(), last),
        ),
        Section(
            f"{rows} scores by {step}",
            "Each task on its own scale.",
            plots=plots(history.dev_of_tasks(), last),
        ),
        Section(
            "Task distribution p(T)" if is_meta else "Sampling policy",
            f"Each task's chance of being drawn, in percent, by {step}. Under a curriculum this is the "
            "bandit's policy, which fills the queues.",
            plots=plots(history.of_tasks("policy", unit=0.01), last, one_scale=True),
        ),
        Section(
            "Queues",
            f"Batches that wait to be trained on, by {step}.",
            plots=plots(history.of_tasks("queue"), last, one_scale=True) if history.has("queue") else [],
        ),
        Section("The whole run", f"By {step}.", plots=plots(overall, last)),
    ]


def cost_section(train: Results, note: str = "") -> Section:
    rows = [(name, [Cell(number(train[key], spec))]) for key, (name, spec) in _COSTS.items() if key in train]
    if seconds := train.get("seconds"):
        rows += [
            (f"{key.title()} a second", [Cell(number(train[key] / seconds, ",.1f"))])
            for key in ("examples", "tokens")
            if key in train
        ]
    return Section("Speed", note, [Table([], rows)])


def class_section(title: str, scores: Results) -> Section:
    def record(label: Results) -> Record:
        rates = {key.title(): number(label[key]) for key in ("precision", "recall")}
        return {"F1": score(label["f1"]), **rates, "Examples": label["examples"]}

    classes = {name: task["classes"] for name, task in scores["tasks"].items() if task.get("classes")}
    tables = [tabulate("Class", labels, record, title=name, folded=True) for name, labels in classes.items()]
    return Section(title, tables=tables)
