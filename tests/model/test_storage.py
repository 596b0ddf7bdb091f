"""Models on their way out to `transformers`, and in from it."""

from unittest.mock import Mock

import pytest
import torch
import toy_models
from huggingface_hub.errors import GatedRepoError
from toy_data import LETTERS
from toy_models import HEADS, PACKED, PADDED, assert_same, network, random_items, random_model, save
from transformers import AutoModel, AutoTokenizer

from wcacl_fast.batching.packing import pack
from wcacl_fast.data.examples import Head
from wcacl_fast.errors import InputError
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.storage import save_model

NLI = {0: "CONTRADICTION", 1: "NEUTRAL", 2: "ENTAILMENT"}


SIZES = {"convbert": {"width": 32, "heads": 2, "embedding_size": 32}, "longformer": {"attention_window": 4}}


def one_sequence():
    batch = pack(random_items([9]))
    batch.segments.zero_()
    return batch, batch.tokens.long()[None]


@pytest.mark.parametrize("family", [*PACKED, *PADDED])
def test_a_saved_model_loads_in_transformers_and_here(tmp_path, family):
    model = random_model(family)
    ours = network(save(model, tmp_path / "start"))
    save_model(ours, LETTERS, tmp_path / "run" / "model")

    loaded, report = AutoModel.from_pretrained(tmp_path / "run" / "model", output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded.state_dict(), model.state_dict(), tolerance=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "run" / "model").get_vocab() == LETTERS.get_vocab()

    again = load_base(str(tmp_path / "run")).network(seed=1)
    assert again.heads.heads == list(HEADS)
    assert_same(again.state_dict(), ours.state_dict(), tolerance=0)


@pytest.mark.parametrize("family", PACKED)
def test_a_classifiers_labels_are_matched_by_name(tmp_path, family):
    model = random_model(family, "AutoModelForSequenceClassification", id2label=NLI)
    head = Head("nli", "classification", ("entailment", "contradiction", "neutral"))
    batch, tokens = one_sequence()
    logits = toy_models.logits(network(save(model, tmp_path), heads=[head]), batch, head)
    torch.testing.assert_close(logits, model(tokens).logits[:, [2, 0, 1]])


def test_a_classifier_with_other_labels_is_not_used(tmp_path, caplog):
    model = random_model("bert", "AutoModelForSequenceClassification", id2label=NLI)
    ours = network(save(model, tmp_path), heads=HEADS[:1])
    assert "'topic' gets a new head" in caplog.text
    assert not ours.heads.types.linear.bias.any()


@pytest.mark.parametrize("family", ["distilbert", "camembert", "modernbert"])
def test_a_span_head_is_kept(tmp_path, family):
    model = random_model(family, "AutoModelForQuestionAnswering")
    batch, tokens = one_sequence()
    logits = toy_models.logits(network(save(model, tmp_path), heads=HEADS[3:]), batch, HEADS[3])
    expected = model(tokens)
    torch.testing.assert_close(logits.T, torch.cat([expected.start_logits, expected.end_logits]))


@pytest.mark.parametrize("lost", ["config.json", "model.safetensors", "tokenizer.json"])
def test_an_incomplete_folder_is_reported(tmp_path, lost):
    folder = save(random_model("bert"), tmp_path)
    (tmp_path / lost).unlink()
    with pytest.raises(InputError, match=r"model\.encoder: cannot load"):
        load_base(folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pytorch_model.bin", "version https://git-lfs.github.com/spec/v1"),
        ("pytorch_model.bin", ""),
        ("tokenizer.json", "{}"),
        ("config.json", '{"model_type": "bert", "hidden_size": "wide"}'),
    ],
)
def test_a_spoilt_file_is_reported(tmp_path, name, content):
    folder = save(random_model("bert"), tmp_path)
    if name == "pytorch_model.bin":
        (tmp_path / "model.safetensors").unlink()
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=r"model\.encoder: cannot load"):
        load_base(folder)


@pytest.mark.parametrize(
    ("family", "unit", "kept"),
    [
        ("albert", "Sequence", True),
        ("camembert", "Token", True),
        ("camembert", "Sequence", True),
        ("convbert", "Sequence", True),
        ("longformer", "Sequence", False),
    ],
)
def test_a_padded_encoders_classifier_is_kept_or_named(tmp_path, caplog, family, unit, kept):
    model = random_model(family, f"AutoModelFor{unit}Classification", id2label=NLI, **SIZES.get(family, {}))
    head = Head("nli", "tagging" if unit == "Token" else "classification", tuple(NLI.values()))
    batch, tokens = one_sequence()
    logits = toy_models.logits(network(save(model, tmp_path), heads=[head]), batch, head)
    assert torch.allclose(logits, model(tokens).logits.view(-1, 3), atol=1e-4) == kept
    assert ("is not used" in caplog.text) != kept


def test_a_gated_model_gets_the_whole_remedy(monkeypatch):
    def refuse(*arguments, **options):
        response = Mock(status_code=403, headers={})
        raise OSError("a gated repo.\nAsk for access") from GatedRepoError("403", response=response)

    monkeypatch.setattr("wcacl_fast.model.stock.cached_file", refuse)
    with pytest.raises(
        InputError, match=r"gated\. Ask for access at \S+/someone/gated,.* or set HF_TOKEN\.$"
    ):
        load_base("someone/gated")
