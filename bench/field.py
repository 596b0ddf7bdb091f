"""Small, real problems with nothing set, beside the usual alternatives: python -m bench.field data/field

The folder holds a folder for each problem, as docs/data.md describes. Each result goes to a log at once.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from time import perf_counter

import torch
import transformers
from safetensors import safe_open

from bench import learners
from bench.harness import add_to_log, print_table, read_log, use_our_malloc_settings, without_folders
from bench.problems import Problem, records, score
from wcacl_fast.config import TaskConfig
from wcacl_fast.tasks.language import survey

OURS, CHEAP = "wcacl-fast", ("ngrams", "frozen")
CONTENDERS = (OURS, *CHEAP, "setfit", "trainer")
ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_THIS_CHECKOUT = Path(__file__).resolve().parents[1]
_FOREIGN = 0.08  # of the training texts, from which the peers get the multilingual encoder

Entry = dict  # of the log


@contextmanager
def _timed(entry: Entry) -> Iterator[None]:
    """The CPU time is that of this process and its children."""
    started, used = perf_counter(), sum(os.times()[:4])
    yield
    entry["seconds"] = round(perf_counter() - started, 1)
    entry["cpu_seconds"] = round(sum(os.times()[:4]) - used, 1)


def _wcacl(checkout: Path, cache: Path, *arguments: object) -> None:
    """Python takes the package from the working folder before any that is installed."""
    command = [sys.executable, "-m", "wcacl_fast", *map(str, arguments)]
    subprocess.run(command, cwd=checkout, env=os.environ | {"WCACL_CACHE": str(cache)}, check=True)


def ours(folder: Path, out: Path, checkout: Path, overrides: Sequence[str]) -> Entry:
    """Gives the commands a user's view: no labels of test rows, and no tokens cached by an earlier run."""
    (problem, expected), entry = Problem.read(folder), {}
    tags = problem.kind == "tagging"
    experiment, run, rows, answered = (
        out / name for name in ("init.toml", "run", "new.jsonl", "answers.jsonl")
    )
    out.mkdir(parents=True)
    rows.write_text(
        "".join(json.dumps({"tokens": row} if tags else {"text": row[0]}) + "\n" for row in problem.test)
    )
    wcacl = partial(_wcacl, checkout, out / "cache")
    with _timed(entry):
        wcacl("init", folder / "train.jsonl", "--out", experiment)
        wcacl("train", experiment, "--out", run, *(f"--set={each}" for each in overrides))
        wcacl("predict", run, rows, "--out", answered)
    answers = [answer["tags" if tags else "prediction"] for answer in records(answered)]
    results = json.loads((run / "results.json").read_text())
    settings = tomllib.loads((run / "experiment.toml").read_text())
    (printed,), (task,) = results["tasks"].values(), settings["task"]
    metrics = task.get("metric") or list(printed["metrics"])
    with safe_open(run / "model" / "heads.safetensors", "np") as heads:
        names = heads.keys()
    return entry | {
        "score": score(problem.kind, expected, answers),
        "encoder": without_folders(settings["model"]["encoder"]),
        "steps": results["train"]["steps"],
        "ngrams": any(name.startswith("ngrams.") for name in names),
        "printed": printed["score"],
        "interval": printed["interval"],
        "printed_metrics": metrics,
        "test_by_printed_metrics": score(problem.kind, expected, answers, metrics),
    }


def peer(name: str, folder: Path, arguments: argparse.Namespace) -> Entry:
    learn, settings = {
        "ngrams": (learners.tfidf, {}),
        "frozen": (learners.frozen_embeddings, {}),
        "setfit": (learners.setfit, {"rate": arguments.setfit_rate}),
        "trainer": (learners.tuned_trainer, {"rates": arguments.trainer_rates, "batch_size": 16}),
    }[name]
    (problem, expected), entry = Problem.read(folder), dict(settings)
    problem = replace(problem, seed=arguments.seed, seconds=arguments.seconds)
    if name != "ngrams":
        problem = replace(
            problem, encoder=arguments.encoder or _suitable_encoder(task_of(folder, problem.kind))
        )
        entry["encoder"] = without_folders(problem.encoder)
    if settings:
        entry["loop_seconds"] = problem.seconds
    with _timed(entry):
        answers = problem.answers(learn(problem, **settings))
    return entry | {"score": score(problem.kind, expected, answers)}


def task_of(folder: Path, kind: str) -> TaskConfig:
    columns = {"text": "tokens", "label": "tags"} if kind == "tagging" else {}
    return TaskConfig(name=folder.name, kind=kind, train=str(folder / "train.jsonl"), **columns)


def _suitable_encoder(task: TaskConfig) -> str:
    english = transformers.AutoTokenizer.from_pretrained(ENGLISH).backend_tokenizer
    return MULTILINGUAL if survey(task, english).foreign >= _FOREIGN else ENGLISH


def table(entries: Sequence[Entry]) -> list[list]:
    """Has a header, and a column for each contender. Of results for the same seed, the last counts."""
    latest = {(entry["contender"], entry["problem"], entry["seed"]): entry for entry in entries}
    runs: dict[str, dict[str, list[Entry]]] = defaultdict(dict)
    for (contender, problem, _), entry in latest.items():
        runs[contender].setdefault(problem, []).append(entry)
    problems = sorted({entry["problem"] for entry in entries})
    cheap = [_means(runs[name], "score") for name in CHEAP if name in runs]
    columns = {contender: _column(by_problem, problems, cheap) for contender, by_problem in runs.items()}
    heads = next(iter(columns.values()))
    return [["", *columns], *([head, *(column[head] for column in columns.values())] for head in heads)]


def _means(runs: dict[str, list[Entry]], key: str) -> dict[str, float]:
    return {problem: fmean(entry[key] for entry in seeds) for problem, seeds in runs.items()}


def _column(runs: dict[str, list[Entry]], problems: Sequence[str], cheap: list[dict[str, float]]) -> dict:
    scores, entries = _means(runs, "score"), [entry for seeds in runs.values() for entry in seeds]
    deficits = [each[problem] - scores[problem] for each in cheap for problem in each.keys() & scores.keys()]
    held = [
        entry["interval"][0] <= entry["test_by_printed_metrics"] <= entry["interval"][1]
        for entry in entries
        if "interval" in entry
    ]
    return {problem: scores.get(problem, "") for problem in problems} | {
        "Mean of all": fmean(scores.values()) if len(scores) == len(problems) else "",
        "Largest deficit to a cheap peer": max(deficits, default=""),
        "Seconds": sum(_means(runs, "seconds").values()),
        "CPU seconds": sum(_means(runs, "cpu_seconds").values()),
        "Threads": ", ".join(map(str, sorted({entry["threads"] for entry in entries}))),
        "Runs": len(entries),
        "Intervals that hold the test score": f"{sum(held)} of {len(held)}" if held else "",
    }


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path, nargs="?", help="of the problems")
    add("--table", action="store_true", help="run nothing, and print what the log holds")
    add("--log", default="field", help="its name in bench/results (default: field)")
    add("--problems", nargs="+", metavar="NAME", help="default: all")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--seed", type=int, default=0)
    add("--keep", type=Path, metavar="DIR", help="for our runs and their answers")
    add("--checkout", type=Path, default=_THIS_CHECKOUT, help="another one of wcacl-fast, built in place")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="as for `wcacl train`")
    add("--name", default=OURS, help="of our results, with --checkout or --set")
    add("--encoder", help="of the peers (default: MiniLM, or the multilingual one where the texts need it)")
    add("--seconds", type=float, default=60, help="for the loop of SetFit and of Trainer (default: 60)")
    add("--trainer-rates", type=float, nargs="+", default=[1e-4, 4e-4], help="to try (default: 1e-4 4e-4)")
    add("--setfit-rate", type=float, default=2e-5, help="its peak (default: 2e-5)")
    arguments = parser.parse_args()
    if arguments.table:
        return arguments
    if not arguments.folder:
        parser.error("give the folder of the problems, or --table")
    found = sorted(path.parent.name for path in arguments.folder.glob("*/train.jsonl"))
    arguments.problems = arguments.problems or found
    if not found or not set(arguments.problems) <= set(found):
        parser.error(f"a problem is a folder with a train.jsonl, and {arguments.folder} has these: {found}")
    if not (arguments.checkout / "wcacl_fast").is_dir():
        parser.error(f"--checkout: {arguments.checkout} holds no wcacl_fast/")
    if (arguments.set or arguments.checkout.resolve() != _THIS_CHECKOUT) and arguments.name in CONTENDERS:
        parser.error("give --name, or these results would replace those with nothing set")
    return arguments


def _run(problem: str, arguments: argparse.Namespace, runs: Path) -> None:
    folder, seed = (arguments.folder / problem).resolve(), arguments.seed
    for name in arguments.contenders:
        if name == OURS:
            name = arguments.name
            out = runs.resolve() / name / f"{problem}-{seed}"
            entry = ours(folder, out, arguments.checkout, [f"seed={seed}", *arguments.set])
        elif name == "setfit" and Problem.read(folder)[0].kind == "tagging":
            continue
        else:
            entry = peer(name, folder, arguments)
        conditions = {"problem": problem, "contender": name, "seed": seed, "threads": torch.get_num_threads()}
        add_to_log(arguments.log, conditions | entry)
        print(f"{problem}, {name}: {entry['score']:.1f} in {entry['seconds']} s", flush=True)


def main() -> None:
    arguments = _arguments()
    if not arguments.table:
        use_our_malloc_settings()
        transformers.logging.set_verbosity_error()
        for problem in arguments.problems:
            with tempfile.TemporaryDirectory() as temporary:
                _run(problem, arguments, arguments.keep or Path(temporary))
    header, *rows = table(read_log(arguments.log))
    print_table(header, rows)


if __name__ == "__main__":
    main()
