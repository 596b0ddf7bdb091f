"""`wcacl train`."""

import logging
from pathlib import Path

from wcacl_fast.config import Experiment
from wcacl_fast.engine.preparation import prepare
from wcacl_fast.engine.ranks import Ranks
from wcacl_fast.engine.run.folder import Results, RunFolder
from wcacl_fast.tasks import InMemory
from wcacl_fast.workflows.parts import ensure_report

log = logging.getLogger(__name__)


def train(
    experiment: Experiment,
    out: Path,
    ranks: Ranks,
    ds_config: Path | None = None,
    resume: bool = False,
    in_memory: InMemory | None = None,
) -> Results:
    with ranks.together():  # before the data is read, which can take minutes
        if ranks.leads:
            RunFolder(out).require_available(resume)
    prepared = prepare(experiment, ranks, ds_config, in_memory, out)
    for task in prepared.tasks:
        for warning in task.label_warnings():
            log.warning("%s", warning)
    results = prepared.fit(out, resume)
    ensure_report(RunFolder(out), ranks)
    return results
