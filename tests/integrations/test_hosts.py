"""What holds under a plain loop, Lightning and Trainer alike, and what each host needs handled."""

from itertools import cycle

import pytest
import torch
from integrations import hosts
from integrations.hosts import HOSTS, SAVE_AT, STEPS, STRATEGIES, tasks

from wcacl_fast.errors import InputError
from wcacl_fast.integrations import CurriculumLoader

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_three_hosts_train_the_same_batches(strategy, tmp_path):
    plain, *others = (host(tasks(), tmp_path, STRATEGIES[strategy]) for host in HOSTS.values())
    assert len(plain.rows) == STEPS and len(set(plain.tasks)) > 1
    for run in others:
        assert run.rows == plain.rows
        assert run.model.scored == plain.model.scored
        assert run.loader.state_dict()["epoch"] == 1


@pytest.mark.parametrize("streamed", [False, True], ids=["sized", "streamed"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("host", HOSTS)
def test_a_resumed_run_trains_the_same_batches(host, strategy, streamed, tmp_path):
    whole, resumed = (
        HOSTS[host](tasks(streamed), tmp_path, STRATEGIES[strategy], accumulation=3, resume=resume)
        for resume in (False, True)
    )
    assert len(whole.rows) == 3 * STEPS and len(set(whole.tasks[3 * SAVE_AT :])) > 1
    assert resumed.rows == whole.rows[3 * SAVE_AT :]
    assert resumed.loader.state_dict() == whole.loader.state_dict()
    if strategy != "exp3s":  # which seeks progress, and noise gives none
        assert whole.loader.shares["hard"] > 0.4


@pytest.mark.parametrize("save_at", [5, 6], ids=["within an epoch", "at its end"])
@pytest.mark.parametrize("host", ["lightning", "trainer"])
def test_resuming_where_epochs_end_in_a_short_step(host, save_at, tmp_path):
    options = STRATEGIES["fresh"] | {"batches_per_epoch": 11}
    whole, resumed = (
        HOSTS[host](tasks(True), tmp_path, options, accumulation=2, resume=resume, save_at=save_at)
        for resume in (False, True)
    )
    assert resumed.rows == whole.rows[min(2 * save_at, 11) :]


@pytest.mark.parametrize("validation", [0, 1])
@pytest.mark.parametrize("save_at", [None, 5, 8], ids=["after the epoch", "within it", "on its last batch"])
def test_lightning_resumes_a_run_of_so_many_epochs(save_at, validation, tmp_path):
    options = STRATEGIES["fresh"] | {"batches_per_epoch": 8}
    settings = {"save_at": save_at, "max_steps": -1, "max_epochs": 3, "limit_val_batches": validation}
    step = save_at or 8
    whole, resumed = (hosts.lightning(tasks(), tmp_path, options, resume=at, **settings) for at in (0, step))
    assert len(whole.rows) == 24 and resumed.rows == whole.rows[step:]


@pytest.mark.parametrize("streamed", [False, True], ids=["sized", "streamed"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lightning_resumes_in_the_middle_of_an_accumulation(strategy, streamed, tmp_path):
    settings = {"accumulation": 4, "save_at": None, "limit_val_batches": 1, "val_check_interval": 14}
    whole, resumed = (
        hosts.lightning(tasks(streamed), tmp_path, STRATEGIES[strategy], resume=step, **settings)
        for step in (0, 3)
    )
    assert resumed.rows == whole.rows[14:] and resumed.loader.state_dict() == whole.loader.state_dict()
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("host", HOSTS)
def test_a_checkpoint_of_the_paper_s_curriculum_resumes_where_no_strategy_is_named(host, tmp_path):
    whole = HOSTS[host](tasks(), tmp_path, {"strategy": "worst-case"})
    assert HOSTS[host](tasks(), tmp_path, {}, resume=True).rows == whole.rows[SAVE_AT:]


@pytest.mark.parametrize("strategy", [None, "worst-case"])
@pytest.mark.parametrize("early", [False, True], ids=["opened late", "opened early"])
def test_lightning_resumes_on_generators(early, strategy, tmp_path):
    def run(resume):
        data = {task: cycle(rows) for task, rows in tasks().items()}
        return hosts.lightning(
            data, tmp_path, {"strategy": strategy}, resume=resume, early=early, max_epochs=1
        ).rows

    assert run(False)[SAVE_AT:] == run(True)


@pytest.mark.parametrize("strategy", [{"strategy": "robust"}, STRATEGIES["exp3s"]], ids=["loss", "gain"])
@pytest.mark.parametrize("host", ["lightning", "trainer"])
def test_accumulation_and_prefetching_leave_each_batch_its_own_loss(host, strategy, tmp_path, monkeypatch):
    seen = []
    kind = type(CurriculumLoader(tasks(), print, **strategy).strategy)
    monkeypatch.setattr(kind, "observe", lambda _, task, *losses: seen.append([task, *losses]))
    for run in (hosts.plain, HOSTS[host]):
        run(tasks(streamed=True), tmp_path, strategy, accumulation=4).loader.state_dict()
    expected, found = torch.tensor(seen).view(2, 4 * STEPS, -1)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("host", ["lightning", "trainer"])
def test_shares_are_logged_beside_the_loss(host, tmp_path):
    run = HOSTS[host](tasks(), tmp_path, {}, accumulation=2)
    lines = [line for line in run.logs if "share/hard" in line]
    assert [line["step"] for line in lines] == [line["step"] for line in run.logs if "loss" in line]
    assert [line["share/hard"] for line in lines] == [run.tasks[:n].count(2) / n for n in (20, 40, 60, 80)]


@pytest.mark.parametrize("streamed", [False, True], ids=["sized", "streamed"])
def test_lightning_s_limit_on_batches_sets_the_epoch(streamed, tmp_path):
    run = hosts.lightning(tasks(streamed), tmp_path, {}, limit_train_batches=10)
    assert run.rows == hosts.plain(tasks(streamed), tmp_path, {"batches_per_epoch": 10}).rows


def test_lightning_scores_in_the_precision_of_training(tmp_path, monkeypatch):
    kinds, loss = set(), hosts.Line.loss
    monkeypatch.setattr(hosts.Line, "loss", lambda *call: kinds.add(call[2]["x"].dtype) or loss(*call))
    run = hosts.lightning(tasks(), tmp_path, STRATEGIES["fresh"], precision="64-true")
    assert run.model.scored and kinds == {torch.float64}


def language_model():
    """Its loss is divided by the number of tokens in the whole step."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    model.loss_type = "ForCausalLM"  # so that Trainer leaves out first tokens, as the model's own mean does
    return model


def tagger():
    """It accepts that number, and ignores it."""
    from transformers import BertConfig, BertForTokenClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return BertForTokenClassification(BertConfig(vocab_size=16, num_labels=16, **sizes, **dropout))


@pytest.mark.parametrize("make_model", [language_model, tagger])
def test_trainer_reports_each_batch_s_own_mean_loss(make_model, tmp_path, monkeypatch):
    from datasets import Dataset
    from transformers import TrainingArguments

    from wcacl_fast.integrations.transformers import CurriculumTrainer

    model = make_model()
    texts = {"short": [1, 2, 3], "long": [4, 5, 6] * 5}
    data = {
        task: Dataset.from_list([{"input_ids": ids, "labels": ids, "unused": "text"}] * 8)
        for task, ids in texts.items()
    }
    seen = []
    monkeypatch.setattr("wcacl_fast.sampling.robust.Robust.observe", lambda _, *pair: seen.append(pair))
    settings = {"max_steps": 2, "gradient_accumulation_steps": 2, "learning_rate": 0, "use_cpu": True}
    arguments = TrainingArguments(str(tmp_path), **settings)
    CurriculumTrainer(model, arguments, train_dataset=data, curriculum={"strategy": "robust"}).train()

    expected = [model(ids := torch.tensor([text]), labels=ids).loss.item() for text in texts.values()]
    assert sorted(task for task, _ in seen) == [0, 0, 1, 1]
    assert [loss for _, loss in seen] == pytest.approx([expected[task] for task, _ in seen], rel=1e-5)


def test_trainer_refuses_a_checkpoint_without_the_curriculum(tmp_path):
    hosts.trainer(tasks(), tmp_path, {})
    (tmp_path / f"checkpoint-{SAVE_AT}" / "curriculum.json").unlink()
    with pytest.raises(InputError, match=r"curriculum\.json is missing.*from_pretrained"):
        hosts.trainer(tasks(), tmp_path, {}, resume=True)
