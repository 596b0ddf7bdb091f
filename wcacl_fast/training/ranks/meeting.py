"""From processes that a launcher has started to ranks that can reach each other."""

import atexit
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from threading import Timer
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from wcacl_fast.errors import Failure, InputError, TrainingError
from wcacl_fast.hardware import default_device
from wcacl_fast.hardware.ranks import Ranks, single
from wcacl_fast.training.ranks import interfaces, launchers, variables
from wcacl_fast.training.ranks.faults import cause_of, network_fault
from wcacl_fast.training.wheel import require_fitting_wheel

log = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 60
_MISSING_SHOWN = 8

_met: Ranks | None = None


@contextmanager
def join(deepspeed: bool) -> Iterator[Ranks]:
    """Meets the other ranks that a launcher started. With no launcher there is one."""
    if not deepspeed:
        if (size := launchers.world_size()) > 1:
            raise InputError(
                f"{size} ranks were started, but only DeepSpeed joins them. Add --ds_config ds.json."
            )
        ranks = single()
        require_fitting_wheel(ranks.device)
        yield ranks
        return
    ranks = meet()
    with keeping_contact(ranks, "Continue with --resume."):
        with ranks.together():
            require_fitting_wheel(ranks.device)
        connect_devices(ranks)
        if (difference := variables.difference(ranks)) and ranks.leads:
            log.warning("%s", difference)
        elif (loss := variables.possible_loss()) and ranks.leads:
            log.info("%s", loss)
        yield ranks


def meet(wait: timedelta = default_pg_timeout) -> Ranks:
    """Connects the hosts. Once in a process, since DeepSpeed holds on to the first group that it sees."""
    global _met
    if _met is None:
        launchers.adopt_variables()
        device = _take_device()
        rank, size = (int(os.environ["RANK"]), launchers.world_size()) if "RANK" in os.environ else (0, 1)
        store, addresses = _roll_call(rank, size, wait)
        _met = Ranks(device, rank, size, _connect_hosts(device, store, rank, addresses, wait))
    return _met


def connect_devices(ranks: Ranks) -> None:
    """NCCL connects at its first use. Let that be here, where nothing else can get the blame."""
    remedy = (
        "Give each rank a GPU of its own, and set NCCL_SOCKET_IFNAME to the interface that joins the nodes. "
        "NCCL_DEBUG=INFO tells more."
    )
    # A stalled NCCL ends the process after ten minutes, with no exception that could carry the remedy.
    stalled = f"warning: rank {ranks.rank} has not reached the other ranks' GPUs yet. {remedy}"
    reminder = Timer(_SECONDS_TO_CONNECT, print, [stalled], {"file": sys.stderr, "flush": True})
    reminder.start()
    try:
        number = torch.tensor(ranks.rank + 1, device=ranks.device)
        dist.all_reduce(number)
        total = int(number)
    except dist.DistBackendError as error:
        raise TrainingError(
            f"rank {ranks.rank} cannot reach the other ranks' GPUs ({cause_of(error)}). {remedy}"
        ) from error
    finally:
        reminder.cancel()
    if total != (due := ranks.size * (ranks.size + 1) // 2):
        raise TrainingError(
            f"a sum over the ranks came to {total} on rank {ranks.rank}, and not to {due}: data is damaged "
            "between the devices. Try NCCL_P2P_DISABLE=1."
        )


@contextmanager
def keeping_contact(ranks: Ranks, remedy: str) -> Iterator[None]:
    """Makes a fault of the network one message."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Failure) or (fault := network_fault(error)) is None:
            raise
        raise TrainingError(
            f"rank {ranks.rank} lost contact with another rank ({cause_of(fault)}). If that one has stopped, "
            f"its own output tells why; if not, check the network. {remedy}"
        ) from error
    finally:
        atexit.unregister(dist.destroy_process_group)  # after a failure it could wait for a rank that is gone
    atexit.register(dist.destroy_process_group)


def _take_device() -> torch.device:
    local_rank = int(os.environ["LOCAL_RANK"])
    on_cpu = os.environ.get("DS_ACCELERATOR") == "cpu"  # the launcher overwrites CUDA_VISIBLE_DEVICES
    device = torch.device("cpu") if on_cpu else default_device(local_rank)
    launchers.set_local_rank(local_rank if device.type == "cpu" else device.index)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:
        neighbours = launchers.ranks_on_this_node() or 1  # `torchrun` and `srun` set limits themselves
        torch.set_num_threads(max(torch.get_num_threads() // neighbours, 1))
    return device


def _roll_call(rank: int, size: int, wait: timedelta) -> tuple[dist.Store, list[str]]:
    """The store at MASTER_ADDR, and the address from which each rank has reached it."""
    if size == 1:
        return dist.HashStore(), [interfaces.LOOPBACK]
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(
            f"{size} ranks were started, but MASTER_ADDR is {host!r} and MASTER_PORT is {port!r}. Set them "
            "to the node of rank 0 and a free port on it."
        )
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"  # else torchrun does
    keys = [f"wcacl/address/{each}" for each in range(size)]
    try:
        address = interfaces.address_facing(host)
        store = dist.TCPStore(host, int(port), size, serves, wait, wait_for_workers=False, multi_tenant=True)
        store.set(keys[rank], address)
        try:
            store.wait(keys)
        except dist.DistStoreError:
            if missing := [each for each, key in enumerate(keys) if not store.check([key])]:
                raise _never_arrived(missing, f"{host}:{port}", wait) from None
        return store, [value.decode() for value in store.multi_get(keys)]
    except (dist.DistError, OSError) as error:
        remedy = (
            "Give the launcher a free --master_port, or set MASTER_ADDR and MASTER_PORT."
            if serves
            else f"Check that rank 0 is running, that {socket.gethostname()} knows its node as {host}, and "
            "that no firewall closes that port."
        )
        raise InputError(
            f"the ranks cannot meet at {host}:{port}, says rank {rank} ({cause_of(error)}). {remedy}"
        ) from error


def _never_arrived(missing: list[int], place: str, wait: timedelta) -> InputError:
    named = ", ".join(map(str, missing[:_MISSING_SHOWN]))
    more = f" and {len(missing) - _MISSING_SHOWN} more" * (len(missing) > _MISSING_SHOWN)
    return InputError(
        f"rank {named}{more} did not arrive at {place} within {wait.total_seconds():g} s. Look at the output "
        "there. Check that every node has started, that MASTER_ADDR is an address that all of them reach, "
        "and that no firewall closes that port."
    )


def _connect_hosts(
    device: torch.device, store: dist.Store, rank: int, addresses: list[str], wait: timedelta
) -> dist.ProcessGroup:
    on_gpu = device.type == "cuda"
    try:
        interfaces.choose_interface(addresses[rank], addresses)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=len(addresses),
            timeout=None if on_gpu else wait,
        )
        hosts = dist.new_group(backend="gloo", timeout=wait)
    except (RuntimeError, OSError) as error:
        raise InputError(
            f"rank {rank} met the others, but cannot connect to them from interface "
            f"{os.environ.get(interfaces.VARIABLE)} of {socket.gethostname()} ({cause_of(error)}). Set "
            f"{interfaces.VARIABLE} to the interface that joins the nodes, and open all ports between them."
        ) from error
    # `wait` was for arriving. From now on, this is how long a rank may show no progress.
    connections: list[Any] = [store, hosts] if on_gpu else [store, hosts, dist.group.WORLD]
    for connection in connections:
        connection.set_timeout(default_pg_timeout)
    return hosts
