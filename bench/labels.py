"""How well `audit` finds wrong labels, and how many `suggest` saves: python -m bench.labels STUDY data/field

The folder holds a folder for each problem, as docs/data.md describes. Each result goes to a log at once.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
import transformers

from bench.field import ENGLISH
from bench.harness import add_to_log, print_table, read_log, use_our_malloc_settings, without_folders
from bench.problems import Problem, records, score
from wcacl_fast.config import Experiment, ModelConfig, TaskConfig, TrainConfig
from wcacl_fast.fitting.auditing import by_solving
from wcacl_fast.fitting.heads import Solution, frozen_encoder, solve_heads
from wcacl_fast.kinds.logistic import softmax
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.scoring.coverage import by_coverage, by_rare_labels, importances, uncertainties
from wcacl_fast.scoring.doubts import Findings
from wcacl_fast.tasks.cross_validation import all_rows
from wcacl_fast.tasks.task import weighted_for
from wcacl_fast.training.ranks import single
from wcacl_fast.workflows.audit import plan_to_audit

PROBLEMS = {"audit": ["banking"], "suggest": ["banking", "topics", "finance"]}
SPOILT = 1 / 8
SUGGESTED, RANDOM = range(10, 90, 10), (50, 80)  # per cent of the training file, at which a model is scored


def audit(folder: Path, seeds: Sequence[int], encoder: str | None) -> Iterator[dict]:
    """Gives the share of spoilt labels among as many first rows, by us and by cleanlab."""
    for seed in seeds:
        rows, random = records(folder / "train.jsonl"), np.random.default_rng(seed)
        classes = sorted({row["label"] for row in rows})
        spoilt = random.choice(len(rows), round(SPOILT * len(rows)), replace=False)
        for row in (rows[number] for number in spoilt):
            row["label"] = str(random.choice([other for other in classes if other != row["label"]]))
        with tempfile.TemporaryDirectory() as temporary:
            (path := Path(temporary, "train.jsonl")).write_text("\n".join(map(json.dumps, rows)))
            model = ModelConfig(encoder=encoder) if encoder else ModelConfig()
            experiment = Experiment(model=model, task=[TaskConfig(name="label", train=str(path))])
            plan = plan_to_audit(experiment, single())
        [task] = plan.tasks
        parts = list(by_solving(plan, task, single(), frozen_encoder(plan, single())))
        found, logits = Findings.of(task.kind, parts), np.zeros((len(rows), len(classes)))
        for part in parts:
            logits[part.rows] = part.logits
        listed = [row for row in np.argsort(-found.doubts) if found.is_disputed[row]]
        labels = np.array([task.head.labels.index(row["label"]) for row in rows])
        rankings = {"wcacl-fast": listed, **cleanlabs(labels, softmax(logits, axis=1))}
        shares = {
            name: 100 * np.isin(spoilt, ranked[: len(spoilt)]).mean() for name, ranked in rankings.items()
        }
        encoded_by = without_folders(plan.settings.model.encoder)
        yield {
            "seed": seed,
            "encoder": encoded_by,
            "spoilt": len(spoilt),
            "listed": len(listed),
            "found": shares,
        }


def cleanlabs(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    issues = find_label_issues(labels, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1)
    return {"cleanlab, find_label_issues": issues} | {
        f"cleanlab, {method}": np.argsort(get_label_quality_scores(labels, probabilities, method=method))
        for method in ("self_confidence", "normalized_margin")
    }


class Pool:
    """A training file whose labels are revealed bit by bit. Its rows and the test rows are encoded once."""

    def __init__(self, folder: Path, encoder: str) -> None:
        problem, self._expected = Problem.read(folder)
        experiment = Experiment(
            model=ModelConfig(encoder=encoder),
            train=TrainConfig(steps=0, fit_heads=True, ngrams=True),
            task=[TaskConfig(name="label", kind=problem.kind, train=str(folder / "train.jsonl"))],
        )
        self._plan = plan_to_audit(experiment, single())
        [self._task], self._frozen = self._plan.tasks, frozen_encoder(self._plan, single())
        source = unlabelled_source(self._task.config, problem.test)
        self._test = list(self._task.stream(source, self._plan.base.tokenizer))
        self.rows = all_rows(self._task)
        self._vectors = self._frozen.features(self._task, self.rows)

    def fitted_on(self, labelled: np.ndarray) -> Solution:
        task = replace(self._task, train=weighted_for(self._task, self.rows.take_rows(labelled)))
        return solve_heads(replace(self._plan, tasks=[task]), single(), self._frozen).solutions[task.head]

    def score(self, model: Solution) -> float:
        task, answers = self._task, []
        for part in self._test:
            answers += task.answers(model.logits(self._frozen.features(task, part), part), part)
        return score(task.kind.name, self._expected, [answer["prediction"] for answer in answers])

    def suggested(self, model: Solution, labelled: np.ndarray, count: int) -> np.ndarray:
        rest, vectors = np.setdiff1d(np.arange(self.rows.n_rows), labelled), self._vectors.numpy()
        logits = model.logits(self._vectors, self.rows)
        if self._task.kind.name == "multilabel":
            return rest[list(islice(by_rare_labels(logits[rest], logits[labelled]), count))]
        unsure = importances(uncertainties(self._task.kind, logits, self.rows))
        return rest[list(islice(by_coverage(vectors[rest], unsure[rest], vectors[labelled]), count))]


def suggest(folder: Path, seeds: Sequence[int], encoder: str | None) -> Iterator[dict]:
    """Both ways start from the same random rows. Gives their scores, by the per cent that is labelled."""
    pool = Pool(folder, encoder := encoder or ENGLISH)
    sizes = {share: round(pool.rows.n_rows * share / 100) for share in (*SUGGESTED, *RANDOM, 100)}
    with_all = {100: pool.score(pool.fitted_on(np.arange(sizes[100])))}
    for seed in seeds:
        order = np.random.default_rng(seed).permutation(sizes[100])
        model = pool.fitted_on(labelled := order[: sizes[SUGGESTED[0]]])
        ours = {SUGGESTED[0]: pool.score(model)}
        random = ours | {share: pool.score(pool.fitted_on(order[: sizes[share]])) for share in RANDOM}
        for share in SUGGESTED[1:]:
            labelled = np.r_[labelled, pool.suggested(model, labelled, sizes[share] - len(labelled))]
            ours[share] = pool.score(model := pool.fitted_on(labelled))
        curves = {"suggested": ours | with_all, "random": random | with_all}
        yield {"seed": seed, "encoder": without_folders(encoder), "rows": sizes[100], **curves}


def needed(curve: dict[int, float], goal: float) -> float:
    """Finds the per cent of the labels from which the curve, drawn in straight lines, stays at the goal."""
    shares = sorted(curve)
    if not (below := [share for share in shares if curve[share] < goal]):
        return shares[0]
    if (last := below[-1]) == shares[-1]:
        return np.inf
    following = shares[shares.index(last) + 1]
    return last + (following - last) * (goal - curve[last]) / (curve[following] - curve[last])


def _mean(entries: Sequence[dict], key: str) -> dict[str, float]:
    return {name: fmean(entry[key][name] for entry in entries) for name in entries[0][key]}


def summary(study: str, entries: Sequence[dict]) -> dict[str, float]:
    """Takes one problem's entries, and averages their seeds."""
    if study == "audit":
        return _mean(entries, "found")
    ours, random = ({int(n): v for n, v in _mean(entries, way).items()} for way in ("suggested", "random"))
    return {
        "Score with all rows": random[100],
        "Labels needed for it": needed(ours, random[100]) / 100,
        "Score with a random half": random[50],
        "Score with a suggested half": ours[50],
        "Labels needed, over that half": needed(ours, random[50]) / 50,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=PROBLEMS)
    parser.add_argument(
        "folder", type=Path, nargs="?", help="of the problems; without it, the log is printed"
    )
    parser.add_argument("--problems", nargs="+", metavar="NAME", help="default: those in the manual")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--encoder", help="default: the recipe's choice for `audit`, and MiniLM for `suggest`"
    )
    arguments = parser.parse_args()
    use_our_malloc_settings()
    transformers.logging.set_verbosity_error()
    study, log = {"audit": audit, "suggest": suggest}[arguments.study], f"labels-{arguments.study}"
    for problem in (arguments.problems or PROBLEMS[arguments.study]) if arguments.folder else ():
        for entry in study(arguments.folder / problem, arguments.seeds, arguments.encoder):
            add_to_log(log, {"problem": problem, "set": without_folders(arguments.encoder or "")} | entry)
    runs: dict[str, dict[int, dict]] = {}
    for entry in read_log(log):  # of results for the same seed, the last counts
        runs.setdefault(f"{entry['problem']} {entry['set']}".strip(), {})[entry["seed"]] = entry
    columns = {name: summary(arguments.study, list(by_seed.values())) for name, by_seed in runs.items()}
    heads = next(iter(columns.values()))
    print_table(["", *columns], ([head, *(column[head] for column in columns.values())] for head in heads))


if __name__ == "__main__":
    main()
