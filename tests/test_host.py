"""As a library, the package leaves the process as it found it."""

import subprocess
import sys

from toy_run import write_experiment

HOST = """
import ctypes, logging, sys
import torch, transformers
from huggingface_hub.utils import are_progress_bars_disabled
from wcacl_fast import api

class Info(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena ordblks smblks hblks hblkhd a b c d e".split()]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype, libc.malloc.restype = Info, ctypes.c_void_p
libc.mallopt(-3, 1 << 20)  # the host's own choice: blocks from 1 MiB on are mapped

def maps_large_blocks():
    before = libc.mallinfo2().hblks
    [libc.malloc(30 << 20) for _ in range(20)]
    return libc.mallinfo2().hblks > before

def state():
    return [
        maps_large_blocks(),
        transformers.logging.get_verbosity(),
        transformers.logging.is_progress_bar_enabled(),
        are_progress_bars_disabled(),
        logging.getLogger("wcacl_fast").level,
        torch.get_num_threads(),
        torch.get_rng_state().tolist(),
    ]

before = state()
run = api.train(api.load_experiment(sys.argv[1]), "run")
list(api.load_run("run").predict("moods-dev.csv"))
run.evaluate()
run.export("exported")
print([now == then for now, then in zip(state(), before)])

from wcacl_fast.cli import main
main(["predict", "run", "moods-dev.csv", "--out", "answers.jsonl"])
print(before[0], maps_large_blocks())
"""


def test_only_the_command_line_changes_the_process(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 2})
    host = subprocess.run([sys.executable, "-c", HOST, toy], cwd=tmp_path, capture_output=True, text=True)
    assert host.stdout.splitlines() == [str([True] * 7), "True False"], host.stderr
