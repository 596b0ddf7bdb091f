"""What a task scores without an encoder: by always giving the commonest answer, and with TF-IDF."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities, RowSet
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.scoring.calibration import calibrate
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.tasks.out_of_fold import folds_of
from wcacl_fast.tasks.task import Task

# They keep the baselines to a few seconds a task.
_MOST_ROWS = 20_000
_LEAST_ROWS = 2_000  # to which many labels may cut them
_MOST_TARGETS = 200_000  # rows times labels
_ROWS_AT_ONCE = 5_000  # since a file to score may have millions


def baselines(task: Task, splits: Mapping[str, Examples]) -> dict[str, float]:
    """Scores each baseline on `splits`. The kinds that label every token have none.

    Without training rows, the constant answer is taken from the scored ones, and there is no other baseline.
    """
    affordable = _MOST_TARGETS // len(task.head.labels)
    train = (task.train or next(iter(splits.values()))).sample_rows(
        min(max(affordable, _LEAST_ROWS), _MOST_ROWS)
    )
    if (targets := task.kind.ideal_logits(train)) is None:
        return {}
    constant = task.kind.calibrated(Calibration()).gist(targets.mean(axis=0, keepdims=True))
    logits = {"constant": [np.repeat(constant, len(rows), axis=0) for rows in splits.values()]}
    if len(task.train) and len(train) <= affordable:
        out_of_fold = _tfidf_out_of_fold(task, train, targets, next(iter(splits.values())))
        logits["tfidf"] = out_of_fold or _tfidf_logits(train, targets, list(splits.values()))
    scores = {}
    for name, by_split in logits.items():
        outputs = Outputs(task, dict(zip(splits, by_split, strict=True)), splits).under(Calibration())
        if name == "tfidf" and task.calibration.has_thresholds:  # then it gets its own, to keep the race fair
            outputs = outputs.under(calibrate(outputs).calibration)
        scores[name] = outputs.measure()["score"]
    return scores


def _tfidf_out_of_fold(
    task: Task, train: Examples, targets: np.ndarray, scored: Examples
) -> list[np.ndarray]:
    """Goes through the model's own folds, if it has any."""
    if (folds := folds_of(scored)) is None:
        return []
    dev, logits = task.dev["dev"], np.zeros((len(scored), targets.shape[1]), dtype=np.float32)
    for fold in np.unique(folds):
        held = RowSet.of([Identities.by_families(dev.take_rows(dev.rows[folds_of(dev) == fold]))])
        if (kept := ~held.give_away(Identities.by_families(train))).any():
            others, inside = (
                train.take_rows(np.flatnonzero(kept)),
                scored.take_rows(scored.rows[folds == fold]),
            )
            [logits[folds == fold]] = _tfidf_logits(others, targets[kept[train.rows]], [inside])
    return [logits]


def _tfidf_logits(train: Examples, targets: np.ndarray, scored: list[Examples]) -> list[np.ndarray]:
    """Ridge regression serves classes, sets of them and numbers alike."""
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    vocabulary = np.unique(_terms(train)[1])
    model = make_pipeline(TfidfTransformer(sublinear_tf=True), Ridge())
    model.fit(_counts(train, vocabulary), targets)

    def logits(rows: Examples) -> np.ndarray:
        return model.predict(_counts(rows, vocabulary)).reshape(len(rows), -1).astype(np.float32)

    return [np.concatenate(list(map(logits, rows.parts(_ROWS_AT_ONCE)))) for rows in scored]


def _terms(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Gives the sequence and a number for each token, and for each two tokens in a row."""
    owners = np.repeat(np.arange(len(examples), dtype=np.int32), examples.lengths)
    single = 2 * examples.tokens.astype(np.int64) + examples.segments + 1
    within = owners[1:] == owners[:-1]
    double = (single[:-1] << 32 | single[1:])[within]
    return np.concatenate([owners, owners[1:][within]]), np.concatenate([single, double])


def _counts(examples: Examples, vocabulary: np.ndarray) -> csr_array:
    owners, terms = _terms(examples)
    columns = np.searchsorted(vocabulary, terms).clip(max=len(vocabulary) - 1).astype(np.int32)
    known = vocabulary[columns] == terms
    return csr_array(
        (np.ones(known.sum()), (owners[known], columns[known])), (len(examples), len(vocabulary))
    )
