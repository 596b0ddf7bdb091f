"""Candidates in groups, such as a question's answers. They train as two classes, and are scored by rank."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.kinds.base import Rated, Readout, Tallies
from wcacl_fast.kinds.classification import Classification
from wcacl_fast.kinds.readers.classification import classes_of
from wcacl_fast.kinds.readers.ranking import RankingReader


class Ranking(Classification):
    name = "ranking"
    reader = RankingReader
    lists_classes = False
    keys = (*Classification.keys, "group")
    known_metrics = default_metrics = ("map", "mrr")
    ranks_rows = True

    def check(self) -> None:
        super().check()
        if len(names := list(self.names.values())) > 2:
            raise self.refusal(
                f"a ranking has two labels, right and wrong, and this has {names[:10]}. "
                "Merge them into two with `label_map`."
            )
        self.positive()

    def readout(self) -> Readout:
        return super().readout()._replace(positive=self.names[self.positive()])

    def rated_predictions(self, logits: np.ndarray, examples: Examples) -> Rated:
        """`score`, the probability of being right, is what to sort a group by."""
        positive = self.readout().positive
        rows, confidences = super().rated_predictions(logits, examples)
        return [row | {"score": row["probabilities"][positive]} for row in rows], confidences

    def metrics(self, logits: np.ndarray, examples: Examples, names: Sequence[str]) -> dict[str, float]:
        positive, groups = self.positive(), examples.extras["group"]
        scores = self.gist(logits)["probabilities"][:, positive]
        # Files often list right answers first, so ties must not fall in the file's order.
        order = np.lexsort((fixed_order(len(groups)), -scores, groups))
        right = np.split(classes_of(examples)[order] == positive, np.flatnonzero(np.diff(groups[order])) + 1)
        ranks = [np.flatnonzero(group) + 1 for group in right if group.any()]
        values = {
            "map": [np.mean(np.arange(1, len(found) + 1) / found) for found in ranks],
            "mrr": [1 / found[0] for found in ranks],
        }
        return {name: 100 * fmean(values[name] or [0]) for name in names}

    def only_answer(self, logits: np.ndarray) -> None:
        """A ranking needs no candidate to be likelier right than wrong."""

    def tallies(self, logits: np.ndarray, examples: Examples) -> Tallies:
        return {}
