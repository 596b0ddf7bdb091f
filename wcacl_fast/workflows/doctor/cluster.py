"""Whether the ranks reach each other, and see the same settings."""

import os
import socket

import torch.distributed as dist

from wcacl_fast.training.ranks import interfaces, variables
from wcacl_fast.training.ranks.meeting import connect_devices
from wcacl_fast.workflows.doctor.check import Finding
from wcacl_fast.workflows.doctor.site import Site


def connection(site: Site) -> str:
    ranks = site.ranks
    connect_devices(ranks)
    if ranks.size == 1:
        return "One rank. To check several, start this command with the launcher."
    nodes = dict.fromkeys(ranks.everyones(f"{socket.gethostname()} ({os.environ.get(interfaces.VARIABLE)})"))
    return f"{ranks.size} ranks reach each other over {dist.get_backend()}, on {', '.join(nodes)}."


def same_variables(site: Site) -> str:
    if difference := variables.difference(site.ranks):
        raise Finding(difference)
    values = [f"{name}={value}" for name, value in variables.local_values().items() if value]
    seen = (
        f"Every rank has {', '.join(values)}." if values else "No variable of the caches or kernels is set."
    )
    return " ".join(filter(None, [seen, variables.possible_loss()]))
