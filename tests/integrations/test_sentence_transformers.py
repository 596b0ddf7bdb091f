import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from integrations.sentences import SAVE_AT, checksum, run
from toy_run import write_encoder

from tests.distributed.launched import free_port


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


def test_by_default_a_faint_loss_is_not_starved_and_worst_case_warns_in_time(encoder, tmp_path, caplog):
    trainer, _ = run(encoder, tmp_path, steps=100, save_strategy="no")
    assert min(trainer.curriculum.shares.values()) > 0.25 and "captured" not in caplog.text
    trainer, _ = run(encoder, tmp_path, steps=100, save_strategy="no", curriculum={"strategy": "worst-case"})
    assert trainer.curriculum.shares["scored"] == 0 and "Task 'ranked' has captured" in caplog.text


@pytest.mark.parametrize("sampler", ["batch_sampler", "no_duplicates"])
def test_it_resumes_exactly_and_keeps_to_the_batch_sampler(encoder, tmp_path, sampler):
    (whole, rows), (resumed, rest) = (
        run(encoder, tmp_path, 30, resume, batch_sampler=sampler) for resume in (False, True)
    )
    assert rest == rows[SAVE_AT:] and checksum(resumed) == checksum(whole)
    positives = [[int(text[2:]) // 2 for text in batch] for batch in rows if batch[0][0] == "a"]
    assert all(len(set(batch)) == len(batch) for batch in positives) == (sampler == "no_duplicates")


def test_two_ranks_train_one_task_on_other_rows_and_resume(encoder, tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [
        *launcher,
        f"--master-port={free_port()}",
        Path(__file__).with_name("sentences.py"),
        encoder,
        tmp_path,
    ]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=600)
    (first, first_again), (second, second_again) = (
        json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)
    )
    for mine, theirs in zip(first["rows"], second["rows"], strict=True):
        assert mine[0][0] == theirs[0][0] and not set(mine) & set(theirs)
    assert first["weights"] == second["weights"] == pytest.approx(first_again["weights"], rel=1e-9)
    assert (first_again["rows"], second_again["rows"]) == (first["rows"][SAVE_AT:], second["rows"][SAVE_AT:])


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "with_sentence_transformers.py"))
    assert min(found["trainer"].curriculum.shares.values()) > 0
