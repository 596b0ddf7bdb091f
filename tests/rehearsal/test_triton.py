"""The Triton kernels that Inductor writes for the compiled ops give the right values, and build for cards."""

import re
import runpy
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

import pytest
import torch

from tests.rehearsal.triton_interpreter import CASES, interpret, prepare
from wcacl_fast.ops import compiled

CARDS = {torch.float32: (75, 90), torch.float16: (75, 90), torch.bfloat16: (90,)}  # sm_75 has no bf16
# dtype, dropout rate, training. Dropout's hash takes Inductor long to compile, so only one use has it.
USES = [
    (torch.float32, 0.0, True),
    (torch.float16, 0.1, True),
    (torch.bfloat16, 0.0, True),
    (torch.bfloat16, 0.0, False),
]
FEWER_USES = {
    "int8": [(torch.bfloat16, 0.0, False)],  # its own backward pass calls the same ops
    "layer": [(torch.float32, 0.0, True)],  # it takes as long as all the others
}
VARIANTS = [
    (name, dtype, p, training)
    for name in CASES
    for dtype, p, training in FEWER_USES.get(name.split()[0], USES)
    if p or name != "dropout"
]


@pytest.fixture(scope="module")
def interpreter(require, tmp_path_factory):
    """Another process, since Triton chooses between interpreting and compiling on import."""
    require(find_spec("triton"), "Triton, which `make rehearse` installs")
    with (
        pytest.MonkeyPatch.context() as patch,
        ProcessPoolExecutor(1, get_context("spawn")) as process,
    ):
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            patch.setenv(variable, str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("TRITON_INTERPRET", "1")
        process.submit(prepare).result()
        patch.delenv("TRITON_INTERPRET")
        yield process


def build(source, capability, path):
    """With the first block sizes that Inductor would try on such a card."""
    import triton
    from triton.backends.compiler import GPUTarget

    card = f"DeviceProperties('cuda', 0, 64, {capability}, {capability // 10}, 65536, 1024, 1024, 32)"
    source = source.replace("triton_helpers.set_driver_to_cpu()", "")
    path.write_text(re.sub(r"DeviceProperties\(.*?\)", card, source))
    kernel = runpy.run_path(str(path))[re.search(r"^def (triton_\w+)", source, re.MULTILINE)[1]]
    meta, blocks = kernel.triton_meta, kernel.configs[0]
    return triton.compile(
        triton.compiler.ASTSource(
            kernel.fn, meta["signature"], meta["constants"] | blocks.kwargs, meta["configs"][0]
        ),
        GPUTarget("cuda", capability, 32),
        {"num_warps": blocks.num_warps, "num_stages": blocks.num_stages},
    )


def test_every_compiled_op_has_a_case():
    assert set(CASES) == set(compiled.REGISTERED)


@pytest.mark.parametrize(("name", "dtype", "p", "training"), VARIANTS, ids=str)
def test_kernels_match_the_reference_and_build_for_real_cards(
    interpreter, tmp_path, name, dtype, p, training
):
    sources = interpreter.submit(interpret, name, dtype, p, training).result()
    assert len(sources) >= 1 + training  # a kernel for each direction
    for number, source in enumerate(sources):
        for capability in CARDS[dtype]:
            built = build(source, capability, tmp_path / f"kernel_{number}_{capability}.py")
            assert f".target sm_{capability}" in built.asm["ptx"]
            assert built.asm["cubin"].startswith(b"\x7fELF")
