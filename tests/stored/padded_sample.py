"""Runs of the families that the first release ran padded, under a tanh pooler.

`padded/0.1.0.zip` was written by that release: PYTHONPATH=tests python -m stored.padded_sample
"""

import json
import signal
import tempfile
from pathlib import Path

import tomli_w
from stored.sample import SIZES, answers, pack
from toy_kinds import write_tasks
from toy_run import signal_after, train, wcacl, write_encoder

from wcacl_fast import __version__

FAMILIES = {
    "mpnet": {},
    "electra": {"embedding_size": 4},
    "deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    "modernbert": dict.fromkeys([f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")], 0),
}


def write_sample(folder):
    tasks = [task for task in write_tasks(folder) if task["kind"] in ("classification", "tagging")]
    expected = {}
    for family, settings in FAMILIES.items():
        encoder = write_encoder(folder / family / "encoder", family, **SIZES | settings)
        experiment = {
            "model": {"encoder": str(encoder), "max_length": 24},
            "train": {"steps": 4, "lr": 0.03, "precision": "fp32", "checkpoint_every": 0, "eval_every": 0},
            "task": tasks,
        }
        file = folder / f"{family}.toml"
        file.write_text(tomli_w.dumps(experiment))
        train(file, folder / family / "finished")
        with signal_after(2):
            assert wcacl("train", file, "--out", folder / family / "stopped") == 128 + signal.SIGTERM
        expected[family] = answers(folder / family / "finished")
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_sample(Path(scratch).resolve())
        pack(Path(scratch).resolve(), Path(__file__).with_name("padded") / f"{__version__}.zip")
