"""An experiment that leaves everything to the recipe, and toy encoders for it to choose among."""

import random
from contextlib import contextmanager
from unittest.mock import patch

import tomli_w
from safetensors.torch import load_file, save_file
from toy_run import write_encoder

from wcacl_fast.plan import effort, encoders

FOLDS, STEPS = 2, 4


def write_candidates(folder):
    """The first gives every text nearly the same vector, the second is missing, and the third is sound."""
    deaf, missing, sound = _candidates(folder)
    for each in (deaf, sound):
        write_encoder(each, num_hidden_layers=1, initializer_range=0.2)  # so that a small step changes little
    weights = load_file(deaf / "model.safetensors")
    weights["embeddings.word_embeddings.weight"] *= 0
    save_file(weights, deaf / "model.safetensors", {"format": "pt"})
    missing.mkdir()


@contextmanager
def among_toys(folder):
    """Within it, the recipe probes this folder's candidates, and takes few folds and steps."""
    names = encoders.Candidates(*map(str, _candidates(folder)))
    with (
        patch.object(encoders, "_CANDIDATES", {(False, english): names for english in (False, True)}),
        patch.multiple(effort, FOLDS=FOLDS, _FOR_OTHERS=(0, STEPS)),
    ):
        yield names


def write_open_experiment(folder, rows=200, label_of=lambda rng, truth: truth):
    """A frozen encoder tells a text's alphabet, and only n-grams tell whether it has "a b" or "b a"."""
    rng, lines = random.Random(0), ["text,label\n"]
    for _ in range(rows):
        alphabet, pair = rng.choice(["cdefghijk", "lmnopqrst"]), rng.choice(["a b", "b a"])
        words = rng.choices(alphabet, k=6)
        words.insert(rng.randrange(len(words)), pair)
        lines.append(f"{' '.join(words)},{label_of(rng, alphabet[0] + pair[0])}\n")
    (folder / "rows.csv").write_text("".join(lines))
    write_candidates(folder)
    task = {"name": "label", "train": "rows.csv"}
    train = {"precision": "fp32", "lr": 1e-5}  # so low that the folds find no harm in the steps
    experiment = {"model": {"max_length": 32}, "train": train, "task": [task]}
    (folder / "open.toml").write_text(tomli_w.dumps(experiment))
    return folder / "open.toml"


def _candidates(folder):
    return [folder / name for name in ("deaf", "missing", "sound")]
