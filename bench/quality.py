"""Many tasks in equal time, beside the usual alternatives: python -m bench.quality data both-100

Every contender gets the same encoder, rows and scorer. Our limit is on the whole run. For the peers, loading,
tokenising and scoring come on top. They make a model for each task, and share out the time.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import transformers

from bench import learners
from bench.harness import add_to_log, print_table, use_our_malloc_settings, without_folders
from bench.problems import Problem, records
from bench.suites import TEXTS, Suite
from wcacl_fast import api
from wcacl_fast.scoring.measuring import measure
from wcacl_fast.tasks import Task, load_tasks

MAX_LENGTH = 256
OURS = "wcacl-fast"
PEERS: dict[str, Callable[..., np.ndarray]] = {
    "tfidf": learners.tfidf,
    "frozen": learners.frozen_embeddings,
    "setfit": learners.setfit,
    "trainer": learners.trainer,
}

Scores = dict[str, float]  # by task


def ours(
    tasks: list[api.TaskConfig], encoder: str, seed: int, seconds: float, out: Path, steps: int | None = None
) -> tuple[Scores, dict[str, float]]:
    """With the steps that were planned for the time, and how long they really took."""
    experiment = api.Experiment(
        seed=seed,
        model=api.ModelConfig(encoder=encoder, max_length=MAX_LENGTH),
        train=api.TrainConfig(recipe="auto", minutes=seconds / 60, steps=steps),
        task=tasks,
    )
    results = api.train(experiment, out).results
    loop = {"steps": results["train"]["steps"], "loop_seconds": round(results["train"]["seconds"], 1)}
    return {name: task["score"] for name, task in results["tasks"].items()}, loop


def peer(
    learn: Callable[[Problem], np.ndarray],
    configs: list[api.TaskConfig],
    encoder: str,
    seed: int,
    seconds: float,
) -> Scores:
    """A task's time is in proportion to its tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    tasks = [load_tasks([config.replace(max_length=MAX_LENGTH)], tokenizer, {})[0] for config in configs]
    per_token, scores = seconds / sum(len(task.train.tokens) for task in tasks), {}
    for task in tasks:
        logits = learn(_problem(task, encoder, seed, per_token * len(task.train.tokens)))
        scores[task.name] = measure(task, {"dev": logits}, task.dev)["score"]
    return scores


def _problem(task: Task, encoder: str, seed: int, seconds: float) -> Problem:
    config = task.config
    train, dev = (
        [tuple(record[key] for key in TEXTS if key in record) for record in records(Path(path))]
        for path in (config.train, config.dev)
    )
    # Matthews' correlation gives nothing for always answering the commonest class.
    balances, truths = config.metric == ["matthews"], task.train.targets[:, 0].tolist()
    kind, labels = task.head.kind, range(task.head.width)
    return Problem(kind, labels, train, truths, dev, encoder, seed, seconds, MAX_LENGTH, balances)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds glue/ and transfer/")
    parser.add_argument("suite", type=Suite.named, help="glue, transfer or both, and the rows: both-100")
    parser.add_argument("--contenders", nargs="+", choices=[OURS, *PEERS], default=[OURS, *PEERS])
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--minutes", type=float, default=5, help="for each contender (default: 5)")
    parser.add_argument("--steps", type=int, help="ours, in place of the time: to compare across machines")
    parser.add_argument("--seed", type=int, default=0, help="it also draws the training rows")
    parser.add_argument("--trainer-rate", type=float, default=1e-4, help="its peak (default: 1e-4)")
    parser.add_argument("--trainer-batch", type=int, default=8, help="its rows a step (default: 8)")
    parser.add_argument("--setfit-rate", type=float, default=2e-5, help="its peak (default: 2e-5)")
    parser.add_argument(
        "--tuning", action="store_true", help="score on rows held out of the training files, to choose a rate"
    )
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    use_our_malloc_settings()
    transformers.logging.set_verbosity_error()
    settings = {
        "trainer": {"rate": arguments.trainer_rate, "batch_size": arguments.trainer_batch},
        "setfit": {"rate": arguments.setfit_rate},
    }
    conditions, table = (arguments.encoder, arguments.seed, 60 * arguments.minutes), []
    with tempfile.TemporaryDirectory() as folder:
        tasks = arguments.suite.write(arguments.data, Path(folder), arguments.seed, arguments.tuning)
        for name in arguments.contenders:
            own, started = settings.get(name, {}), time.perf_counter()
            if name == OURS:
                scores, own = ours(tasks, *conditions, Path(folder, "run"), arguments.steps)
            else:
                scores = peer(partial(PEERS[name], **own), tasks, *conditions)
            seconds, average = time.perf_counter() - started, fmean(scores.values())
            entry = {
                "suite": str(arguments.suite),
                "contender": name,
                "encoder": without_folders(arguments.encoder),
                **{key: getattr(arguments, key) for key in ("minutes", "seed", "tuning")},
                **own,
                "seconds": round(seconds, 1),  # with loading and scoring
                "scores": {task: round(score, 2) for task, score in scores.items()},
                "average": round(average, 2),
            }
            add_to_log("quality", entry)
            table.append([name, seconds, *scores.values(), average])
    heads = ["", "seconds", *(task.name for task in tasks), "average"]
    header, *rows = zip(heads, *table, strict=True)
    print_table(header, rows)


if __name__ == "__main__":
    main()
