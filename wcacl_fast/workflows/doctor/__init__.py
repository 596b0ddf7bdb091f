"""`wcacl doctor`: whether this machine, or under a launcher this cluster, would train correctly."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from wcacl_fast.errors import Failure, InputError, suggest
from wcacl_fast.hardware import default_device
from wcacl_fast.training.ranks.meeting import keeping_contact, meet
from wcacl_fast.workflows.doctor import cluster, graphs, installation, kernels, speed, zero
from wcacl_fast.workflows.doctor.check import Check, Verdict, verdict_of_all, verdict_of_error
from wcacl_fast.workflows.doctor.site import Site, site_of

log = logging.getLogger(__name__)

_CHECKS = (
    Check("versions", installation.versions, is_collective=True),
    Check("wheel", installation.wheel, is_vital=True),
    Check("ranks", cluster.connection, is_collective=True, is_vital=True),
    Check("variables", cluster.same_variables, is_collective=True),
    Check("kernels", kernels.kernels),
    Check("graphs", graphs.graphs),
    Check("zero", zero.zero, is_collective=True, is_vital=True),
    Check("speed", speed.speed, is_collective=True),
)
_AFTER_LOST_CONTACT = "Then run `wcacl doctor` again."


def doctor(
    ds_config: Path | None, wait: timedelta, show: Callable[[dict[str, Any]], None], only: Sequence[str] = ()
) -> None:
    """Rank 0 shows the report, and so does a rank that is cut off from it. Raises if a check fails."""

    def report() -> None:
        show({"checks": [verdict._asdict() for verdict in verdicts]})
        sys.stdout.flush()

    names = [check.name for check in _CHECKS]
    if unknown := [name for name in only if name not in names]:
        raise InputError(f"--only: there is no check {unknown[0]!r}. {suggest(unknown[0], names)}")
    checks = [check for check in _CHECKS if check.name in (only or names)]
    try:
        ranks = meet(wait)
    except InputError as error:
        versions = Verdict("versions", True, installation.installed(default_device()))
        verdicts = [versions, verdict_of_error("ranks", error)]
        report()
        raise _failure(verdicts) from error
    with TemporaryDirectory() as folder, keeping_contact(ranks, _AFTER_LOST_CONTACT):
        verdicts, in_step = _examine(site_of(ranks, ds_config, Path(folder)), checks)
        if not in_step:
            report()
            raise _failure(verdicts)
        with ranks.together():  # a launcher ends all ranks as soon as one has failed
            if ranks.leads:
                report()
    if not all(verdict.ok for verdict in verdicts):
        failure = _failure(verdicts)
        failure.reported_by_another_rank = not ranks.leads
        raise failure


def _examine(site: Site, checks: Sequence[Check]) -> tuple[list[Verdict], bool]:
    """The verdicts, and whether the ranks are still in step: if not, another collective call could hang."""
    verdicts: list[Verdict] = []
    for check in checks:
        if site.ranks.leads:
            log.info("Checking %s", check.name)
        try:
            with redirect_stdout(sys.stderr), keeping_contact(site.ranks, _AFTER_LOST_CONTACT):
                verdicts.append(verdict_of_all(check, site))
        except Exception as error:  # drivers and libraries fail in too many ways to list
            if isinstance(error, Failure) and error.reported_by_another_rank:
                raise
            return [*verdicts, verdict_of_error(check.name, error)], False
        if check.is_vital and not verdicts[-1].ok:
            break
    return verdicts, True


def _failure(verdicts: list[Verdict]) -> Failure:
    return Failure(f"checks that failed: {', '.join(each.name for each in verdicts if not each.ok)}.")
