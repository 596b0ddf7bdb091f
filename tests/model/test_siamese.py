"""Siamese and aligned heads: each text of a pair must come out as if it had been given alone."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from toy_data import LETTERS
from toy_models import HEADS, adapted, assert_same, random_items, random_model, save
from transformers import AutoTokenizer

from wcacl_fast.batching.packing import Item, pack, round_shape
from wcacl_fast.batching.pairs import halves, padded_halves
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.model.heads import aligned, siamese
from wcacl_fast.ops import matching
from wcacl_fast.ops.mode import using_kernels

CLS, SEP = 2, 3
TEXT = st.lists(st.integers(4, 9), max_size=5)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.sampled_from([1, 2]))
def test_both_ways_of_parting_a_pair_give_its_texts(pairs, separators):
    joined = [[CLS, *first, *[SEP] * separators, *second, SEP] for first, second in pairs]
    expected = [[[CLS, *text, SEP] for text in pair] for pair in pairs]
    assert [[half.tolist() for half in halves(np.array(row))] for row in joined] == expected

    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, joined)), batch_first=True)
    rows = [row[real > 0].tolist() for row, real in zip(*padded_halves(ids, (ids > 0).long()), strict=True)]
    assert [[rows[n], rows[n + len(pairs)]] for n in range(len(pairs))] == expected


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_the_halves_are_what_a_real_tokeniser_gives_for_each_text(name):
    tokenizer, texts = AutoTokenizer.from_pretrained(f"sentence-transformers/{name}"), ["Is it far?", "No."]
    parted = halves(np.array(tokenizer(*texts).input_ids))
    assert [half.tolist() for half in parted] == tokenizer(texts).input_ids


@pytest.mark.parametrize(
    ("single", "pair", "fits"),
    [
        ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", True),
        ("[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]", True),
        ("[CLS] $A [SEP]", "[CLS] $A [SEP] [CLS] $B [SEP]", False),
        ("$A [SEP]", "$A [SEP] $B [SEP]", False),
    ],
)
def test_other_forms_of_pairs_are_known_not_to_fit(single, pair, fits):
    tokenizer = Tokenizer.from_str(LETTERS.backend_tokenizer.to_str())
    tokenizer.post_processor = TemplateProcessing(single, pair, [("[CLS]", CLS), ("[SEP]", SEP)])
    assert Sequencer(tokenizer.to_str(), False, False, False).can_part_pairs == fits


def item_of(tokens, head, segments=0):
    tokens = np.array(tokens, np.int32)
    segments, ends = np.full(len(tokens), segments, np.uint8), np.array([0, len(tokens)])
    return Item(
        Examples(tokens, segments, ends, np.ones((1, 1), np.float32), np.zeros(1)), 0, len(tokens), head
    )


def coverage(own, other):
    cosines = F.cosine_similarity(own[:, None], other[None], dim=2).amax(1)
    weights = own.norm(dim=1) ** 2
    worst = -torch.exp(-aligned._SHARPNESS * cosines).mean().log() / aligned._SHARPNESS
    return (torch.stack([cosines @ weights / weights.sum(), worst]) - 0.5) * aligned._MATCH_SCALE


def plain_loss(network, head_type, head, first, second):
    batches = [pack([item_of([CLS, *text, SEP], head)]) for text in (first, second)]
    states = [network.encoder(own, None, False, network.adapters.branches(own, None)) for own in batches]
    u, v = (F.normalize(own.mean(0), dim=0) for own in states)
    wide = torch.cat([u, v, (u - v).abs(), u * v * len(u) ** 0.5])
    cosine = (u @ v - siamese.MIDDLING_COSINE) * siamese._COSINE_SCALE
    matches = [coverage(*states), coverage(*states[::-1])] if head_type == "aligned" else []
    weights = network.heads.types[head_type].weights_of(HEADS[head])
    return -F.linear(torch.cat([wide, cosine[None], *matches]), **weights).log_softmax(0)[1]


@pytest.mark.parametrize("head_type", ["siamese", "aligned"])
@pytest.mark.parametrize("rounding", [None, round_shape])
@pytest.mark.parametrize(("family", "adapter"), [("bert", None), ("mpnet", "lora"), ("modernbert", "pals")])
def test_losses_and_gradients_equal_those_of_texts_encoded_alone(
    tmp_path, family, adapter, rounding, head_type
):
    network = adapted(
        save(random_model(family), tmp_path), adapter, types={"topic": head_type, "spam": head_type}
    )
    pairs = [(2, [5, 6, 7], [8]), (0, [9], [5, 5, 6, 9, 7]), (2, [], [6, 4])]
    items = [item_of([CLS, *first, SEP, *second, SEP], head, segments=1) for head, first, second in pairs]
    [joint] = random_items([6], head=1)
    mixed = network(pack([items[0], joint, *items[1:]], rounding, apart=network.heads.apart))[0][:4]
    alone = [plain_loss(network, head_type, *pair) for pair in pairs]
    alone.insert(1, network(pack([joint]))[0][0])

    def with_gradients(losses):
        parameters = dict(network.named_parameters())
        gradients = torch.autograd.grad(losses.sum(), list(parameters.values()), materialize_grads=True)
        return {"losses": losses.detach()} | dict(zip(parameters, gradients, strict=True))

    assert_same(with_gradients(mixed), with_gradients(torch.stack(alone)))


@given(st.lists(st.tuples(TEXT, TEXT, st.booleans()), min_size=1, max_size=4), st.booleans())
def test_a_gpu_finds_the_same_matches_and_each_is_in_the_other_text(pairs, is_rounded):
    items = [item_of([CLS, *first, SEP, *second, SEP], int(apart)) for first, second, apart in pairs]
    batch = pack(items, round_shape if is_rounded else None, apart={1})
    units = F.normalize(torch.randn(len(batch.tokens), 8, generator=torch.Generator().manual_seed(0)), dim=1)
    arguments = units, batch.owners, batch.offsets, batch.partners
    with using_kernels("compiled"), mock.patch.object(matching, "_BLOCK", 7):
        on_a_gpu = matching.best_matches(*arguments)
    assert on_a_gpu.equal(matching.best_matches(*arguments))
    others = {
        a: b
        for first, second in enumerate(batch.partners.tolist())
        if first != second
        for a, b in ((first, second), (second, first))
    }
    assert batch.owners[on_a_gpu].tolist() == [others.get(own, own) for own in batch.owners.tolist()]
