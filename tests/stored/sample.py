"""A sample of everything that a release stores. PYTHONPATH=tests python -m stored.sample adds this one's.

Add one whenever a format's version goes up. Never replace or delete one.
"""

import json
import random
import signal
import tempfile
import zipfile
from pathlib import Path

import tomli_w
from toy_kinds import write_tasks
from toy_models import FAMILY_SETTINGS
from toy_run import PAPER, signal_after, train, wcacl, write_encoder, write_experiment

from wcacl_fast import Curriculum, __version__, api, make_strategy
from wcacl_fast.integrations import CurriculumLoader
from wcacl_fast.sampling.registry import STRATEGIES
from wcacl_fast.workflows.finished_run import FinishedRun

ROOT = "@ROOT@"  # stands for the folder that the sample is unpacked in
TEXT = (".json", ".toml")
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
OPTIONS = {
    "fixed": {"probabilities": [1, 2, 3]},
    "counterfactual": {"log": [(n % 3, 9 - n) for n in range(9)]},
}


def sampler(name):
    return (
        Curriculum(3) if name == "curriculum" else make_strategy(name, [10, 20, 30], **OPTIONS.get(name, {}))
    )


def choices(sampler, seed):
    rng, chosen = random.Random(seed), []
    for _ in range(20):
        ids = [int(1000 * rng.random()) for _ in sampler.propose()]
        task, batches = sampler.choose(ids, [rng.random() for _ in ids])
        if getattr(sampler, "observes", False):
            sampler.observe(task, rng.random(), rng.random())
        chosen.append([task, batches.tolist()])
    return chosen


def loader():
    data = {"low": list(range(40)), "high": list(range(100, 160))}
    return CurriculumLoader(data, lambda _, batch: batch.float().mean(), batch_size=4, batches_per_epoch=7)


def epoch(loader):
    batches = []
    for task, batch in loader:
        loader.observe(1.0)
        batches.append([task, batch.tolist()])
    return batches


def answers(run):
    run = api.load_run(run)
    tasks = api.load_experiment(run.path / "experiment.toml").tasks
    return {task.name: list(run.predict(task.train, task.name))[:3] for task in tasks}


def write_runs(folder):
    experiment = {
        "model": {
            "encoder": str(write_encoder(folder / "encoder", **SIZES)),
            "max_length": 24,
            "dropout": 0.0,
        },
        "train": PAPER | {"steps": 6, "epochs": 2, "lr": 0.01, "precision": "fp32", "keep_best": "average"},
        "sampler": {"capacity": 2},
        "task": write_tasks(folder),
    }
    (folder / "kinds.toml").write_text(tomli_w.dumps(experiment))
    train(folder / "kinds.toml", folder / "finished", "train.checkpoint_every=0", "train.log_every=1")
    with signal_after(4):
        status = wcacl(
            "train", folder / "kinds.toml", "--out", folder / "stopped", "--set", "train.log_every=1"
        )
    assert status == 128 + signal.SIGTERM

    toy = write_experiment(folder / "toy", ("moods", "tones"), train={"steps": 2, "checkpoint_every": 0})
    write_encoder(folder / "toy" / "encoder", **SIZES)
    train(toy, folder / "experts", "meta.steps=1", "meta.inner_steps=1", command="experts")
    flags = "--strategies", "uniform", "--seeds", 1, "--seconds", 0.02
    assert wcacl("compare", toy, "--out", folder / "compared", *flags) == 0
    flags = "--set", "transfer.fractions=[0]", "--out", folder / "transferred"
    assert wcacl("transfer", folder / "compared" / "uniform" / "seed-0", toy, *flags) == 0


def write_pooled_run(folder):
    """What format 2 added: a newer family, mean pooling, a prefix, and held-out rows that are recorded."""
    encoder = write_encoder(folder / "modernbert", "modernbert", **SIZES | FAMILY_SETTINGS["modernbert"])
    tasks = [{"name": name, "train": f"toy/{name}-train.csv", "prefix": "q: "} for name in ("moods", "tones")]
    experiment = {
        "model": {"encoder": str(encoder), "pooling": "mean", "dropout": 0.0},
        "train": {"recipe": "auto", "steps": 4, "lr": 0.01, "precision": "fp32", "checkpoint_every": 0},
        "task": tasks,
    }
    (folder / "pooled.toml").write_text(tomli_w.dumps(experiment))
    train(folder / "pooled.toml", folder / "pooled")


def write_added_run(folder):
    """What format 3 added: adapters, SAN heads, inherited tasks and a calibration."""
    rng = random.Random(0)
    rows = "".join(f"{rng.choice('abc')} {n:b},{rng.choice('abc')},{rng.choice('yn')}\n" for n in range(240))
    (folder / "pairs.csv").write_text("first,second,label\n" + rows)
    task = {
        "name": "pairs",
        "train": "pairs.csv",
        "dev": "pairs.csv",
        "text": ["first", "second"],
        "head_type": "san",
    }
    for name, model in {
        "added": {"encoder": "pooled", "adapter": "lora", "frozen": True},
        "pals": {"encoder": "encoder", "adapter": "pals", "pal_heads": 2},
    }.items():
        settings = PAPER | {
            "steps": 4,
            "lr": 0.01,
            "precision": "fp32",
            "checkpoint_every": 0,
            "calibrate": True,
        }
        experiment = {
            "model": model | {"encoder": str(folder / model["encoder"])},
            "train": settings,
            "task": [task],
        }
        (folder / f"{name}.toml").write_text(tomli_w.dumps(experiment))
        train(folder / f"{name}.toml", folder / name)


def write_aligned_run(folder):
    """What format 4 added, aligned heads and int16, beside a siamese head."""
    files = {"train": "pairs.csv", "dev": "pairs.csv", "text": ["first", "second"]}
    experiment = {
        "model": {"encoder": str(folder / "encoder")},
        "train": PAPER
        | {"steps": 4, "lr": 0.01, "precision": "int16", "fit_heads": True, "checkpoint_every": 0},
        "task": [files | {"name": name, "head_type": name} for name in ("siamese", "aligned")],
    }
    (folder / "aligned.toml").write_text(tomli_w.dumps(experiment))
    train(folder / "aligned.toml", folder / "aligned")


def write_layered_run(folder):
    """What format 4 of heads.json added: a sentence encoder's own layers, and its prompt."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    bare, width = write_encoder(folder / "bare", **SIZES), SIZES["hidden_size"]
    parts = [modules.Transformer(str(bare)), modules.Pooling(width), modules.Dense(width, width + 2)]
    model = SentenceTransformer(
        modules=parts, device="cpu", prompts={"usual": "q: "}, default_prompt_name="usual"
    )
    model.save(str(folder / "sentences"), create_model_card=False)
    keys = "model.pooling=auto", "train.recipe=auto", "train.steps=2", "train.checkpoint_every=0"
    train(folder / "aligned.toml", folder / "layered", f"model.encoder={folder / 'sentences'}", *keys)


def write_folded_run(folder):
    """What 0.6.0 added: out-of-fold logits, n-grams, joined texts in windows, and a scheme of tags."""
    rng, rows = random.Random(0), []
    for _ in range(120):
        words, pair = rng.choices("cdefghijklmn", k=rng.randint(4, 10)), rng.choice(["a b", "b a"])
        tags = ["B-C" if word == "c" else "O" for word in words]
        rows.append({"title": pair, "body": " ".join(words), "order": pair, "words": words, "tags": tags})
    (folder / "folded.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = [
        {"name": "order", "text": ["title", "body"], "texts": "joined", "windows": 2, "max_length": 10},
        {"name": "tags", "kind": "tagging", "text": "words", "scheme": "bio"},
    ]
    experiment = {
        "model": {"encoder": str(folder / "encoder")},
        "train": {"steps": 2, "folds": 2, "ngrams": True, "precision": "fp32", "checkpoint_every": 0},
        "task": [task | {"train": "folded.jsonl", "label": task["name"]} for task in tasks],
    }
    (folder / "folded.toml").write_text(tomli_w.dumps(experiment))
    train(folder / "folded.toml", folder / "folded")
    assert any(weights.ngrams for weights in FinishedRun(folder / "folded").base.heads.values())


def write_taught_runs(folder):
    """What 0.6.0 added too: a run that has learnt from unlabelled rows, and its student."""
    rng = random.Random(0)
    texts = (" ".join(rng.choices("jklmno", k=10)) for _ in range(20))
    (folder / "inbox.csv").write_text("text\n" + "".join(f"{text}\n" for text in texts))
    keys = ["train.precision=fp32", "train.checkpoint_every=0"]
    experiment = {
        "model": {"encoder": str(folder / "encoder")},
        "train": {"steps": 0, "fit_heads": True, "self_teach": True},
        "task": [{"name": "moods", "train": "toy/moods-train.csv", "unlabelled": "inbox.csv"}],
    }
    (folder / "teacher.toml").write_text(tomli_w.dumps(experiment))
    train(folder / "teacher.toml", folder / "teacher", *keys)
    teacher = api.load_run(folder / "teacher")
    teacher.distill(folder / "student", student=folder / "encoder", overrides=[*keys, "train.steps=2"])


def write_sample(folder):
    write_runs(folder)
    write_pooled_run(folder)
    write_added_run(folder)
    write_aligned_run(folder)
    write_layered_run(folder)
    write_folded_run(folder)
    write_taught_runs(folder)
    runs = (
        "finished",
        "experts",
        "pooled",
        "added",
        "pals",
        "aligned",
        "layered",
        "folded",
        "teacher",
        "student",
    )
    expected = {run: answers(folder / run) for run in runs} | {"samplers": {}}
    for name in ("curriculum", *STRATEGIES):
        choices(own := sampler(name), seed=0)
        expected["samplers"][name] = {"state": own.state_dict(), "next": choices(own, seed=1)}
    epoch(own := loader())
    expected["loader"] = {"state": own.state_dict(), "next": epoch(own)}
    (folder / "expected.json").write_text(json.dumps(expected))


def pack(folder, path):
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(folder.rglob("*")):
            if file.is_file() and file.name != "report.html":
                content = file.read_bytes()
                if file.suffix in TEXT:
                    content = content.replace(bytes(folder), ROOT.encode())
                archive.writestr(str(file.relative_to(folder)), content)


def unpack(path, folder):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    for file in folder.rglob("*"):
        if file.suffix in TEXT:
            file.write_bytes(file.read_bytes().replace(ROOT.encode(), bytes(folder)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_sample(Path(scratch).resolve())
        pack(Path(scratch).resolve(), Path(__file__).with_name(f"{__version__}.zip"))
