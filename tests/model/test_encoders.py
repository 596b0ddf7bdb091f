"""Our encoders against those of `transformers`."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from toy_models import PACKED, PADDED, assert_same, gradients, random_items, random_model, save
from transformers import AutoModel

from wcacl_fast.batching.packing import pack
from wcacl_fast.model.loading import load_pretrained


def stock_hidden(model, batch, first_only):
    lengths = batch.offsets.diff().tolist()

    def padded(values, fill=0):
        return pad_sequence(values.long().split(lengths), batch_first=True, padding_value=fill)

    mask = padded(torch.ones_like(batch.tokens))
    inputs = {"input_ids": padded(batch.tokens, model.config.pad_token_id), "attention_mask": mask}
    if hasattr(model.config, "type_vocab_size"):
        inputs["token_type_ids"] = padded(batch.segments)
    hidden = model(**inputs).last_hidden_state
    return hidden[:, 0] if first_only else hidden[mask.bool()]


def assert_equals_stock(encoder, model, batch, first_only):
    ours, theirs = encoder(batch, None, first_only), stock_hidden(model, batch, first_only)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    upstream = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    ours.backward(upstream)
    theirs.backward(upstream)
    model.pooler = None
    actual = encoder.unstack(gradients(encoder)) if encoder.packed else gradients(encoder.backbone)
    assert_same(actual, gradients(model))


@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize("lengths", [[1], [5, 1, 68, 17, 16, 2]], ids=str)
@pytest.mark.parametrize("family", [*PACKED, "xlm-roberta", *PADDED])
def test_outputs_and_gradients_equal_those_of_transformers(tmp_path, family, lengths, first_only):
    model = random_model(family)
    encoder = load_pretrained(save(model, tmp_path)).encoder
    assert encoder.packed != (family in PADDED)
    assert_equals_stock(encoder, model, pack(random_items(lengths)), first_only)


def test_real_bert_base_equals_transformers():
    name = "google-bert/bert-base-uncased"
    model, encoder = AutoModel.from_pretrained(name), load_pretrained(name).encoder
    batch = pack(random_items([3, 21, 9], vocabulary=model.config.vocab_size))
    with torch.no_grad():
        hidden = stock_hidden(model, batch, first_only=False)
        torch.testing.assert_close(encoder(batch, None, False), hidden, rtol=0, atol=1e-4)
    assert_equals_stock(encoder, model, batch, first_only=True)


@pytest.mark.parametrize("family", [*PACKED, *PADDED])
def test_the_longest_sequence_fits_and_no_longer_one(tmp_path, family):
    encoder = load_pretrained(save(random_model(family), tmp_path)).encoder
    assert encoder(pack(random_items([encoder.max_length])), None, False).isfinite().all()
    with pytest.raises((IndexError, RuntimeError)):
        encoder(pack(random_items([encoder.max_length + 1])), None, False)


def test_a_variant_that_the_packed_encoder_does_not_compute_runs_padded(tmp_path):
    model = random_model("bert", hidden_act="relu")
    encoder = load_pretrained(save(model, tmp_path)).encoder
    assert not encoder.packed
    assert_equals_stock(encoder, model, pack(random_items([4, 9])), first_only=True)
