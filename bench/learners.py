"""The usual ways to learn one task from a table. Each returns the logits of the task's dev rows."""

import json
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV
from torch import Tensor, nn

from bench.suites import TEXTS
from wcacl_fast import hardware
from wcacl_fast.tasks import Task

Rows = list[tuple[str, ...]]  # one text each, or two

_BATCH = 32  # for answers
_SETFIT_ROWS = 2000  # at most, since it lists all their pairs
_WARM_UP = 0.1  # of the time


@dataclass(frozen=True)
class Problem:
    """A task of a suite, and what a learner may spend on it."""

    task: Task
    encoder: str
    seed: int
    seconds: float

    def rows(self, split: str) -> Rows:
        records = map(json.loads, Path(getattr(self.task.config, split)).read_text().splitlines())
        return [tuple(record[key] for key in TEXTS if key in record) for record in records]

    @property
    def regresses(self) -> bool:
        return self.task.config.kind == "regression"

    @property
    def targets(self) -> np.ndarray:
        """Numbers of classes, or standardised values."""
        return self.task.train.targets[:, 0].astype(np.float32 if self.regresses else np.int64)

    @property
    def balances(self) -> bool:
        """Matthews' correlation gives nothing for always answering the commonest class."""
        return self.task.config.metric == ["matthews"]

    @cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        return transformers.AutoTokenizer.from_pretrained(self.encoder)

    def tokenised(self, rows: Rows) -> list[dict[str, list[int]]]:
        columns = self.tokenizer(
            *map(list, zip(*rows, strict=True)), truncation=True, max_length=self.max_length
        )
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    @property
    def max_length(self) -> int:
        return self.task.config.max_length

    def collator(self) -> transformers.DataCollatorWithPadding:
        return transformers.DataCollatorWithPadding(self.tokenizer)


def tfidf(problem: Problem) -> np.ndarray:
    """Words, pairs of words, and pieces of three to five letters."""
    texts = [text for row in problem.rows("train") for text in row]
    vectorisers = [
        TfidfVectorizer(sublinear_tf=True, **terms).fit(texts)
        for terms in ({"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (3, 5), "min_df": 2})
    ]
    return _probe(
        problem, lambda texts: sparse.hstack([each.transform(texts) for each in vectorisers]) / np.sqrt(2)
    )


def frozen_embeddings(problem: Problem) -> np.ndarray:
    """The two texts of a pair are embedded apart, as a sentence encoder is meant to be used."""
    model = _MeanPooled(problem)

    def embed(texts: Sequence[str]) -> np.ndarray:
        means = model.infer(problem.tokenised([(text,) for text in texts]), "means")
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    return _probe(problem, embed)


def trainer(problem: Problem, rate: float, batch_size: int) -> np.ndarray:
    """Mean pooling, a head at ten times the rate, batches grouped by length, and the best precision."""
    transformers.set_seed(problem.seed)
    model, inputs = _MeanPooled(problem), problem.tokenised(problem.rows("train"))
    rows = [row | {"labels": target} for row, target in zip(inputs, problem.targets.tolist(), strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=10**6,
            per_device_train_batch_size=batch_size,
            train_sampling_strategy="group_by_length",
            seed=problem.seed,
            bf16=_has_bf16(),
            use_cpu=not torch.cuda.is_available(),
            logging_nan_inf_filter=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        groups = [{"params": model.encoder.parameters()}, {"params": model.head.parameters(), "factor": 10}]
        stock = transformers.Trainer(
            model,
            arguments,
            problem.collator(),
            rows,
            callbacks=[_Clock(problem.seconds, rate)],
            optimizers=(torch.optim.AdamW(groups, fused=True), None),
        )
        stock.model_accepts_loss_kwargs = False
        stock.remove_callback(transformers.PrinterCallback)
        stock.train()
    return model.infer(problem.tokenised(problem.rows("dev")), "logits")


def setfit(problem: Problem, rate: float) -> np.ndarray:
    """It knows only single texts and classes. So a pair is joined, and numbers are cut into five ranks."""
    import setfit

    model = setfit.SetFitModel.from_pretrained(problem.encoder)
    body, classes = model.model_body, problem.targets
    body.max_seq_length = problem.max_length
    if problem.regresses:
        classes = np.digitize(classes, np.quantile(classes, [0.2, 0.4, 0.6, 0.8]))
    train, dev = (
        [f" {body.tokenizer.sep_token} ".join(row) for row in problem.rows(split)]
        for split in ("train", "dev")
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = setfit.TrainingArguments(
            folder,
            max_steps=int(100 * problem.seconds) + 1,  # it draws all their pairs in advance
            seed=problem.seed,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            show_progress_bar=False,
        )
        clock = _Clock(problem.seconds, rate)
        stock = setfit.Trainer(model, arguments, callbacks=[clock])
        with torch.autocast(body.device.type, torch.bfloat16, enabled=_has_bf16(), cache_enabled=False):
            stock.train_embeddings(train[:_SETFIT_ROWS], classes[:_SETFIT_ROWS].tolist())
    return _fit(problem, *(body.encode(texts, normalize_embeddings=True) for texts in (train, dev)))


def _has_bf16() -> bool:
    return hardware.Machine.of(hardware.default_device()).best_precision == "bf16"


class _Clock(transformers.TrainerCallback):
    """A whole schedule, up and then down to zero, in a given time."""

    def __init__(self, seconds: float, rate: float) -> None:
        self.seconds, self.rate = seconds, rate

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.started = perf_counter()

    def on_pre_optimizer_step(
        self, args: object, state: object, control: Any, optimizer: torch.optim.Optimizer, **_: object
    ) -> None:
        spent = min((perf_counter() - self.started) / self.seconds, 1)
        rate = self.rate * min(spent / _WARM_UP, (1 - spent) / (1 - _WARM_UP))
        for group in optimizer.param_groups:
            group["lr"] = group.get("factor", 1) * rate
        control.should_training_stop = spent == 1


class _MeanPooled(nn.Module):
    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem
        # With dropout, a CPU's SDPA is slower.
        attention = "sdpa" if torch.cuda.is_available() else "eager"
        self.encoder = transformers.AutoModel.from_pretrained(
            problem.encoder, attn_implementation=attention, use_kernels=False
        )
        width = len(problem.task.head.labels)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(self.encoder.config.hidden_size, width))
        counts = np.bincount(problem.targets, minlength=width) if problem.balances else np.ones(width)
        self.register_buffer("class_weights", torch.tensor(1 / counts.clip(min=1), dtype=torch.float32))
        self.to(hardware.default_device())

    def forward(self, labels: Tensor | None = None, **inputs: Tensor) -> dict[str, Tensor]:
        real = inputs["attention_mask"][..., None]
        means = (self.encoder(**inputs).last_hidden_state * real).sum(1) / real.sum(1)
        logits = self.head(means).float()
        if labels is None:
            return {"means": means, "logits": logits}
        if self.problem.regresses:
            return {"loss": F.mse_loss(logits[:, 0], labels)}
        return {"loss": F.cross_entropy(logits, labels, self.class_weights)}

    @torch.no_grad()
    def infer(self, rows: list[dict[str, list[int]]], output: str) -> np.ndarray:
        self.eval()
        order, collate = np.argsort([len(row["input_ids"]) for row in rows]), self.problem.collator()
        device, outputs = self.class_weights.device, []
        with torch.autocast(device.type, torch.bfloat16, enabled=_has_bf16()):
            for batch in np.array_split(order, -(-len(rows) // _BATCH)):
                outputs.append(self(**collate([rows[row] for row in batch]).to(device))[output].float().cpu())
        return torch.cat(outputs).numpy()[np.argsort(order)]


def _probe(problem: Problem, embed: Callable[[Sequence[str]], Any]) -> np.ndarray:
    """A pair's features are both unit vectors, their difference and product, and their cosine."""

    def features(split: str) -> Any:
        first, *others = (embed(texts) for texts in zip(*problem.rows(split), strict=True))
        if not others:
            return first
        is_sparse = sparse.issparse(first)
        first, second = (sparse.csr_array(each) for each in (first, others[0]))
        cosine = sparse.csr_array((first * second).sum(axis=1)[:, None])
        # Unscaled, the penalty would hold back the one feature that says most.
        joined = sparse.hstack([first, second, abs(first - second), first * second, 10 * cosine]).tocsr()
        return joined if is_sparse else joined.toarray()

    return _fit(problem, features("train"), features("dev"))


def _fit(problem: Problem, train: Any, dev: Any) -> np.ndarray:
    """A linear model, whose penalty is cross-validated on the training rows."""
    if problem.regresses:
        return RidgeCV(np.logspace(-2, 2, 9)).fit(train, problem.targets).predict(dev)[:, None]
    model = LogisticRegression(class_weight="balanced" if problem.balances else None, max_iter=200)
    with warnings.catch_warnings(action="ignore"):  # the weakest penalty may not converge
        search = GridSearchCV(model, {"C": [0.1, 1, 10, 100]}, scoring="neg_log_loss", cv=3)
        return search.fit(train, problem.targets).predict_log_proba(dev)
