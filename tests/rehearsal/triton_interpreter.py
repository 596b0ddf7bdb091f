"""Runs Inductor's Triton kernels on a CPU, in a process that was started with TRITON_INTERPRET=1."""

import pkgutil
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import toy_models
from torch import nn

from wcacl_fast import ops
from wcacl_fast.batching.packing import Shape, pack
from wcacl_fast.model.encoders import PACKED
from wcacl_fast.model.encoders.packed import Turn
from wcacl_fast.ops import compiled, dispatch, mode
from wcacl_fast.ops.attention import Rotary
from wcacl_fast.ops.dropout import Dropout

for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    import_module(module.name)  # which registers its ops

WIDTH, HEAD_SIZE = 312, 26  # not powers of two, so that every block has a masked tail
ROWS = (37, 2)  # the kernel is built for the first, and has to serve the second


class Inputs:
    def __init__(self, rows, dtype, p):
        self.rows, self.dtype = rows, dtype
        self.dropout = Dropout(p, torch.tensor(-(7**22)), 5) if p else None

    def matrix(self, width=WIDTH):
        return torch.randn(self.rows, width, dtype=self.dtype, requires_grad=True)

    def stream(self):
        return torch.randn(self.rows, WIDTH, requires_grad=True)  # pre-norm layers add in fp32

    def rotary(self):
        return Rotary.at(torch.arange(self.rows), HEAD_SIZE, 10_000)

    def fixed(self, dtype=None):
        """What no gradient passes through."""
        return (torch.randn(self.rows, WIDTH) * 100).to(dtype or self.dtype)

    def vector(self, width=WIDTH):
        return nn.Parameter(torch.randn(width, dtype=self.dtype))

    def layer(self):
        """The arguments of one of BERT's, on two sequences."""
        model = toy_models.random_model("bert", width=24, num_hidden_layers=1)
        [layer] = PACKED["bert"](model.config, model.state_dict()).layers.to(self.dtype)
        batch = pack([], lambda _: Shape(self.rows + 3, 2, self.rows + 3))
        x = torch.randn(self.rows + 3, 24, dtype=self.dtype, requires_grad=True)
        return layer, x, Turn(batch, None, False, ()), None, (None,) * 3


# The arguments of each compiled op, by its name.
CASES = {
    "dropout": lambda x: (x.matrix(), x.dropout),
    "bias and GELU": lambda x: (x.matrix(), x.vector()),
    "LayerNorm": lambda x: (x.matrix(), x.vector(), x.matrix(), x.vector(), x.vector(), 1e-5, x.dropout),
    "GeGLU": lambda x: (x.matrix(2 * WIDTH),),
    "rotary positions": lambda x: (x.matrix(3 * WIDTH), None, x.rotary()),
    "plain LayerNorm": lambda x: (x.stream(), x.vector(), None, 1e-5),
    "sum and LayerNorm": lambda x: (
        x.matrix(),
        x.vector(),
        x.stream(),
        x.vector(),
        x.vector(),
        1e-5,
        x.dropout,
    ),
    "layer": Inputs.layer,
    "int8 peaks": lambda x: (x.fixed(),),
    "int8 smoothing": lambda x: (x.fixed(), torch.rand(WIDTH), torch.rand(WIDTH).round(decimals=1)),
    "int8 rows": lambda x: (x.fixed(),),
    "int8 columns": lambda x: (x.fixed(), torch.rand(WIDTH) + 500),
    "int8 rescaling": lambda x: (
        x.fixed(torch.int32),
        torch.rand(x.rows, 1),
        torch.rand(WIDTH),
        x.fixed(),
        True,
    ),
}


def prepare():
    import triton.language as tl
    from torch._inductor import config
    from triton.language.extra import libdevice

    config.cpu_backend = "triton"
    # Inductor splits long expressions later on a CPU. These are a GPU's limits.
    config.realize_opcount_threshold = 30
    config.realize_acc_reads_threshold = 8
    config.compile_threads = 1
    config.cpp.vec_isa_ok = False  # or it would compile C++ to find out
    torch.compiler.config.force_disable_caches = True
    torch.utils._triton.triton_hash_with_backend = lambda: "interpreted"  # the real one asks the driver
    # The interpreter has no libdevice, which is NVIDIA's library of mathematics.
    for name in ("erf", "exp", "rsqrt"):
        setattr(libdevice, name, lambda x, name=name: getattr(tl, name)(x))
    libdevice.nearbyint = lambda x: tl.floor(x + 0.5)
    dispatch._TOLERANCES[torch.float32] = 1e-5  # there is no TF32 here
    warnings.filterwarnings("ignore", "Could not find an active CPU backend|.*force_disable_caches")
    warnings.filterwarnings("error", "The fast")


def interpret(name, dtype, p, training):
    """Compares the op's outputs and gradients with its reference's. Returns the source of each kernel."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    op, run, sources = compiled.REGISTERED[name], CachingAutotuner.run, set()

    def noted(kernel, *arguments, **named):
        sources.add(Path(kernel.filename).read_text())
        return run(kernel, *arguments, **named)

    plain = compiled.uncompiled()(op.reference)
    torch.manual_seed(0)
    with (
        mock.patch.object(CachingAutotuner, "run", noted),
        mode.using_kernels(mode.COMPILED),
        torch.set_grad_enabled(training),
    ):
        for rows in ROWS:
            arguments = CASES[name](Inputs(rows, dtype, p))
            dispatch.assert_same_effects(partial(op.run, torch.device("cpu"), (dtype, p)), plain, arguments)
    return sorted(sources)
