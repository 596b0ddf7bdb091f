"""Two nodes, as network namespaces joined by a veth pair. As on Debian, each knows itself as 127.0.1.1.

A namespace lasts as long as the process that holds it, which ends when its input closes. So nothing is left
behind even if the test is killed, and nothing is ever added to the machine's own network.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest
import toy_run

from tests.distributed.launched import PATIENCE, ROOT, environment, process_tree
from tests.distributed.runs import ALONE, assert_same_run, run
from tests.distributed.test_doctor import assert_healthy, examined
from wcacl_fast.training.ranks import interfaces

ADDRESSES = {"node0": "10.213.0.1", "node1": "10.213.0.2"}
NAMESPACES = ("--net", "--uts", "--mount")
CLONE_FS = 0x200


def inside(holder):
    return ["nsenter", f"--target={holder}", *NAMESPACES, f"--wd={ROOT}"]


@pytest.fixture(scope="module")
def nodes(require, tmp_path_factory):
    """The ids of the processes that hold them."""
    if os.geteuid() or not shutil.which("unshare") or subprocess.call(["unshare", *NAMESPACES, "true"]):
        pytest.skip("making network namespaces needs root, and in a container CAP_SYS_ADMIN")
    require(shutil.which("ip"), "iproute2")
    with ExitStack() as stack:
        holders = []
        for name in ADDRESSES:
            hosts, known = tmp_path_factory.mktemp(name) / "hosts", ADDRESSES | {name: "127.0.1.1"}
            hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{known[each]} {each}\n" for each in known))
            script = f"hostname {name} && mount --bind {hosts} /etc/hosts && echo ready && exec cat"
            command = ["unshare", *NAMESPACES, "sh", "-c", script]
            holder = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True))
            assert holder.stdout.readline() == "ready\n"
            holders.append(holder.pid)

        def ip(holder, arguments):
            subprocess.run([*inside(holder), "ip", *arguments.split()], check=True)

        ip(holders[0], f"link add name cable0 type veth peer name cable1 netns {holders[1]}")
        for number, (holder, address) in enumerate(zip(holders, ADDRESSES.values(), strict=True)):
            ip(holder, f"address add {address}/24 dev cable{number}")
            ip(holder, f"link set cable{number} up")
            ip(holder, "link set lo up")
        yield holders


def test_training_under_the_launcher(nodes, tmp_path):
    train = {"steps": 4, "optimizer": "sgd", "lr": 0.1, "log_every": 1}
    experiment = toy_run.write_experiment(tmp_path, model={"dropout": 0.0}, train=train)
    (tmp_path / "hostfile").write_text("".join(f"{name} slots=1\n" for name in ADDRESSES))
    launcher = ["deepspeed", "--hostfile", tmp_path / "hostfile", "--no_ssh", "--master_addr", "node0"]
    script = ["wcacl_fast/train.py", experiment, "--out", tmp_path / "run", "--ds_config", "ds.json"]
    options = {"env": environment(), "stdout": PIPE, "stderr": STDOUT, "text": True}
    with ExitStack() as stack:
        launchers = [
            stack.enter_context(
                process_tree([*inside(node), *launcher, f"--node_rank={n}", *script], **options)
            )
            for n, node in enumerate(nodes)
        ]
        outputs = [process.communicate(timeout=PATIENCE)[0] for process in launchers]
    assert [process.returncode for process in launchers] == [0, 0], outputs
    assert "2 rank(s)" in outputs[0] and ".deepspeed_env" in outputs[0]
    start = run(ALONE, experiment, tmp_path / "start", overrides=["train.steps=0"])
    assert_same_run(tmp_path / "run", run(ALONE, experiment, tmp_path / "plain"), start)


def move_to_its_node(nodes, rank):
    """What `nsenter` does, for a rank that has its imports already."""
    libc = ctypes.CDLL(None)
    assert libc.unshare(CLONE_FS) == 0
    for kind in ("net", "uts", "mnt"):
        with Path(f"/proc/{nodes[rank]}/ns/{kind}").open() as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0


def doctor(nodes, folder, *flags, prepare=move_to_its_node, **variables):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"} | variables
    return examined(
        folder, [shared | {"RANK": rank} for rank in "01"], *flags, prepare=partial(prepare, nodes)
    )


@pytest.mark.parametrize("master", ["node0", ADDRESSES["node0"]], ids=["by name", "by address"])
def test_the_doctor(nodes, tmp_path, master):
    found = doctor(nodes, tmp_path, MASTER_ADDR=master)
    assert_healthy(found, ranks=2)
    assert "node0 (cable0), node1 (cable1)" in found.details["ranks"]


def test_the_users_interface_stands_even_if_it_is_wrong(nodes, tmp_path):
    found = doctor(nodes, tmp_path, "--wait", 5, GLOO_SOCKET_IFNAME="lo")
    assert found.statuses == [1, 1]
    assert "from interface lo of node0" in found.failed["ranks"]
    assert "Set GLOO_SOCKET_IFNAME to the interface that joins the nodes" in found.failed["ranks"]


def leave_the_choice_to_gloo(nodes, rank):
    move_to_its_node(nodes, rank)
    interfaces.choose_interface = lambda *_: None


def test_gloo_by_itself_cannot_join_these_nodes(nodes, tmp_path):
    found = doctor(nodes, tmp_path, "--wait", 5, prepare=leave_the_choice_to_gloo)
    assert found.statuses == [1, 1] and "cannot connect" in found.failed["ranks"]
    assert "127.0.1.1" in "".join(found.outputs)
