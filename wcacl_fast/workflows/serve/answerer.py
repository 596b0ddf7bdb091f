"""Answers to several requests at once.

Each is read alone, and only the tokens are put together. Readers take their rows for one file, and draw
conclusions from one row about the next, which must never reach from one client to another.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.records import end_to_end
from wcacl_fast.inference.answers import with_top
from wcacl_fast.inference.model import Answer
from wcacl_fast.inference.unlabelled import load_in_step, portions
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.serving import Export
from wcacl_fast.workflows.opening import Opened
from wcacl_fast.workflows.serve.queries import Query
from wcacl_fast.workflows.serve.refusals import Refusal, refusal_for


class Reply(NamedTuple):
    answers: list[Answer]
    cut: list[int]  # for each task, the rows that were too long to be read whole


class _Read(NamedTuple):
    query: Query
    tasks: Sequence[TaskSpec]
    chunks: list[list[Examples]]  # each has the same rows, as each task reads them


class Answerer:
    """Making one loads the model, so that no request waits for that."""

    def __init__(self, opened: Opened) -> None:
        self._export = opened if isinstance(opened, Export) else None
        names = opened.names if isinstance(opened, Export) else list(opened.records)
        listed = names if isinstance(opened, Export) else opened.listed_names
        self.tasks = {name: opened.task(name) for name in names}
        self.only_task = listed[0] if len(listed) == 1 else None
        self._model, self._sequencer = opened.model, opened.sequencer

    def __call__(self, queries: Sequence[Query]) -> list[Reply | Refusal]:
        """A query that fails gets a refusal, and the others their replies."""
        outcomes: dict[int, Reply | Refusal] = {}
        alike: dict[object, dict[int, _Read]] = defaultdict(dict)
        for place, query in enumerate(queries):
            try:
                read = self._read(query)
            except BaseException as error:  # a panic in the tokeniser is no Exception
                outcomes[place] = refusal_for(error)
            else:
                alike[query.names, query.top][place] = read
        for reads in alike.values():
            outcomes.update(zip(reads, self._outcomes(list(reads.values())), strict=True))
        return [outcomes[place] for place in range(len(queries))]

    def _read(self, query: Query) -> _Read:
        named = [self.tasks[name] for name in query.names]
        tasks = with_top(self._export.suited_to(query.rows, named) if self._export else named, query.top)
        sources = portions(tasks, query.rows)
        return _Read(
            query, tasks, [one for each in sources for one in load_in_step(tasks, each, self._sequencer)]
        )

    def _outcomes(self, reads: Sequence[_Read]) -> Sequence[Reply | Refusal]:
        try:
            return self._replies(reads)
        except BaseException as error:  # such as a lack of memory
            if len(reads) == 1:
                return [refusal_for(error)]
        return [outcome for read in reads for outcome in self._outcomes([read])]

    def _replies(self, reads: Sequence[_Read]) -> list[Reply]:
        by_task = zip(*(chunks for read in reads for chunks in read.chunks), strict=True)
        wholes = list(map(cache(end_to_end), by_task))  # tasks that read alike still get the same object
        rows = zip(*self._model.answers(wholes, reads[0].tasks), strict=True) if wholes else iter(())
        replies = []
        for query, tasks, chunks in reads:
            answers = [
                dict(zip(query.names, row, strict=True)) if query.by_name else row[0]
                for row in islice(rows, sum(each[0].n_rows for each in chunks))
            ]
            cut = [sum(each[place].n_truncated for each in chunks) for place in range(len(tasks))]
            replies.append(Reply(answers, cut))
        return replies
