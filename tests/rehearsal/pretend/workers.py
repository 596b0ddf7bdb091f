"""Ranks that have a pretend card each, stay up, and run one test's function after another."""

import os
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

from tests.distributed.forked import as_torchrun, forked
from tests.distributed.launched import Launched, serve
from tests.rehearsal import pretend


class Workers(Launched):
    def __init__(self, size, card):
        super().__init__(size)
        self._card = replace(card, count=size)

    def _serving(self, address):
        ranks = ExitStack()
        for variables in as_torchrun(self.size):
            ranks.enter_context(forked(_serve, variables, self._card, address))
        return ranks


def _serve(variables, card, address):
    """DeepSpeed was imported for the CPU, since for CUDA its import would look for nvcc."""
    from deepspeed.accelerator import cuda_accelerator, set_accelerator

    os.environ.update(variables, DS_ACCELERATOR="cuda")
    del os.environ["CUDA_VISIBLE_DEVICES"]
    with mock.patch.object(cuda_accelerator.CUDA_Accelerator, "_init_pynvml"):  # it would find a real card
        set_accelerator(cuda_accelerator.CUDA_Accelerator())
    with pretend.device(card):
        serve(address)
