"""A long row is read in windows that are pooled. The reference gives each window to `transformers`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from toy_models import CPU, HEADS, adapted, assert_same, network, random_items, random_model, save

from wcacl_fast.batching import packing
from wcacl_fast.batching.packing import Wanted, pack, pack_all, round_shape
from wcacl_fast.batching.windows import padded_windows
from wcacl_fast.data.examples import Window
from wcacl_fast.inference.packer import Packer
from wcacl_fast.training.ranks import Ranks

WINDOW = Window(size=16, lead=3, tail=1)


def windowed(lengths, head=0, window=WINDOW):
    items = random_items(lengths, head)
    return [item._replace(examples=items[0].examples.read_in(window)) for item in items]


def plain_windows(values, window=WINDOW):
    text = values[window.lead : len(values) - window.tail]
    count = max(-(-len(text) // (window.size - window.lead - window.tail)), 1)
    parts = [text[len(text) * n // count : len(text) * (n + 1) // count] for n in range(count)]
    return [[*values[: window.lead], *part, *values[len(values) - window.tail :]] for part in parts]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.integers(0, 3), st.integers(0, 2))
def test_both_ways_of_cutting_give_even_windows_that_hold_every_token(texts, lead, tail):
    window, lengths = Window(8, lead, tail), [max(lead + text + tail, 1) for text in texts]
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    places, real, needed = padded_windows(mask, window)
    assert places.shape[2] == min(max(lengths), 8)
    for row, length in enumerate(lengths):
        expected = plain_windows(list(range(length)), window)
        assert max(map(len, expected)) <= min(8, min(map(len, expected)) + 1)
        assert [window.places(length, n).tolist() for n in range(window.needed_for(length))] == expected
        assert [
            places[n, row][real[n, row] > 0].tolist() for n in needed[:, row, 0].nonzero()[:, 0]
        ] == expected


@pytest.mark.parametrize(
    ("family", "pooling", "rounding"),
    [
        ("bert", "first", round_shape),
        ("bert", "mean", None),
        ("modernbert", "mean", round_shape),
        ("albert", "first", None),
    ],
)
def test_losses_and_gradients_are_those_of_each_window_through_transformers(
    tmp_path, family, pooling, rounding
):
    stock = random_model(family)
    ours = network(save(stock, tmp_path), pooling=pooling)
    items = [*windowed([17, 9, 150, 16]), *random_items([30], head=2)]
    losses = ours(pack(items, rounding))[0]
    losses[:5].sum().backward()
    assert losses.isfinite().all()

    expected = []
    for item in items:
        cut = plain_windows if item.examples.window else lambda values: [values]
        ids, types = (
            cut(item.part_of(part).tolist()) for part in (item.examples.tokens, item.examples.segments)
        )
        states = [
            stock(torch.tensor([tokens]), token_type_ids=torch.tensor([segments])).last_hidden_state[0]
            for tokens, segments in zip(ids, types, strict=True)
        ]
        vector = torch.cat([part[:1] if pooling == "first" else part for part in states]).mean(0)
        vector = ours.heads.pooler._layer(vector) if ours.heads.pooler.design.on_sentences else vector
        logits = F.linear(vector, **ours.heads.types["linear"].weights_of(HEADS[item.head]))
        expected.append(-logits.log_softmax(0)[int(item.examples.targets[item.number, 0])])
    torch.testing.assert_close(losses[:5], torch.stack(expected), rtol=1e-4, atol=1e-5)
    table = stock.get_input_embeddings().weight
    [gradient] = torch.autograd.grad(sum(expected), table)
    our_table = next(parameter for parameter in ours.encoder.parameters() if parameter.shape == table.shape)
    assert_same({"table": our_table.grad}, {"table": gradient})


def test_a_long_row_keeps_its_adapter_and_its_labels_among_pairs_and_spans(tmp_path):
    model = adapted(save(random_model("bert"), tmp_path), "lora", types={"topic": "aligned"})
    [pair], [long], [span] = random_items([9]), windowed([40], head=2), random_items([20], head=3)
    pair.examples.tokens[[4, 8]] = 3
    wanted = Wanted(per_token=True, labels=2)
    shared = long._replace(others=(random_items([40], head=1)[0],))
    batch = pack([pair, shared, span], round_shape, wanted=wanted, apart=model.heads.apart)
    assert batch.heads[:6].tolist() == [0, 2, 3, 0, 2, 2] and batch.rows[:7].tolist() == [0, 1, 2, 3, 1, 1, 6]
    together = model(batch)[0].view(2, -1)
    for row, item in enumerate([pair, shared, span]):
        alone = model(pack([item], wanted=wanted, apart=model.heads.apart))[0].view(2, -1)
        labels = 1 + len(item.others)
        torch.testing.assert_close(together[:labels, row], alone[:labels, 0])


def test_short_rows_are_packed_as_without_windows_and_a_loss_on_logits_sees_whole_rows():
    ours, plain = pack(windowed([16, 4, 9])), pack(random_items([16, 4, 9]))
    assert ours.shape == plain.shape and torch.equal(ours.buffer, plain.buffer)
    assert pack_all(windowed([40, 4])[0].examples).shape[:2] == (44, 2)


def test_a_step_trains_a_bounded_share_of_a_huge_row_and_every_window_as_often(monkeypatch):
    monkeypatch.setattr(packing, "MOST_TOKENS_TRAINED", 3 * WINDOW.size)
    [row] = windowed([WINDOW.longest_in(10)])
    draws = [row._replace(draw=(number + 0.5) / 10) for number in range(10)]
    assert {pack([item]).shape[:2] for item in draws} == {(3 * WINDOW.size, 3)}
    reads = np.bincount(np.concatenate([places for item in draws for places in item.windows()]))
    assert set(reads[WINDOW.lead : -WINDOW.tail]) == {3} and pack([row]).shape.sequences == 10


@pytest.mark.parametrize("family", ["bert", "albert"])
def test_a_pass_counts_all_tokens_of_its_windows(tmp_path, family):
    model = network(save(random_model(family), tmp_path))
    passes = Packer(model, Ranks(CPU), max_tokens=70).passes(windowed([17] * 9 + [16] * 9), Wanted())
    for _, batch in passes:
        padded = batch.shape.sequences * batch.shape.max_length
        assert (padded if model.pads_on(CPU) else batch.shape.tokens) <= 70
