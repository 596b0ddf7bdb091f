"""Rehearsals run the code that a GPU would run, without one. `make rehearse` runs this folder."""

import os

import pytest

from tests.distributed.conftest import ds_config, launch  # noqa: F401
from tests.rehearsal.pretend import H100
from tests.rehearsal.pretend.workers import Workers


@pytest.fixture(scope="session")
def require():
    """require(found, "the tool") skips the test without the tool. Where CI promises every tool, it fails."""

    def check(found, tool):
        if not found:
            stop = pytest.fail if os.environ.get("WCACL_REQUIRE_TOOLS") else pytest.skip
            stop(f"this rehearsal needs {tool}")

    return check


@pytest.fixture(scope="session")
def on_cards():
    """on_cards(size, card)(function, ...) runs the function on that many ranks, each with a pretend card."""
    pools = {}
    yield lambda size=1, card=H100: pools.setdefault((size, card), Workers(size, card))
    for pool in pools.values():
        pool.stop()
