"""The kinds of task. Each holds its objective: head, targets, loss, decoding and metrics."""

from wcacl_fast.kinds.base import Kind
from wcacl_fast.kinds.classification import Classification
from wcacl_fast.kinds.multilabel import Multilabel
from wcacl_fast.kinds.qa import SpanQA
from wcacl_fast.kinds.ranking import Ranking
from wcacl_fast.kinds.regression import Regression
from wcacl_fast.kinds.tagging import Tagging

__all__ = ["KINDS", "Kind"]

KINDS: dict[str, Kind] = {
    kind.name: kind() for kind in (Classification, Multilabel, Regression, Ranking, SpanQA, Tagging)
}
