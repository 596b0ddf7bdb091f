"""From files to examples: a reader for each kind of task."""

from wcacl_fast.config import TaskConfig
from wcacl_fast.tasks.readers.base import Reader, Reading
from wcacl_fast.tasks.readers.classification import ClassificationReader
from wcacl_fast.tasks.readers.multilabel import MultilabelReader
from wcacl_fast.tasks.readers.qa import QAReader
from wcacl_fast.tasks.readers.ranking import RankingReader
from wcacl_fast.tasks.readers.regression import RegressionReader
from wcacl_fast.tasks.readers.tagging import TaggingReader
from wcacl_fast.tasks.settings import resolved

__all__ = ["READERS", "Reader", "Reading", "reader_of"]

READERS: dict[str, type[Reader]] = {  # by the name of the kind that takes its examples
    "classification": ClassificationReader,
    "multilabel": MultilabelReader,
    "regression": RegressionReader,
    "ranking": RankingReader,
    "qa": QAReader,
    "tagging": TaggingReader,
}


def reader_of(config: TaskConfig) -> Reader:
    return READERS[resolved(config).kind](config)
