"""A tiny random encoder, tasks that it can learn, and runs of them. Nothing here needs the network."""

import json
import random
import signal
import tomllib
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import tomli_w
import torch
from safetensors.torch import load_file
from toy_data import LETTERS, question, squad
from transformers import AutoConfig, AutoModel

from wcacl_fast.cli import main
from wcacl_fast.config.file import load_experiment
from wcacl_fast.fitting import make_plan, trainer_for
from wcacl_fast.plan.plan import Conventions
from wcacl_fast.run import migrate
from wcacl_fast.run.folder import Run
from wcacl_fast.training.loop import Loop
from wcacl_fast.training.ranks import single

PAPER = {"recipe": "paper"}  # so that a test sets all that it depends on


def write_encoder(folder, model_type="bert", **sizes):
    sizes = {
        "vocab_size": len(LETTERS),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 48,
    } | sizes
    config = AutoConfig.for_model(model_type, max_position_embeddings=64, **sizes)
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(folder)
    LETTERS.save_pretrained(folder)
    return folder


def _letters(rng, alphabet, most=12):
    return " ".join(rng.choices(alphabet, k=rng.randint(3, most)))


def _classes(rng, rows, alphabets):
    labels = [rng.choice(list(alphabets)) for _ in range(rows)]
    return "text,label\n" + "".join(f"{_letters(rng, alphabets[label])},{label}\n" for label in labels)


def _shares(rng, rows):
    """No text comes twice: rounding would decide the order of equal predictions, and so Spearman's score."""
    texts = []
    for _ in range(rows):
        text = _letters(rng, "ab")
        while text in texts:
            text += " a"
        texts.append(text)
    return "text,label\n" + "".join(f"{text},{text.count('a') / len(text.split()):.3f}\n" for text in texts)


def _digits(rng, rows, alphabet):
    """The answer is the one digit among the letters."""
    parts = [
        (_letters(rng, alphabet, 20), rng.choice("123"), _letters(rng, alphabet, 20)) for _ in range(rows)
    ]
    return squad(
        *(
            (" ".join(part), question("?", (part[1], len(part[0]) + 1), id=f"q{n}"))
            for n, part in enumerate(parts)
        )
    )


TASKS = {
    "colours": (
        "classification",
        61,
        lambda rng, n: _classes(rng, n, {"red": "abc", "green": "def", "blue": "ghi"}),
    ),
    "moods": ("classification", 27, lambda rng, n: _classes(rng, n, {"sad": "jkl", "glad": "mno"})),
    "tones": ("classification", 40, lambda rng, n: _classes(rng, n, {"sad": "pqr", "glad": "stu"})),
    "shares": ("regression", 43, _shares),
    "early": ("qa", 30, lambda rng, n: _digits(rng, n, "abcdef")),
    "late": ("qa", 30, lambda rng, n: _digits(rng, n, "uvwxyz")),
}


def write_experiment(folder, tasks=("colours", "moods", "shares"), model_type="bert", **tables):
    """`tables` are merged into the experiment's, as in `train={"steps": 4}`. None removes a key."""
    folder, rng = Path(folder), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    experiment = {
        "model": {"encoder": str(write_encoder(folder / "encoder", model_type)), "max_length": 32},
        "train": PAPER | {"steps": 12, "epochs": 2, "optimizer": "adamax", "lr": 3e-3, "precision": "fp32"},
        "task": [],
    }
    for name in tasks:
        kind, rows, make = TASKS[name]
        files = {split: f"{name}-{split}.{'json' if kind == 'qa' else 'csv'}" for split in ("train", "dev")}
        (folder / files["train"]).write_text(make(rng, rows))
        (folder / files["dev"]).write_text(make(rng, 19))
        experiment["task"].append({"name": name, "kind": kind, **files})
    for name, table in tables.items():
        merged = experiment.get(name, {}) | table
        experiment[name] = {key: value for key, value in merged.items() if value is not None}
    (folder / "toy.toml").write_text(tomli_w.dumps(experiment))
    return folder / "toy.toml"


def write_columns(folder, duplicates=True, **train):
    """Four tasks on the columns of one table, with duplicates and empty cells, and one apart."""
    path, rng = write_experiment(folder, ("tones",), model={"pooling": "mean"}), random.Random(0)
    rows = []
    for number in range(300):
        colour, mood, mark, count = (
            rng.choice("abc"),
            rng.choice("jk"),
            rng.choice(["x", "y", "x y"]),
            rng.randint(0, 4),
        )
        text = " ".join([colour, mood, mark, *"1" * count, *"0" * (4 - count)])
        text += "" if duplicates else " " + " ".join(f"{number:09b}")
        rows.append(f"{text},{colour},{mood * (number % 3 > 0)},{count},{mark.replace(' ', ';')}\n")
    (path.parent / "columns.csv").write_text("text,colour,mood,share,marks\n" + "".join(rows))
    kinds = {
        "colour": {},
        "mood": {},
        "share": {"kind": "regression"},
        "marks": {"kind": "multilabel", "separator": ";"},
    }
    experiment = tomllib.loads(path.read_text())
    tasks = [{"name": name, "train": "columns.csv", "label": name} | keys for name, keys in kinds.items()]
    settings = experiment["train"] | {"steps": None, "optimizer": "adamw", "share_rows": True} | train
    experiment["train"] = {key: value for key, value in settings.items() if value is not None}
    path.write_text(tomli_w.dumps(experiment | {"task": [*tasks, experiment["task"][0] | {"name": "apart"}]}))
    return path


PAIR = {"train": "pairs.csv", "text": ["one", "two"]}


def write_pairs(folder):
    """`alike`: whether both texts use one alphabet. `late`: whether the second uses the later one."""
    rng, rows = random.Random(0), ["one,two,alike,late\n"]
    for _ in range(300):
        alphabets = rng.choices(["abc", "xyz"], k=2)
        texts = [" ".join(rng.choices(letters, k=rng.randint(2, 6))) for letters in alphabets]
        rows.append(f"{texts[0]},{texts[1]},{len(set(alphabets)) == 1},{alphabets[1] == 'xyz'}\n")
    (folder / "pairs.csv").write_text("".join(rows))
    experiment = {
        "model": {"encoder": str(write_encoder(folder / "encoder")), "pooling": "mean"},
        "train": PAPER | {"steps": 60, "optimizer": "adamw", "lr": 3e-3, "precision": "fp32"},
        "sampler": {"strategy": "uniform"},
        "task": [
            PAIR | {"name": "alike", "label": "alike", "head_type": "siamese"},
            PAIR | {"name": "late", "label": "late", "head_type": "siamese"},
            PAIR | {"name": "joint", "label": "late"},
        ],
    }
    (folder / "toy.toml").write_text(tomli_w.dumps(experiment))
    return folder / "toy.toml"


def wcacl(*arguments):
    """The command line, in this process. Returns its exit status."""
    return main([str(argument) for argument in arguments])


def train(experiment, out, *overrides, resume=False, command="train"):
    flags = [part for override in overrides for part in ("--set", override)] + ["--resume"] * resume
    assert wcacl(command, experiment, "--out", out, *flags) == 0
    return results(out)


def planned(experiment, *overrides):
    return make_plan(load_experiment(experiment, overrides), single(), to_ship=True)


def loop_of(plan, ranks=None):
    return trainer_for(plan, ranks or single()).loop


@contextmanager
def in_format(version):
    """Within it, runs read their rows and mark their records as those of that format did."""
    decisions, conventions = Run.decisions, Conventions(**migrate.conventions_of(version))
    with (
        patch.dict(migrate.FORMATS, {"run.json": version}),
        patch.object(Run, "decisions", lambda *given: decisions(*given)._replace(conventions=conventions)),
    ):
        yield


def results(run):
    return json.loads((Path(run) / "results.json").read_text())


def lines(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    model = Path(run) / "model"
    return load_file(model / "model.safetensors") | load_file(model / "heads.safetensors")


def assert_same_run(run, other, ignored=()):
    """Bit for bit, but for the time taken and these keys of each task's results."""
    assert lines(run) == lines(other)
    ours, theirs = (
        {name: task | dict.fromkeys(ignored) for name, task in results(each)["tasks"].items()}
        for each in (run, other)
    )
    assert ours == theirs
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


@contextmanager
def signal_after(steps, number=signal.SIGTERM):
    """Sends this process a real signal once it has taken so many more steps, of whichever runs."""
    advance, taken = Loop.advance, []

    def counting(loop):
        advance(loop)
        taken.append(loop.step)
        if len(taken) == steps:
            signal.raise_signal(number)

    with patch.object(Loop, "advance", counting):
        yield taken
