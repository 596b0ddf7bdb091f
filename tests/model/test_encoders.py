"""Our encoders against those of `transformers`."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from toy_models import PACKED, PADDED, assert_same, gradients, random_items, random_model, save
from transformers import AutoModel, AutoTokenizer, ElectraConfig

from bench.cases import CASES
from wcacl_fast.batching.packing import pack
from wcacl_fast.model import encoders
from wcacl_fast.model.loading import load_base


def stock_hidden(model, batch, first_only):
    lengths = batch.offsets.diff().tolist()

    def padded(values, fill=0):
        return pad_sequence(values.long().split(lengths), batch_first=True, padding_value=fill)

    mask = padded(torch.ones_like(batch.tokens))
    inputs = {"input_ids": padded(batch.tokens, model.config.pad_token_id), "attention_mask": mask}
    if getattr(model.config, "type_vocab_size", 0):
        inputs["token_type_ids"] = padded(batch.segments)
    hidden = model(**inputs).last_hidden_state
    return hidden[:, 0] if first_only else hidden[mask.bool()]


def assert_equals_stock(encoder, model, batch, first_only, tolerance=1e-4):
    ours, theirs = encoder(batch, None, first_only), stock_hidden(model, batch, first_only)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    upstream = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    ours.backward(upstream)
    theirs.backward(upstream)
    model.pooler = None
    actual = encoder.unstack(gradients(encoder)) if encoder.packed else gradients(encoder.backbone)
    assert_same(actual, gradients(model), tolerance)


@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize("lengths", [[1], [5, 1, 68, 17, 16, 2]], ids=str)
@pytest.mark.parametrize("family", [*PACKED, "xlm-roberta", *PADDED])
def test_outputs_and_gradients_equal_those_of_transformers(tmp_path, family, lengths, first_only):
    model = random_model(family)
    encoder = load_base(save(model, tmp_path)).encoder
    assert encoder.packed != (family in PADDED)
    assert_equals_stock(encoder, model, pack(random_items(lengths)), first_only)


def prose(name, lengths):
    """On random tokens, MPNet's gradients in `transformers` are themselves over 1e-3 from those in fp64."""
    tokenizer, batch = AutoTokenizer.from_pretrained(name), pack(random_items(lengths))
    text = " ".join(f"On day {day} the ferry left the old harbour, and came back late." for day in range(20))
    ids = [tokenizer(text, truncation=True, max_length=length)["input_ids"] for length in lengths]
    batch.tokens.copy_(torch.tensor([token for own in ids for token in own]))
    return batch


# The last two amplify rounding more than BERT does.
@pytest.mark.parametrize(
    ("name", "longest", "tolerance"),
    [
        ("google-bert/bert-base-uncased", 21, 1e-4),
        ("sentence-transformers/all-mpnet-base-v2", 135, 1e-3),
        ("answerdotai/ModernBERT-base", 70, 5e-3),
    ],
)
def test_real_models_equal_transformers(name, longest, tolerance):
    model, encoder = AutoModel.from_pretrained(name), load_base(name).encoder
    batch = prose(name, [3, longest])
    assert encoder.packed
    with torch.no_grad():
        hidden = stock_hidden(model, batch, first_only=False)
        torch.testing.assert_close(encoder(batch, None, False), hidden, rtol=0, atol=tolerance)
    assert_equals_stock(encoder, model, batch, first_only=True, tolerance=tolerance)


@pytest.mark.parametrize("shape", [CASES["deberta"].shape, ElectraConfig], ids=["v3-base", "electra-small"])
def test_random_weights_in_a_real_configuration_equal_transformers(shape):
    torch.manual_seed(0)
    model = AutoModel.from_config(config := shape()).eval()
    encoder = encoders.PACKED[config.model_type](config, model.state_dict())
    batch = pack(random_items([3, 141], vocabulary=config.vocab_size))  # v3's buckets are exact up to 128
    assert_equals_stock(encoder, model, batch, first_only=True)


DEBERTA_V2 = {"conv_kernel_size": 3, "conv_act": "gelu", "attention_head_size": 13}  # as in v2-xlarge


@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mpnet", {}),
        ("deberta-v2", {"position_buckets": 256, "max_position_embeddings": 512}),  # v3's own
        ("deberta-v2", DEBERTA_V2),
        ("deberta-v2", DEBERTA_V2 | {"num_hidden_layers": 1, "conv_kernel_size": 5}),
        ("deberta-v2", {"position_buckets": -1, "max_relative_positions": 20, "norm_rel_ebd": "none"}),
        ("deberta-v2", {"share_att_key": False, "position_biased_input": True, "type_vocab_size": 2}),
        ("deberta-v2", {"max_relative_positions": 40}),
        ("modernbert", {"local_attention": 128, "num_hidden_layers": 4}),
        ("electra", {"embedding_size": 39}),
    ],
    ids=str,
)
def test_long_texts_and_variants_equal_transformers(tmp_path, family, settings, first_only):
    model = random_model(family, **{"max_position_embeddings": 512} | settings)
    encoder = load_base(save(model, tmp_path)).encoder
    assert encoder.packed
    assert_equals_stock(encoder, model, pack(random_items([2, 509, 1, 65, 130])), first_only)


@pytest.mark.parametrize("family", [family for family in (*PACKED, *PADDED) if family != "modernbert"])
def test_the_longest_sequence_fits_and_no_longer_one(tmp_path, family):
    encoder = load_base(save(random_model(family), tmp_path)).encoder
    assert encoder(pack(random_items([encoder.max_length])), None, False).isfinite().all()
    with pytest.raises((IndexError, RuntimeError)):
        encoder(pack(random_items([encoder.max_length + 1])), None, False)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bert", {"hidden_act": "relu"}, "hidden_act"),
        ("modernbert", {"mlp_bias": True}, "mlp_bias"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_type"),
        ("deberta-v2", {"pos_att_type": "c2p"}, "pos_att_type"),
        ("deberta-v2", {"embedding_size": 11}, "embed_proj"),
    ],
    ids=str,
)
def test_a_variant_that_no_packed_encoder_computes_runs_padded(tmp_path, caplog, family, settings, reason):
    model = random_model(family, **settings)
    encoder = load_base(save(model, tmp_path)).encoder
    assert not encoder.packed and reason in caplog.text
    assert_equals_stock(encoder, model, pack(random_items([4, 9])), first_only=True)


@pytest.mark.parametrize("family", PACKED)
def test_dropout_spreads_the_outputs_as_that_of_transformers_does(tmp_path, family):
    model = random_model(family, **DEBERTA_V2 if family == "deberta-v2" else {})
    folder, items = save(model, tmp_path), random_items([12])
    encoder, batch = load_base(folder, dropout=0.2).encoder, pack(items * 40)
    stock = AutoModel.from_pretrained(folder, config=encoder.config).train()
    with torch.no_grad():
        ours = torch.stack([encoder(batch, torch.tensor(key), False) for key in range(30)])
        theirs = torch.stack([stock_hidden(stock, batch, first_only=False) for _ in range(30)])
    assert ours.var(0).mean().item() == pytest.approx(theirs.var(0).mean().item(), rel=0.03)
