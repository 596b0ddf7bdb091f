"""Our fp32 matrix product against PyTorch's, in every layout and around every size of tile and block."""

import pytest
import torch

from wcacl_fast.ops import native
from wcacl_fast.ops.product import _product

LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "gaps": lambda rows, columns: torch.randn(rows, 2 * columns + 1)[:, 1::2],
    "repeated": lambda rows, columns: torch.randn(1, columns).expand(rows, columns),
}


@pytest.fixture(params=native.instruction_sets(), autouse=True)
def instruction_set(request):
    before = native.instruction_set()
    native.set_instruction_set(request.param)
    yield
    native.set_instruction_set(before)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (5, 7, 15), (6, 384, 16), (121, 385, 129), (250, 790, 71)], ids=str
)
@pytest.mark.parametrize("add", [False, True])
def test_it_equals_pytorch_and_writes_nothing_beyond_its_output(sizes, add):
    torch.manual_seed(0)
    rows, depth, columns = sizes
    for left in LAYOUTS.values():
        for right in LAYOUTS.values():
            a, b = left(rows, depth), right(depth, columns)
            whole = torch.full((rows + 2, columns), 1.0 if add else torch.nan)
            _product(a, b, whole[1:-1], add)
            expected = (a.double() @ b.double() + add).float()
            torch.testing.assert_close(whole[1:-1], expected, rtol=0, atol=1e-5 * depth**0.5)
            assert whole[[0, -1]].nan_to_num(1).eq(1).all()


def test_the_number_of_threads_changes_no_bit():
    a, b, outs, before = (
        torch.randn(300, 500),
        torch.randn(500, 200),
        torch.empty(3, 300, 200),
        torch.get_num_threads(),
    )
    for threads, out in enumerate(outs, 1):
        torch.set_num_threads(threads)
        _product(a, b, out, False)
    torch.set_num_threads(before)
    assert outs.eq(outs[0]).all()


@pytest.mark.parametrize(
    "shapes", [((2, 3), (4, 2), (2, 2)), ((2, 0), (0, 2), (2, 2)), ((2, 3), (3, 2), (3, 2))]
)
def test_shapes_that_do_not_fit_are_refused(shapes):
    with pytest.raises(ValueError, match="must be"):
        _product(*map(torch.ones, shapes), False)
