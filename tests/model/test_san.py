"""SAN heads against a plain implementation of their specification."""

import pytest
import torch
import torch.nn.functional as F
from toy_models import HEADS, adapted, assert_same, random_items, random_model, save

from wcacl_fast.batching.packing import pack
from wcacl_fast.data.examples import Head
from wcacl_fast.model.heads import san
from wcacl_fast.model.heads.pooling import PackedStates
from wcacl_fast.model.heads.san import SanHeads

SEP, TYPES = 3, {"topic": "san", "spam": "san"}
SHAPES = {
    0: [(9, 4), (3, 1), (30, 28)],
    2: [(17, 2), (6, 3)],
    1: [(5, 2)],
}  # by head: length, first separator


def items():
    made = []
    for head, shapes in SHAPES.items():
        for item, (length, separator) in zip(random_items([n for n, _ in shapes], head), shapes, strict=True):
            start = item.examples.offsets[item.number]
            item.examples.tokens[[start + separator, start + length - 1]] = SEP
            made.append((item, separator))
    return made


def plain(states, separator, w):
    hypothesis, premise = states[: separator + 1], states[separator + 1 :]
    s, turns = F.linear(hypothesis, w["summary_weight"], w["summary_bias"])[:, 0].softmax(0) @ hypothesis, []
    for _ in range(5):
        x = (premise @ F.linear(s, w["attend_weight"], w["attend_bias"])).softmax(0) @ premise
        turns.append(F.linear(torch.cat([x, s, (x - s).abs(), x * s]), w["weight"], w["bias"]).softmax(0))
        gru = (w[f"gru_{side}_{part}"] for part in ("weight", "bias") for side in ("input", "state"))
        s = torch.gru_cell(x[None], s[None], *gru)[0]
    return (sum(turns) / 5).log()


def test_logits_losses_and_gradients_equal_the_specification(tmp_path):
    network = adapted(save(random_model("bert"), tmp_path), None, types=TYPES)
    pairs, heads = items(), network.heads.types["san"]
    batch = pack([item for item, _ in pairs])
    states = network.encoder(batch, None, False)
    logits = [
        plain(own, separator, heads.weights_of(HEADS[item.head]))
        for own, (item, separator) in zip(
            states.split(batch.offsets.diff().tolist()), pairs[:5], strict=False
        )
    ]
    [alone] = network.heads.logits(PackedStates(states, batch), [0])
    assert_same({"": alone[:3]}, {"": torch.stack(logits[:3])})

    expected = torch.stack(
        [
            F.cross_entropy(own, target.long())
            for own, target in zip(logits, batch.targets[:5, 0], strict=True)
        ]
    )
    parameters = dict([*heads.named_parameters(), *network.encoder.named_parameters()])
    results = [
        {"losses": losses.detach()}
        | dict(zip(parameters, torch.autograd.grad(losses.sum(), list(parameters.values())), strict=True))
        for losses in (network(batch)[0][:5], expected)
    ]
    assert_same(*results)


@pytest.mark.parametrize(("classes", "count"), [(2, 4_141_059), (3, 4_144_132)])
def test_it_has_the_papers_parameters(classes, count):
    head = Head("pairs", "classification", tuple("abc"[:classes]))
    parts = SanHeads.fresh(head, 768, lambda *shape: torch.randn(shape) * 0.02)
    assert sum(map(torch.numel, parts.values())) == count
    gru = parts["gru_state_weight"] * 768**0.5
    assert gru.abs().max() <= 1 and gru.std() == pytest.approx(3**-0.5, rel=0.01)


def test_training_keeps_one_turn_for_sure_and_each_other_nine_times_in_ten():
    torch.manual_seed(0)
    weights = san._turn_weights(torch.zeros(20_000, 1), torch.full((20_000, 1), 0.1))
    assert weights.unique().tolist() == pytest.approx([0, 0.2 / 0.9])
    assert (weights > 0).any(1).all() and (weights > 0).float().mean() == pytest.approx(0.92, abs=0.005)


def test_dropout_gives_finite_gradients_beside_rows_of_other_heads(tmp_path):
    network = adapted(save(random_model("bert"), tmp_path), None, dropout=0.3, types=TYPES)
    batch = pack([item for item, _ in items()] + random_items([1, 8], 1))
    network(batch, torch.tensor(5))[0].sum().backward()
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)
