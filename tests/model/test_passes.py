"""However a step's examples are merged, cut or filled, its losses and its gradient stay the same."""

from functools import partial

import numpy as np
import pytest
import torch
import toy_models
from hypothesis import given
from hypothesis import strategies as st
from toy_models import (
    assert_same,
    backend,
    gradients,
    network,
    random_batches,
    random_items,
    random_model,
    save,
)

from wcacl_fast.batching.packing import Shape, Wanted, pack, round_shape
from wcacl_fast.batching.passes import padded_passes, plan_passes
from wcacl_fast.errors import InputError
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.inference.packer import Packer
from wcacl_fast.model.objectives import OBJECTIVES, widened
from wcacl_fast.ops.mode import using_kernels
from wcacl_fast.training.backends.graphs import bucket
from wcacl_fast.training.feeder import Feeder
from wcacl_fast.training.ranks import Ranks

BUCKETS = [partial(bucket, longest=64, pads=pads) for pads in (False, True)]
LENGTHS = st.lists(st.integers(1, 64), max_size=80)


@pytest.fixture(scope="module", params=["bert", "camembert", "mpnet", "deberta-v2", "modernbert"])
def folder(request, tmp_path_factory):
    return save(random_model(request.param), tmp_path_factory.mktemp("model"))


def learned(plain, batches, max_tokens=10_000, step=0):
    feeder = Feeder(plain, max_tokens)
    return feeder.fetch([feeder.learn(batches, seed=0, step=step)]), gradients(plain.network)


@pytest.mark.parametrize("spans", [False, True])
@pytest.mark.parametrize("max_tokens", [10_000, 70, 1])
@pytest.mark.parametrize("rounding", [None, *BUCKETS], ids=["", "bucket", "padded bucket"])
def test_merged_passes_equal_one_pass_per_batch(folder, spans, max_tokens, rounding):
    batches, separate = random_batches(spans=spans), network(folder)
    means = torch.stack([toy_models.losses(separate, items).mean() for items in batches])
    means.mean().backward()

    plain = backend(folder)
    plain.rounding = rounding
    losses, merged = learned(plain, batches, max_tokens)
    np.testing.assert_allclose(losses, means.tolist(), rtol=1e-5)
    assert_same(merged, gradients(separate))
    feeder = Feeder(plain, max_tokens)
    np.testing.assert_allclose(feeder.fetch([feeder.score(batches)]), means.tolist(), rtol=1e-5)


@pytest.mark.parametrize("head", [0, 3])
def test_logits_come_back_in_the_order_of_the_examples(folder, head):
    items, plain = random_items([3, 50, 1, 20, 21], head), backend(folder)
    own = plain.network.heads.heads[head]
    expected = torch.cat([toy_models.logits(plain.network, pack([item]), own) for item in items]).detach()
    actual = NetworkModel(Feeder(plain, max_tokens=55), infer=plain.infer).head_logits(items[0].examples, own)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_recomputed_activations_give_the_same_gradient_with_dropout_on(folder, precision):
    stored, recomputed = (backend(folder, dropout=0.3, precision=precision) for _ in range(2))
    recomputed.network.encoder.recompute_activations()
    expected, actual = (learned(each, random_batches(), max_tokens=100)[1] for each in (stored, recomputed))
    assert_same(actual, expected, tolerance=0)


def test_an_encoder_that_cannot_recompute_says_so(tmp_path):
    with pytest.raises(InputError, match=r"train\.activation_checkpointing: albert"):
        network(save(random_model("albert"), tmp_path)).encoder.recompute_activations()


def test_dropout_depends_on_the_step_and_on_nothing_before_it(folder):
    plain = backend(folder, dropout=0.3)
    first, other, again = (learned(plain, random_batches(), step=step)[0] for step in (5, 6, 5))
    assert (first == again).all()
    assert (first != other).all()


@pytest.mark.parametrize("per_token", [False, True])
def test_a_pass_without_examples_gives_every_parameter_a_gradient_of_zero(folder, per_token):
    model, batch = network(folder, dropout=0.1), pack([], wanted=Wanted(per_token))
    model(batch, torch.tensor(1))[0].backward(batch.weights)
    assert not any(gradient.any() for gradient in gradients(model).values())


@given(LENGTHS, st.integers(1, 4), st.integers(1, 300), st.booleans())
def test_passes_hold_every_sequence_once_and_keep_the_limit(lengths, ranks, max_tokens, pads):
    plans = plan_passes(lengths, ranks, max_tokens, pads)
    assert len(plans) == ranks
    assert len({len(plan) for plan in plans}) == 1
    passes = [indices for plan in plans for indices in plan]
    assert sorted(index for indices in passes for index in indices) == list(range(len(lengths)))
    for own in ([lengths[index] for index in indices] for indices in passes if len(indices) > 1):
        assert (max(own) * len(own) if pads else sum(own)) <= max_tokens


@given(LENGTHS, st.integers(1, 300), st.integers(0, 20))
def test_padded_passes_hold_every_sequence_once_with_little_padding(lengths, max_tokens, most_padding):
    passes = padded_passes(lengths, max_tokens, most_padding)
    assert sorted(index for indices in passes for index in indices) == list(range(len(lengths)))
    for held in ([lengths[index] for index in indices] for indices in passes if len(indices) > 1):
        assert max(held) * len(held) <= min(max_tokens, sum(held) + most_padding)


def test_a_long_sequence_does_not_make_short_ones_pad():
    assert padded_passes([5, 40, 6, 6], 512, most_padding=4) == [[1], [2, 3, 0]]


@pytest.mark.parametrize(
    ("kernels", "device", "dtype", "sizes"),
    [
        ("native", "cpu", torch.float32, [21]),
        ("native", "cpu", torch.float16, [2, 19]),  # as on a GPU before sm_80: 16 bits, and no flash kernel
        ("native", "meta", torch.bfloat16, [2, 19]),
        ("compiled", "cpu", torch.bfloat16, [2, 19]),
        ("reference", "cpu", torch.float32, [2, 19]),
    ],
)
def test_where_attention_pads_the_limit_counts_that(tmp_path, kernels, device, dtype, sizes):
    model = network(save(random_model("bert"), tmp_path)).to(device, dtype)
    with using_kernels(kernels):
        packer = Packer(model, Ranks(torch.device(device)), max_tokens=100)
    assert [len(indices) for indices, _ in packer.passes(random_items([50] + [2] * 20), Wanted())] == sizes


@given(LENGTHS, st.sampled_from([round_shape, *BUCKETS]))
def test_filling_sequences_are_weightless_and_of_a_valid_length(lengths, rounding):
    items = [item._replace(weight=1.0) for item in random_items(lengths)] if lengths else []
    batch = pack(items, rounding)
    packed = batch.offsets.diff().tolist()
    assert packed[: len(lengths)] == lengths
    assert 1 <= min(packed) <= max(packed) <= batch.shape.max_length <= 64
    assert sum(packed) == batch.shape.tokens
    assert batch.weights.tolist() == [1] * len(lengths) + [0] * (len(packed) - len(lengths))


def test_steps_of_glue_sizes_need_few_buckets():
    shapes = {bucket(Shape(tokens, 32, 100), longest=512, pads=False) for tokens in range(300, 3000)}
    assert len(shapes) <= 14


@pytest.mark.parametrize("head", range(4))
def test_training_and_answers_read_the_same_logits(folder, head):
    model, items = network(folder), random_items([3, 9, 1], head)
    own, batch = model.heads.heads[head], pack(items)
    kind, logits = OBJECTIVES[own.kind], toy_models.logits(model, batch, own)
    targets = widened(batch.targets, batch)
    torch.testing.assert_close(kind.losses(logits, targets, batch), toy_models.losses(model, items))
