"""Settings in the environment, which a launcher does not carry to other nodes unless it is told to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from wcacl_fast.errors import InputError
from wcacl_fast.hardware.ranks import Ranks
from wcacl_fast.training.ranks import launchers

_NAMES = ("HF_HOME", "HF_HUB_OFFLINE", "WCACL_CACHE", "WCACL_KERNELS")
_REMEDY = "as NAME=VALUE lines in .deepspeed_env, or with mpirun's -x NAME"


def local_values() -> dict[str, str | None]:
    return {name: os.environ.get(name) or None for name in _NAMES}


def difference(ranks: Ranks) -> str | None:
    """Collective. What the first rank to disagree with rank 0 disagrees on, and the remedy."""
    first, *others = ranks.everyones(local_values())
    for rank, values in enumerate(others, start=1):
        if differing := [
            f"{name} is {_shown(first[name])} on rank 0, but {_shown(value)} on rank {rank}"
            for name, value in values.items()
            if value != first[name]
        ]:
            return f"{'; '.join(differing)}. Give every rank the same, {_REMEDY}."
    return None


def possible_loss() -> str | None:
    """Under a hostfile even rank 0 starts over SSH, so that no rank can know what the user's shell had."""
    unset = [name for name, value in local_values().items() if value is None]
    if not unset or launchers.ranks_on_this_node() in (None, launchers.world_size()):
        return None
    return (
        f"Not set for this rank: {', '.join(unset)}. The launcher does not carry your shell's variables to "
        f"the nodes: pass on those that you use, {_REMEDY}."
    )


@contextmanager
def naming_lost_variables() -> Iterator[None]:
    """Around the loading of the encoder and the data, which those variables help to find."""
    try:
        yield
    except InputError as error:
        if loss := possible_loss():
            raise InputError(f"{error} {loss}") from error
        raise


def _shown(value: str | None) -> str:
    return "not set" if value is None else repr(value)
