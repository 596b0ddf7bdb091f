"""How many rows of classes that a model never saw it is sure of: python -m bench.unfamiliar FOLDER"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import numpy as np

from bench.harness import print_table, write_report
from bench.problems import records
from wcacl_fast import api

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def trial(train: list[dict], test: list[dict], n_known: int, seed: int, steps: int, precision: float) -> dict:
    """Trains on the rows of some classes, cross-validated, and answers the test rows of all."""
    known = set(random.Random(seed).sample(sorted({row["label"] for row in train}), n_known))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in train if row["label"] in known))
        experiment = api.Experiment(
            model=api.ModelConfig(encoder=ENCODER),
            train=api.TrainConfig(steps=steps, folds=5, fit_heads=True),
            task=[api.TaskConfig(name="label", train=str(path))],
        )
        run = api.train(experiment, Path(folder, "run"))
        entry = run.calibrate(precision=precision)["tasks"]["label"]
        answers = list(run.predict(test))
    sure, confidences = (np.array([answer[key] for answer in answers]) for key in ("sure", "confidence"))
    right = np.array(
        [answer["prediction"] == row["label"] for answer, row in zip(answers, test, strict=True)]
    )
    is_known = np.array([row["label"] in known for row in test])
    rules = {
        "with distances": sure,
        "confidence alone": confidences >= entry["least_confidence"],
        "at equal coverage": confidences >= np.quantile(confidences[is_known], 1 - sure[is_known].mean()),
    }
    return {
        name: {
            "coverage": float(marked[is_known].mean()),
            "precision": float(right[marked & is_known].mean()),
            "left_out_sure": float(marked[~is_known].mean()),
        }
        for name, marked in rules.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train.jsonl and test.jsonl, of `text` and `label`")
    parser.add_argument("--known", type=int, nargs="+", default=[10, 19, 58], help="classes to train on")
    parser.add_argument("--seeds", type=int, default=2, help="draws of those classes (default: 2)")
    parser.add_argument("--steps", type=int, default=0, help="after the heads are solved (default: 0)")
    parser.add_argument("--precision", type=float, default=0.9)
    parser.add_argument("--name", default="unfamiliar", help="of the report")
    arguments = parser.parse_args()
    train, test = (records(arguments.folder / f"{name}.jsonl") for name in ("train", "test"))
    seeds, settings = range(arguments.seeds), (arguments.steps, arguments.precision)
    trials = {
        count: [trial(train, test, count, seed, *settings) for seed in seeds] for count in arguments.known
    }
    print_table(
        ["classes", "sure by", "coverage", "precision", "left-out rows that are sure"],
        [
            [count, rule, *(f"{np.mean([one[rule][key] for one in each]):.1%}" for key in each[0][rule])]
            for count, each in trials.items()
            for rule in each[0]
        ],
    )
    write_report(arguments.name, trials)


if __name__ == "__main__":
    main()
