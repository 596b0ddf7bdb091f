"""Rows are read and logits decoded from a task's description, without the libraries that train."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import scipy.special
import torch
from toy_data import LETTERS
from toy_kinds import write_tasks

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Examples, offsets_of
from wcacl_fast.data.locations import memory_source
from wcacl_fast.kinds import KINDS, TaskSpec, logistic
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.spans import best_spans
from wcacl_fast.ops.spans import best_spans_reference
from wcacl_fast.tasks import load_tasks

SERVER = """
import json, pickle, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "scipy", "sklearn"]))
import numpy as np
from wcacl_fast.data.locations import memory_source
from wcacl_fast.data.sequencer import Sequencer

definition, requests = pickle.load(sys.stdin.buffer)
sequencer, answers = Sequencer(definition, True, False, False), []
for spec, rows, logits in requests:
    [examples] = spec.stream(memory_source(spec.config, rows, "new"), sequencer)
    answers.append(spec.answers(np.array(logits, dtype=np.float32), examples))
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    keys = [task | {"train": str(folder / task["train"]), "max_length": 16} for task in write_tasks(folder)]
    keys[4]["label_map"] = {"0": "false", "1": "true"}
    return load_tasks([TaskConfig(**task) for task in keys], LETTERS, {})


def test_a_fresh_interpreter_answers_every_kind_with_numpy_and_tokenizers(tasks):
    assert {task.kind.name for task in tasks} == set(KINDS)
    requests, expected, random = [], [], np.random.default_rng(0)
    for task in tasks:
        if task.kind.name != "regression":
            task = replace(task, calibration=Calibration(temperature=2.0, least_confidence=0.3))
        rows = [("?", "a b c d e f " * 3)] if task.kind.name == "qa" else ["a x b", "y z"]
        [examples] = task.stream(memory_source(task.config, rows, "new"), LETTERS)
        length = len(examples.tokens) if task.kind.per_token else len(examples)
        logits = random.standard_normal((length, task.head.width), dtype=np.float32)
        requests.append((TaskSpec(task.config, task.head, task.calibration), rows, logits.tolist()))
        expected.append(task.answers(logits, examples))
    given = pickle.dumps([LETTERS.backend_tokenizer.to_str(), requests])
    server = subprocess.run([sys.executable, "-c", SERVER], input=given, capture_output=True)
    assert server.returncode == 0, server.stderr
    assert json.loads(server.stdout) == expected


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("longest", [1, 7, 500])
def test_spans_are_those_of_the_reference(longest):
    """With ties, logits that are not finite, and empty passages."""
    random = np.random.default_rng(longest)
    openings, passages = random.integers(1, 9, 300), random.integers(0, 60, 300)
    lengths = openings + passages + 1
    logits = random.standard_normal((lengths.sum(), 2), dtype=np.float32).round(1)
    odd = random.random(logits.shape) < 0.01
    logits[odd] = random.choice([np.nan, np.inf, -np.inf], odd.sum())
    extras = {"context_start": openings, "context_end": openings + passages}
    examples = Examples(None, None, offsets_of(lengths), np.zeros((300, 2)), np.arange(300), extras)

    positions, padded = np.arange(lengths.max()), np.zeros((300, lengths.max(), 2), dtype=np.float32)
    padded[positions < lengths[:, None]] = logits
    mask = (openings[:, None] <= positions) & (positions < (openings + passages)[:, None])
    expected = best_spans_reference(*torch.from_numpy(padded).unbind(2), torch.from_numpy(mask), longest)
    *found, _ = best_spans(logits, examples, longest)
    assert [part.tolist() for part in found] == [part.tolist() for part in expected]


def test_decoding_spans_leaves_pytorch_its_threads(tasks):
    task, usual = tasks[-1], torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        task.answers(np.zeros((len(task.train.tokens), 2), dtype=np.float32), task.train)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(usual)


@pytest.mark.filterwarnings("error")
def test_the_logistic_functions_are_scipys():
    logits = np.array([[-np.inf, -800, -30, -0.5, 0, 2, 40, 800]], dtype=np.float32)
    wide, chances = logits.astype(np.float64), np.array([0, 1e-9, 0.25, 0.5, 1])
    np.testing.assert_allclose(logistic.softmax(logits, 1), scipy.special.softmax(wide, 1), rtol=1e-14)
    np.testing.assert_allclose(logistic.sigmoid(logits), scipy.special.expit(wide), rtol=1e-14)
    np.testing.assert_allclose(logistic.log_sigmoid(logits), scipy.special.log_expit(logits), rtol=1e-6)
    np.testing.assert_allclose(logistic.logit(chances), scipy.special.logit(chances), rtol=1e-14)
