"""Which of PyTorch's attention kernels the GPU paths may reach, and with what."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from toy_models import adapted, losses, network, random_items, random_model, save

from wcacl_fast.batching.packing import Wanted
from wcacl_fast.inference.packer import Packer
from wcacl_fast.ops import mode
from wcacl_fast.ops.attention import DistanceBias, attention_reference, first_token_attention_reference, gpu
from wcacl_fast.ops.attention.cudnn import without_cudnn
from wcacl_fast.ops.dispatch import FastPath
from wcacl_fast.training.ranks import Ranks

OFFSETS = torch.tensor([0, 3, 60, 61], dtype=torch.int32)


@pytest.fixture
def calls(monkeypatch):
    """For each call of `scaled_dot_product_attention`: whether cuDNN could take it, and the head size."""
    seen, stock = [], F.scaled_dot_product_attention

    def noted(q, *others, **named):
        seen.append((torch.backends.cuda.cudnn_sdp_enabled(), q.shape[-1]))
        return stock(q, *others, **named)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noted)
    yield seen
    assert torch.backends.cuda.cudnn_sdp_enabled()


def every_token(cpu, size, *options):
    return cpu.random(61, 6 * size), cpu.random(6 * size), OFFSETS, 2, 57, None, *options


def first_tokens(cpu, size, *options):
    return cpu.random(3, 2 * size), cpu.random(61, 4 * size), *every_token(cpu, size, *options)[1:]


BOTH = pytest.mark.parametrize(
    ("fast", "reference", "inputs"),
    [
        (gpu._library_attention, attention_reference, every_token),
        (gpu._library_first_token_attention, first_token_attention_reference, first_tokens),
    ],
    ids=["every", "first"],
)


@BOTH
@pytest.mark.parametrize(("window", "relative"), [(None, False), (4, False), (None, True)])
def test_masked_attention_gets_filled_heads_and_no_cudnn(
    cpu, calls, fast, reference, inputs, window, relative
):
    positions = DistanceBias(cpu.random(2, 113)) if relative else None
    cpu.assert_same(fast, reference, *inputs(cpu, 17, window, positions))
    assert calls == [(False, 24)]


@BOTH
@pytest.mark.parametrize("size", [17, 23, 64])
def test_flash_gets_filled_heads_and_the_scale_of_their_true_size(
    cpu, monkeypatch, fast, reference, inputs, size
):
    def flash(q, k, v, q_offsets, k_offsets, *_, scale=None, **__):
        assert q.shape[2] % 8 == 0
        spans = zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True)
        sequences = [(q[a:b], k[c:d], v[c:d]) for (a, b), (c, d) in spans]
        outputs = [
            F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in qkv), scale=scale)
            for qkv in sequences
        ]
        return [torch.cat(outputs, 1).transpose(0, 1)]

    monkeypatch.setattr(gpu, "_fits_flash", lambda q: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    cpu.assert_same(fast, reference, *inputs(cpu, size))


def test_masked_attention_compiles_whole_and_without_cudnn(cpu):
    def backend(graph, _):
        switches = [node for node in graph.graph.nodes if "_sdpa_kernel" in str(node.target)]
        allowed.append({node.args[0] for node in switches[0].args[0]})
        return graph

    allowed = []
    compiled = torch.compile(gpu._library_attention, fullgraph=True, backend=backend)
    cpu.assert_same(compiled, attention_reference, *every_token(cpu, 17))
    assert allowed == [{"FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"}]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_padded_encoder_avoids_cudnn_also_when_it_recomputes(tmp_path, calls):
    model = network(save(random_model("camembert"), tmp_path))
    model.encoder.recompute_activations()
    losses(model, random_items([3, 9]), torch.tensor(1)).sum().backward()
    assert [allowed for allowed, _ in calls] == [False] * 4


def test_a_padded_encoder_takes_no_kernels_from_the_hub(tmp_path):
    assert not network(save(random_model("camembert"), tmp_path)).encoder.backbone.use_kernels


def test_blocks_that_overlap_as_in_threads_leave_the_switch_as_it_was():
    first, second = without_cudnn(), without_cudnn()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("width", "sizes"), [(34, [21]), (300, [2, 19])])
def test_passes_count_the_padding_of_an_adapter_whose_heads_flash_refuses(
    tmp_path, monkeypatch, width, sizes
):
    monkeypatch.setattr(FastPath, "checked", lambda path, *_: path.fast)
    monkeypatch.setattr(gpu, "_fits_flash", lambda q: q.shape[2] <= 128)
    model = adapted(save(random_model("bert"), tmp_path), "pals", pal_width=width)
    with mode.using_kernels(mode.COMPILED):
        packer = Packer(model, Ranks(torch.device("cpu")), max_tokens=100)
    assert [len(indices) for indices, _ in packer.passes(random_items([50] + [2] * 20), Wanted())] == sizes
