"""The usual ways to learn one task from a table. Each returns the logits of the problem's test rows."""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize
from torch import Tensor, nn

from bench import linear
from bench.problems import Problem, Rows
from wcacl_fast import hardware

Inputs = list[dict[str, Any]]  # of the encoder, for each sequence

_BATCH = 32  # for answers
_WINDOW = 128  # tokens. Sentence encoders are trained on no more
_SETFIT_ROWS = 2000  # at most, since it lists all their pairs
_WARM_UP = 0.1  # of the time
_LENGTH, _PENALTY = 10, 3  # of the vectors under a solved head, and on its weights
_IGNORED = -100  # the label of a token that begins no word


def tfidf(problem: Problem) -> np.ndarray:
    """Words, pairs of words, and pieces of two to five characters. For tags, the words near and far."""
    if problem.kind == "tagging":
        vectoriser = TfidfVectorizer(analyzer=_word_terms, use_idf=False)
        train, test = (
            [(row, place) for row in rows for place in range(len(row))]
            for rows in (problem.train, problem.test)
        )
        return linear.fit(problem, vectoriser.fit_transform(train), vectoriser.transform(test))
    texts = [text for row in problem.train for text in row]
    vectorisers = [
        TfidfVectorizer(sublinear_tf=True, **terms).fit(texts)
        for terms in ({"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (2, 5), "min_df": 2})
    ]
    return _probe(
        problem,
        lambda texts: sparse.hstack([each.transform(texts) for each in vectorisers], "csr") / np.sqrt(2),
    )


def _word_terms(word_in_row: tuple[Sequence[str], int]) -> list[str]:
    row, place = word_in_row
    near = {step: row[place + step] if 0 <= place + step < len(row) else "" for step in range(-3, 4)}
    word = row[place].lower()
    terms = [f"word {step} {each.lower()}" for step, each in near.items()]
    terms += [f"pair {step} {near[step].lower()} {near[step + 1].lower()}" for step in range(-2, 2)]
    terms += [f"row {each.lower()}" for each in row]
    terms += [f"shape {step} {_shape(near[step])}" for step in (-1, 0, 1)]
    return terms + [term for size in (2, 3, 4) for term in (f"start {word[:size]}", f"end {word[-size:]}")]


def _shape(word: str) -> str:
    """Such as "Xx-0" for "Covid-19"."""
    kinds = (
        "X" if each.isupper() else "x" if each.isalpha() else "0" if each.isdigit() else each for each in word
    )
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))


def frozen_embeddings(problem: Problem) -> np.ndarray:
    """The two texts of a pair are embedded apart, as a sentence encoder is meant to be used."""
    model = _Network(problem)
    if problem.kind == "tagging":
        train, test = (normalize(model.of_rows(rows, "vectors")) for rows in (problem.train, problem.test))
        return linear.fit(problem, train, test)

    def embed(texts: Sequence[str]) -> np.ndarray:
        size = min(_WINDOW, problem.max_length)
        windows = model.tokenizer(
            list(texts), truncation=True, max_length=size, return_overflowing_tokens=True
        )
        owners = windows.pop("overflow_to_sample_mapping")
        weights = sparse.csr_array((list(map(len, windows["input_ids"])), (owners, range(len(owners)))))
        return normalize(weights @ np.stack(model.infer(_by_sequence(windows), "vectors")))

    return _probe(problem, embed)


def trainer(problem: Problem, rate: float, batch_size: int, solves_head: bool = False) -> np.ndarray:
    """Mean pooling, a head at ten times the rate, batches grouped by length, and the best precision."""
    transformers.set_seed(problem.seed)
    model = _Network(problem)
    rows = model.labelled()
    if solves_head:
        model.solve_head()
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
            model.collator,
            rows,
            callbacks=[_Clock(problem.seconds, rate)],
            optimizers=(torch.optim.AdamW(groups, fused=True), None),
        )
        stock.model_accepts_loss_kwargs = False
        stock.remove_callback(transformers.PrinterCallback)
        stock.train()
    return model.of_rows(problem.test, "logits")


def tuned_trainer(problem: Problem, rates: Sequence[float], batch_size: int) -> np.ndarray:
    """Tries each rate for half of the time, scores it on a fifth of the rows, and then trains on all."""
    trial, truths = replace(problem, seconds=problem.seconds / 2).divided(*next(problem.folds()))
    solves_head = problem.kind != "tagging"
    trials = {
        rate: linear.at_best_threshold(trial, trainer(trial, rate, batch_size, solves_head), truths)
        for rate in rates
    }
    best = max(trials, key=trials.__getitem__)
    return trainer(problem, best, batch_size, solves_head) - trials[best][1]


def setfit(problem: Problem, rate: float) -> np.ndarray:
    """It knows only single texts and classes. So a pair is joined, and numbers are cut into five ranks."""
    import setfit

    strategy = "one-vs-rest" if problem.kind == "multilabel" else None
    model = setfit.SetFitModel.from_pretrained(problem.encoder, multi_target_strategy=strategy)
    body, classes = model.model_body, problem.targets
    body.max_seq_length = problem.max_length
    if problem.kind == "regression":
        classes = np.digitize(classes, np.quantile(classes, [0.2, 0.4, 0.6, 0.8]))
    train, test = (
        [f" {body.tokenizer.sep_token} ".join(row) for row in rows] for rows in (problem.train, problem.test)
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
    return linear.fit(problem, *(body.encode(texts, normalize_embeddings=True) for texts in (train, test)))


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


class _Network(nn.Module):
    """An encoder and a linear head, on the mean of a row's states or, for tags, on each of them."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem, self.tags, self.length = problem, problem.kind == "tagging", None
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(problem.encoder)
        pads = (
            transformers.DataCollatorForTokenClassification
            if self.tags
            else transformers.DataCollatorWithPadding
        )
        self.collator = pads(self.tokenizer)
        # With dropout, a CPU's SDPA is slower.
        attention = "sdpa" if torch.cuda.is_available() else "eager"
        self.encoder = transformers.AutoModel.from_pretrained(
            problem.encoder, attn_implementation=attention, use_kernels=False
        )
        width, targets = len(problem.labels), problem.targets
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(self.encoder.config.hidden_size, width))
        weights = np.ones(width)
        if problem.kind == "multilabel":
            weights = np.sqrt((1 - targets).sum(0).clip(min=1) / targets.sum(0).clip(min=1))
        elif problem.balances:
            weights /= np.bincount(targets, minlength=width).clip(min=1)
        self.register_buffer("class_weights", torch.tensor(weights, dtype=torch.float32))
        self.to(hardware.default_device())

    def forward(self, labels: Tensor | None = None, **inputs: Tensor) -> dict[str, Tensor]:
        vectors, real = self.encoder(**inputs).last_hidden_state, inputs["attention_mask"][..., None]
        if not self.tags:
            vectors = (vectors * real).sum(1) / real.sum(1)
        if self.length:
            vectors = self.length * F.normalize(vectors)
        logits = self.head(vectors).float()
        return (
            {"vectors": vectors, "logits": logits} if labels is None else {"loss": self._loss(logits, labels)}
        )

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.problem.kind == "regression":
            return F.mse_loss(logits[:, 0], labels)
        if self.problem.kind == "multilabel":  # averaged over labels, it would hardly leave the prior
            mean = F.binary_cross_entropy_with_logits(logits, labels.float(), pos_weight=self.class_weights)
            return logits.shape[1] * mean
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), self.class_weights)

    def solve_head(self) -> None:
        """Fits it to the frozen encoder's vectors, and keeps the embeddings as they are from then on."""
        self.length, head, device = _LENGTH, self.head[1], self.class_weights.device
        self.encoder.get_input_embeddings().requires_grad_(False)
        vectors = torch.from_numpy(self.of_rows(self.problem.train, "vectors")).to(device)
        labels = torch.from_numpy(self.problem.targets).to(device)
        optimizer = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            total = (
                self._loss(head(vectors), labels) + _PENALTY / 2 / len(labels) * head.weight.square().sum()
            )
            total.backward()
            return total

        optimizer.step(loss)
        optimizer.zero_grad()

    def labelled(self) -> Inputs:
        encoded, targets = self._encoded(self.problem.train), iter(self.problem.targets.tolist())
        if not self.tags:
            return _by_sequence({**encoded, "labels": list(targets)})
        labels = [[_IGNORED] * len(tokens) for tokens in encoded["input_ids"]]
        for number, row in enumerate(self.problem.train):
            for word, target in enumerate(islice(targets, len(row))):
                if tokens := encoded.word_to_tokens(number, word):
                    labels[number][tokens.start] = target
        return _by_sequence({**encoded, "labels": labels})

    def of_rows(self, rows: Rows, output: str) -> np.ndarray:
        """Gives it for each row, or for each word. A word without a token gets its row's first token's."""
        encoded = self._encoded(rows)
        outputs = self.infer(_by_sequence(encoded), output)
        if self.tags:
            words = ((number, word) for number, row in enumerate(rows) for word in range(len(row)))
            outputs = [outputs[row][(encoded.word_to_tokens(row, word) or [0])[0]] for row, word in words]
        return np.stack(outputs)

    def _encoded(self, rows: Rows) -> transformers.BatchEncoding:
        columns = [list(map(list, rows))] if self.tags else map(list, zip(*rows, strict=True))
        limit = self.problem.max_length
        return self.tokenizer(*columns, is_split_into_words=self.tags, truncation=True, max_length=limit)

    @torch.no_grad()
    def infer(self, rows: Inputs, output: str) -> list[np.ndarray]:
        self.eval()
        order = np.argsort([len(row["input_ids"]) for row in rows])
        device, outputs = self.class_weights.device, []
        with torch.autocast(device.type, torch.bfloat16, enabled=_has_bf16()):
            for batch in np.array_split(order, -(-len(rows) // _BATCH)):
                inputs = self.tokenizer.pad([rows[row] for row in batch], return_tensors="pt").to(device)
                outputs.extend(self(**inputs)[output].float().cpu().numpy())
        return [outputs[place] for place in np.argsort(order)]


def _by_sequence(columns: Any) -> Inputs:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _probe(problem: Problem, embed: Callable[[Sequence[str]], Any]) -> np.ndarray:
    """A pair's features are both unit vectors, their difference and product, and their cosine."""

    def features(rows: Rows) -> Any:
        first, *others = (embed(texts) for texts in zip(*rows, strict=True))
        if not others:
            return first
        is_sparse = sparse.issparse(first)
        first, second = (sparse.csr_array(each) for each in (first, others[0]))
        cosine = sparse.csr_array((first * second).sum(axis=1)[:, None])
        # Unscaled, the penalty would hold back the one feature that says most.
        joined = sparse.hstack([first, second, abs(first - second), first * second, 10 * cosine]).tocsr()
        return joined if is_sparse else joined.toarray()

    return linear.fit(problem, features(problem.train), features(problem.test))
