"""The network interface on which gloo listens.

Left alone, gloo offers its peers the address of the host's name. Debian and Ubuntu make that 127.0.1.1, at
which another node finds only itself.
"""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address

import psutil

from wcacl_fast.errors import InputError, suggest

VARIABLE = "GLOO_SOCKET_IFNAME"
LOOPBACK = "127.0.0.1"


def address_facing(host: str) -> str:
    """This node's own address on its route to `host`. Connecting a datagram socket sends nothing."""
    for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    raise OSError(f"this node has no route to {host}")


def choose_interface(local_address: str, everyones: Iterable[str]) -> None:
    """From the addresses with which the ranks face the master. The user's own choice stands."""
    interfaces = psutil.net_if_addrs()
    if chosen := os.environ.get(VARIABLE):
        if unknown := [name for name in chosen.split(",") if name not in interfaces]:
            raise InputError(
                f"{VARIABLE} names {unknown[0]!r}, but {socket.gethostname()} has no such interface. "
                + suggest(unknown[0], interfaces)
            )
        return
    # The master's node may know itself by a loopback address. Then it faces a rank from elsewhere instead.
    outsiders = [address for address in everyones if not ip_address(address).is_loopback]
    if ip_address(local_address).is_loopback:
        local_address = address_facing(outsiders[0]) if outsiders else LOOPBACK
    for name, entries in interfaces.items():
        if any(entry.address.partition("%")[0] == local_address.partition("%")[0] for entry in entries):
            os.environ[VARIABLE] = name  # for the groups that DeepSpeed makes too
            return
