import gc
import logging
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored

# A worker takes a whole file. If one of these came last, the other workers would stand idle.
SLOW = ("tests/test_docs.py", "tests/test_gpu_command.py", "tests/workflows/")


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: not item.nodeid.startswith(SLOW))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the imports


def pytest_make_parametrize_id(val, argname):
    """Keeps files' bytes out of test ids: archives hold the time, and workers must collect the same ids."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """pytest listens to every logger, and torch.compile would write out all its work for a listener."""
    logging.getLogger("torch.__trace").handlers.clear()


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WCACL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds glue/, qa/ and transfer/. If WCACL_DATA names it, it has to be there."""
    named = os.environ.get("WCACL_DATA")
    folder = Path(named or Path(__file__).parents[2] / "shared" / "data").resolve()
    if not folder.is_dir():
        stop = pytest.fail if named else pytest.skip
        stop(f"{folder} does not exist: set WCACL_DATA to a folder that holds the real data sets")
    return folder
