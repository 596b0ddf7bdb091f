"""A plugin for pytest, with which a run that is cut off at any time has tried a broad sample of the tests."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

CUT_SHORT = "cut short"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--share", default="0/1", help="K/N: of every N tests, run number K")
    parser.addoption("--record", type=Path, required=True, help="a file that gets each outcome at once")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder(config.getoption("record")))


@pytest.hookimpl(trylast=True)  # after -m has chosen
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """One case of every test, then a second of every test, and so on."""
    random.Random(0).shuffle(items)
    seen, turns = Counter[str](), {}
    for item in items:
        test = item.nodeid.partition("[")[0]
        turns[item] = seen[test]
        seen[test] += 1
    own, shares = map(int, config.getoption("share").split("/"))
    items[:] = sorted(items, key=turns.__getitem__)[own::shares]


class _Recorder:
    """Of a test's lines the last holds, so one that crashes or hangs is on record too."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._write([item.nodeid for item in session.items], "not reached")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write([nodeid], CUT_SHORT)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write([report.nodeid], report.outcome)
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}")  # pytest would keep it for the end

    def _write(self, tests: list[str], outcome: str) -> None:
        with self._path.open("a") as record:
            record.write(json.dumps(dict.fromkeys(tests, outcome)) + "\n")


def outcomes_in(record: Path) -> dict[str, str]:
    """By test. A last line that was cut off is left out."""
    lines = record.read_text().split("\n")[:-1] if record.exists() else []
    return {test: outcome for line in lines for test, outcome in json.loads(line).items()}
