"""Ranks wait for one that works alone, however long it takes, and not for one that is stuck."""

import os
import time
from datetime import timedelta

import pytest

from tests.distributed.forked import as_torchrun, forked
from tests.distributed.launched import PATIENCE
from wcacl_fast.errors import InputError, TrainingError
from wcacl_fast.hardware import signs_of_life
from wcacl_fast.training.ranks import meeting

TIMEOUT = 2  # seconds, for PyTorch's half hour


def compute(_folder):
    sum(range(10_000))


def download(folder):
    (folder / "weights").write_bytes(bytes(10_000))
    time.sleep(0.1)


def hang(_folder):
    time.sleep(2 * TIMEOUT)


def work_alone(variables, folder, work):
    """Rank 0 works for twice the timeout, and then fails with words that only a patient rank 1 hears."""
    os.environ.update(variables)
    signs_of_life.INTERVAL = TIMEOUT / 8
    ranks = meeting.meet()
    ranks.everyones(None)
    ranks.hosts.set_timeout(timedelta(seconds=TIMEOUT))
    end = time.monotonic() + 2 * TIMEOUT
    try:
        with meeting.keeping_contact(ranks, ""), ranks.together():
            if ranks.leads:
                while time.monotonic() < end:
                    work(folder)
                raise InputError("the last row is bad")
    except (InputError, TrainingError) as error:
        (folder / variables["RANK"]).write_text(str(error))


@pytest.mark.parametrize(
    ("work", "heard"),
    [(compute, "the last row is bad"), (download, "the last row is bad"), (hang, "rank 1 lost contact")],
)
def test_the_wait_lasts_as_long_as_the_progress(tmp_path, work, heard):
    first, second = (forked(work_alone, variables, tmp_path, work) for variables in as_torchrun(2))
    with first, second as waiting:
        waiting.join(PATIENCE)
    assert (tmp_path / "1").read_text().startswith(heard)
