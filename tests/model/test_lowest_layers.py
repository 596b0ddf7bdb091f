"""`model.layers` and `model.frozen_layers`."""

import pytest
import torch
import transformers
from toy_models import (
    CPU,
    HEADS,
    PACKED,
    assert_frozen_parts_are_free,
    random_items,
    random_model,
    save,
)
from toy_run import train, wcacl, write_experiment

from wcacl_fast import api
from wcacl_fast.batching.packing import pack
from wcacl_fast.config import TrainConfig
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.parameters import freeze, lowest_parameters
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.ranks import Ranks

# Each family, and whether it runs packed.
ROUTES = [
    *((family, True) for family in PACKED),
    *((family, False) for family in ("camembert", "mpnet", "deberta-v2")),
]


def loaded(folder, packed, **keys):
    base = load_base(folder, 0.0, unpadded=None if packed else ["bert"], **keys)
    assert base.encoder.packed == packed
    return base


@pytest.mark.parametrize(("family", "packed"), [*ROUTES, ("albert", False), ("modernbert", False)])
def test_a_cut_encoder_computes_the_whole_one_s_lowest_layers(tmp_path, family, packed):
    whole = random_model(family, num_hidden_layers=3)
    encoder = loaded(save(whole, tmp_path / "whole"), packed, layers=2).encoder
    batch = pack(random_items([19]))
    batch.segments.zero_()
    with torch.no_grad():
        expected = whole(batch.tokens[None].long(), output_hidden_states=True).hidden_states[2][0]
        expected = whole.final_norm(expected) if family == "modernbert" else expected
        torch.testing.assert_close(encoder(batch, None, False), expected, atol=1e-4, rtol=1e-4)
    assert encoder.to_transformers().config.num_hidden_layers == 2


def test_a_cut_classifier_loses_its_head(tmp_path):
    folder = save(random_model("bert", "AutoModelForSequenceClassification"), tmp_path)
    assert load_base(folder, layers=2).classifier and not load_base(folder, layers=1).classifier


def test_the_run_and_its_export_are_ordinary_shallower_models(tmp_path, capsys):
    toy = write_experiment(tmp_path, ("moods",), model={"layers": 1}, train={"steps": 2})
    train(toy, tmp_path / "run")
    api.load_run(tmp_path / "run").export(tmp_path / "out")
    auto = transformers.AutoModelForSequenceClassification
    model, report = auto.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert len(model.bert.encoder.layer) == 1 and not any(report.values())

    assert wcacl("check", toy, "--set", "model.layers=3") == 2
    assert "model.layers is 3, but" in capsys.readouterr().err
    train(toy, tmp_path / "whole", "model.layers=2")
    assert wcacl("check", toy, "--set", f"model.encoder={tmp_path / 'whole'}") == 2
    assert "would cut off the layers" in capsys.readouterr().err


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(("family", "packed"), ROUTES)
def test_frozen_layers_cost_no_gradient_state_or_activation(tmp_path, family, packed, recomputes):
    if recomputes and (family, packed) == ("mpnet", False):
        pytest.skip("`transformers` does not recompute MPNet")
    train = TrainConfig(precision="fp32")
    network = loaded(save(random_model(family), tmp_path), packed).network(HEADS)
    freeze(network, train, *lowest_parameters(network.encoder, 1))
    if recomputes:
        network.encoder.recompute_activations()
    assert_frozen_parts_are_free(PlainBackend(network, train, Ranks(CPU)))
