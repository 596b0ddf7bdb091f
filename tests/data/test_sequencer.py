import itertools

import pytest
from toy_data import byte_tokenizer, letter_tokenizer

from wcacl_fast.data.sequencer import Sequencer


@pytest.mark.parametrize(
    "tokenizer", [letter_tokenizer(), letter_tokenizer(truncation_side="left"), byte_tokenizer()]
)
@pytest.mark.parametrize("max_length", [11, 12])
@pytest.mark.parametrize("n_texts", [1, 2])
def test_equals_transformers(tokenizer, max_length, n_texts):
    rows = list(itertools.product(["abcdefghijk"[:n] for n in range(12)], repeat=n_texts))
    stock = tokenizer(*map(list, zip(*rows, strict=True)), truncation=True, max_length=max_length)
    ours = list(Sequencer.of(tokenizer).encode(rows, max_length))
    assert [row.tokens for row in ours] == stock["input_ids"]
    untyped = [[0] * len(ids) for ids in stock["input_ids"]]
    assert [row.segments for row in ours] == stock.get("token_type_ids", untyped)
    room = max_length - tokenizer.num_special_tokens_to_add(pair=n_texts == 2)
    assert [row.truncated for row in ours] == [len("".join(row)) > room for row in rows]


def test_built_in_padding_and_truncation_are_ignored_and_left_in_place():
    tokenizer = letter_tokenizer()
    digest = Sequencer.of(tokenizer).digest
    tokenizer.backend_tokenizer.enable_padding(length=20)
    tokenizer.backend_tokenizer.enable_truncation(4)
    before = tokenizer.backend_tokenizer.to_str()
    assert len(next(Sequencer.of(tokenizer).encode([["abcdefgh"]], 32)).tokens) == 10
    assert Sequencer.of(tokenizer).digest == digest
    assert tokenizer.backend_tokenizer.to_str() == before
