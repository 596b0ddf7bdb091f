"""What a step costs the host, at ModernBERT's depth under the automatic recipe. The counts are exact."""

import random

import pytest
import tomli_w
from toy_models import random_model, save

from tests.rehearsal.pretend import runs

LAYERS, ROWS = 22, 200
# By ZeRO stage and graphs: launches, waits, and collectives of the devices and of the hosts. The one wait
# is for the losses that the sampler observes. Nothing is compiled here, so a pass outside a graph counts
# each of its operators.
BUDGETS = {
    (None, True): (36, 1, 0, 0),
    (2, True): (48, 1, 3, 1),
    (None, False): (2060, 1, 0, 0),
    (2, False): (2080, 1, 3, 1),
}


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    """All texts have one length, so that the second step captures the only shape."""
    folder, rng = tmp_path_factory.mktemp("deep"), random.Random(0)
    model = random_model("modernbert", width=32, heads=2, num_hidden_layers=LAYERS, intermediate_size=48)
    tasks = []
    for name in "colours", "moods", "tones":
        rows = (f"{' '.join(rng.choices('abcdefgh', k=6))},{rng.choice('xy')}\n" for _ in range(ROWS))
        (folder / f"{name}.csv").write_text("text,label\n" + "".join(rows))
        tasks.append({"name": name, "train": f"{name}.csv"})
    train = {"recipe": "auto", "epochs": 1, "eval_rows": 2, "calibrate": False}
    tables = {"model": {"encoder": save(model, folder / "encoder")}, "train": train, "task": tasks}
    (folder / "deep.toml").write_text(tomli_w.dumps(tables))
    return folder / "deep.toml"


@pytest.mark.parametrize(("stage", "graphs"), BUDGETS)
def test_a_step_keeps_to_its_budget(on_cards, experiment, tmp_path, stage, graphs):
    settings = {} if graphs else {"cuda_graphs": False}
    outcome = runs.on(on_cards, stage, experiment, tmp_path / "run", steps=3 if graphs else 2, **settings)
    assert not outcome.fallbacks
    counts = outcome.steps[-1]
    assert counts.launches["replay"] == graphs
    for (name, causes), budget in zip(vars(counts).items(), BUDGETS[stage, graphs], strict=True):
        assert causes.total() <= budget, f"{name}: {causes.most_common()}"
