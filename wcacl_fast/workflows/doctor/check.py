"""One check, from what each rank finds to a verdict that all share."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from wcacl_fast.errors import Failure
from wcacl_fast.hardware import is_out_of_memory
from wcacl_fast.ops import dispatch
from wcacl_fast.training.ranks.faults import cause_of
from wcacl_fast.workflows.doctor.site import Site

WAY_OUT = "Train with WCACL_KERNELS=reference, and report this with the whole of this output."


class Finding(Exception):
    """What a check has found wrong, and the remedy. It is raised after the check's last collective call."""


class Check(NamedTuple):
    name: str
    run: Callable[[Site], str]  # returns what it has seen
    is_collective: bool = False
    is_vital: bool = False  # if it fails, the later checks would mean nothing


class Verdict(NamedTuple):
    name: str
    ok: bool
    detail: str


def verdict_of_all(check: Check, site: Site) -> Verdict:
    """That of the first rank on which the check fails, or else that of rank 0."""
    verdicts = [Verdict(*each) for each in site.ranks.everyones(_verdict_of_this_rank(check, site))]
    failed = [rank for rank, verdict in enumerate(verdicts) if not verdict.ok]
    if len(failed) in (0, len(verdicts)):
        return verdicts[0]
    first = verdicts[failed[0]]
    return first._replace(detail=f"On rank {', '.join(map(str, failed))}: {first.detail}")


def verdict_of_error(name: str, error: Exception) -> Verdict:
    if isinstance(error, Finding | Failure):
        return Verdict(name, False, str(error))
    if is_out_of_memory(error):
        return Verdict(name, False, f"{cause_of(error)}. Stop whatever else uses that memory.")
    place = traceback.extract_tb(error.__traceback__)[-1]
    crash = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {cause_of(error)}"
    return Verdict(name, False, f"{crash}. Try WCACL_KERNELS=reference, and report this output.")


def _verdict_of_this_rank(check: Check, site: Site) -> Verdict:
    known = len(dispatch.failures())
    try:
        detail = check.run(site)
    except Exception as error:
        if check.is_collective and not isinstance(error, Finding):
            raise
        return verdict_of_error(check.name, error)
    # Such a path falls back on its reference, so the check itself sees nothing wrong.
    if fallen := dict(dispatch.failures()[known:]):
        causes = [
            f"The fast {name} failed its check ({' '.join(why.split())})." for name, why in fallen.items()
        ]
        return Verdict(check.name, False, " ".join([*causes, WAY_OUT]))
    return Verdict(check.name, True, detail)
