import importlib
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from wcacl_fast.ops import dispatch, native
from wcacl_fast.ops.dispatch import FastPath

CPU = torch.device("cpu")
ATTENTION = [
    f"{tokens}{kind}attention" for tokens in ("", "first-token ") for kind in ("", "local ", "relative ")
]


def square(x):
    return x * x


def path_to(fast):
    return FastPath("square", fast, square, lambda random: [(random(9).requires_grad_(),)])


def raises(x):
    raise RuntimeError("no compiler")


def changes_its_argument(x):
    out = x.clone().square()
    x.data += 1
    return out


@pytest.fixture
def real_paths():
    for module in ("attention", "optimizer", "reptile", "spans"):
        importlib.import_module(f"wcacl_fast.ops.{module}")
    return {name: path for name, path in dispatch._PATHS.items() if name != "square"}


def test_a_correct_path_is_checked_once_and_leaves_the_generator_alone():
    calls = []

    def fast(x):
        calls.append(torch.rand(1))
        return x.square()

    path, state = path_to(fast), torch.get_rng_state()
    assert path.checked(CPU, torch.float32) is path.checked(CPU, torch.float32) is fast
    assert len(calls) == 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "fast",
    [raises, changes_its_argument, lambda x: x * x + 0.1, lambda x: x * x.detach(), lambda x: x * torch.nan],
    ids=["error", "argument", "output", "gradient", "nan"],
)
def test_a_faulty_path_gives_one_warning_and_the_reference(fast):
    path = path_to(fast)
    with pytest.warns(RuntimeWarning, match="The fast square failed its check") as caught:
        assert path.checked(CPU, torch.float32) is path.checked(CPU, torch.float32) is square
    assert len(caught) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_first_use_without_gradients(mode):
    with mode():
        assert path_to(torch.square).checked(CPU, torch.float32) is torch.square


def test_first_use_inside_activation_checkpointing():
    path, x = path_to(torch.square), torch.ones(3, requires_grad=True)
    checkpoint(lambda x: path.checked(CPU, x.dtype)(x), x, use_reentrant=False).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("name", [*ATTENTION, "blend", "span search", "blended span search", "Reptile"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_honest_rounding_passes_the_check(real_paths, name, dtype):
    assert real_paths[name].checked(CPU, dtype) is real_paths[name].fast


def test_first_use_under_another_default_device():
    with torch.device("meta"):
        assert path_to(torch.square).checked(CPU, torch.float32) is torch.square


def without_dropout(attend):
    return lambda *arguments: attend(*arguments[:-3], None, *arguments[-2:])


def unscaled(attend):
    return lambda *arguments: attend(*arguments) * (1 - (arguments[-3].p if arguments[-3] else 0))


def with_another_mask_backwards(attend):
    def faulty(*arguments):
        other = attend(*arguments)
        return attend(*arguments).detach() + (other - other.detach())

    return faulty


@pytest.mark.parametrize("fault", [without_dropout, unscaled, with_another_mask_backwards])
@pytest.mark.parametrize("name", ATTENTION)
def test_faulty_attention_dropout_fails_the_check(real_paths, name, fault):
    path = replace(real_paths[name], name="square", fast=fault(real_paths[name].fast))
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert path.checked(CPU, torch.float32) is path.reference


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("local attention", lambda window, positions: (window + 1, positions)),
        ("first-token local attention", lambda window, positions: (window - 1, positions)),
        ("relative attention", lambda window, positions: (window, None)),
        ("first-token relative attention", lambda window, positions: (window, None)),
    ],
)
def test_attention_that_mistakes_its_options_fails_the_check(real_paths, name, fault):
    real = real_paths[name]
    path = replace(real, name="square", fast=lambda *x: real.fast(*x[:-2], *fault(*x[-2:])))
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert path.checked(CPU, torch.bfloat16) is path.reference


def test_a_build_without_cuda_warns_once_and_uses_the_references(real_paths, monkeypatch):
    monkeypatch.setattr(native, "has_cuda", lambda: False)
    dispatch._warn_of_a_build_without_cuda.cache_clear()
    paths = [
        real_paths[name] for name in ("optimiser", "Reptile", "blend", "span search", "blended span search")
    ]
    with pytest.warns(RuntimeWarning, match="built without CUDA") as caught:
        for path in paths * 2:
            assert path.checked(torch.device("cuda", 0), torch.float32) is path.reference
    assert len(caught) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_gpu_path_passes_its_check(real_paths, dtype):
    dispatch.prepare(torch.device("cuda"), dtype)
    like = torch.empty(0, device="cuda", dtype=dtype)
    assert [name for name, path in real_paths.items() if path.pick(like) is not path.fast] == []
