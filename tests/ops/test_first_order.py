import pytest
import torch

from wcacl_fast.ops import mode
from wcacl_fast.ops.attention import attention
from wcacl_fast.ops.dropout import Dropout, dropout
from wcacl_fast.ops.geglu import geglu
from wcacl_fast.ops.gelu import bias_gelu
from wcacl_fast.ops.layer_norm import residual_layer_norm
from wcacl_fast.ops.pre_norm import add_layer_norm, layer_norm

ONES = torch.ones(6)
OPS = {
    "attention": lambda x: attention(x, ONES, torch.tensor([0, 4], dtype=torch.int32), 1, 4, None),
    "dropout": lambda x: dropout(x, Dropout(0.1, torch.tensor(0), 0)),
    "bias_gelu": lambda x: bias_gelu(x, ONES),
    "residual_layer_norm": lambda x: residual_layer_norm(x, ONES, x, ONES, ONES, 1e-5, None),
    "geglu": geglu,
    "layer_norm": lambda x: layer_norm(x, ONES, None, 1e-5),
    "add_layer_norm": lambda x: add_layer_norm(x, None, x, ONES, None, 1e-5, None)[0],
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_second_derivative_is_refused_and_the_remedy_works(cpu, op):
    x = cpu.random(4, 6)
    with pytest.raises(RuntimeError, match=r"no second derivative.*WCACL_KERNELS=reference"):
        torch.autograd.grad(op(x).sum(), x, create_graph=True)
    with mode.using_kernels(mode.REFERENCE):
        (slope,) = torch.autograd.grad(op(x).pow(3).sum(), x, create_graph=True)
        assert torch.autograd.grad(slope.sum(), x)[0].any()
