"""A tiny SentenceTransformer on two data sets whose losses differ a thousandfold. It is also a launcher's
script."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import (
    CosineSimilarityLoss,
    MultipleNegativesRankingLoss,
)

from wcacl_fast.integrations.sentence_transformers import CurriculumSentenceTransformerTrainer

SAVE_AT = 5


class Faint(CosineSimilarityLoss):
    def forward(self, features, labels):
        return super().forward(features, labels) / 1000


def run(encoder, folder, steps=12, resume=False, curriculum=None, **settings):
    """The trainer, and the first column's texts of every batch that it trained on."""
    model, trained = SentenceTransformer(str(encoder), device="cpu"), []
    texts = [f"a {n}" for n in range(30)]
    data = {
        "ranked": Dataset.from_dict({"anchor": texts, "positive": [f"b {n // 2}" for n in range(30)]}),
        "scored": Dataset.from_dict(
            {"one": [f"c {n}" for n in range(30)], "two": texts, "score": [0.0, 1.0] * 15}
        ),
    }

    class Watched(CurriculumSentenceTransformerTrainer):
        def training_step(self, model, inputs, *others):
            ids = next(value for key, value in inputs.items() if key.endswith("input_ids"))
            trained.append(self.model.tokenizer.batch_decode(ids, skip_special_tokens=True))
            return super().training_step(model, inputs, *others)

    arguments = SentenceTransformerTrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=4,
        save_steps=SAVE_AT,
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    losses = {"ranked": MultipleNegativesRankingLoss(model), "scored": Faint(model)}
    trainer = Watched(model=model, args=arguments, train_dataset=data, loss=losses, curriculum=curriculum)
    trainer.train(str(Path(folder, f"checkpoint-{SAVE_AT}")) if resume else None)
    return trainer, trained


def checksum(trainer):
    return float(
        torch.cat([p.detach().flatten() for p in trainer.model.parameters()]).double().square().sum()
    )


def main(encoder, folder):
    runs = [run(encoder, folder, resume=resume, ddp_find_unused_parameters=True) for resume in (False, True)]
    found = [{"rows": rows, "weights": checksum(trainer)} for trainer, rows in runs]
    Path(folder, f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    from group import process_group

    with process_group():
        main(*sys.argv[1:])
