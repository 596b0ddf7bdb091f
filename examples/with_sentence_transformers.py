"""The sampler in sentence-transformers: two data sets, each with a loss on a scale of its own."""

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import (
    CosineSimilarityLoss,
    MultipleNegativesRankingLoss,
)

from wcacl_fast.integrations.sentence_transformers import CurriculumSentenceTransformerTrainer

THINGS = ["parcel", "invoice", "password", "refund", "voucher", "receipt", "address", "order"]

questions = {
    "anchor": [f"where is my {thing}" for thing in THINGS],
    "positive": [f"finding a {thing}" for thing in THINGS],
}
pairs = [(one, other) for one in THINGS for other in THINGS[:2]]
similar = {
    "first": [f"a new {one}" for one, _ in pairs],
    "second": [f"the {other}" for _, other in pairs],
    "score": [float(one == other) for one, other in pairs],
}

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
trainer = CurriculumSentenceTransformerTrainer(
    model=model,
    args=SentenceTransformerTrainingArguments(
        "runs/sentences", max_steps=12, per_device_train_batch_size=4, save_strategy="no", logging_steps=6
    ),
    train_dataset={"questions": Dataset.from_dict(questions), "similar": Dataset.from_dict(similar)},
    loss={"questions": MultipleNegativesRankingLoss(model), "similar": CosineSimilarityLoss(model)},
)
trainer.train()
print(trainer.curriculum.shares)
