"""Questions about passages."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.formats.columns import plain
from wcacl_fast.data.formats.passages import Question
from wcacl_fast.data.formats.questions import has_a_row_per_question, read_passages
from wcacl_fast.data.identity import IdentityCollector
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.records import lookup
from wcacl_fast.data.sequencer import Sequencer, chunked
from wcacl_fast.data.sources import Source
from wcacl_fast.kinds.readers.base import NewRow, Reader, Survey, changed_in_use, every_tenth
from wcacl_fast.kinds.readers.qa_windows import WindowCollector

CHUNK_PASSAGES = 128


class QAReader(Reader):
    takes_bare_texts = False

    def read(self, source: Source, sequencer: Sequencer, training: bool) -> tuple[Examples, Notes]:
        collector, notes = WindowCollector(self, sequencer), Notes()
        cluster_at, by_title = self.clusters(source), plain(self.config.split_by or "") == "title"
        titles: dict[str, str] = {}  # by place, for SQuAD's articles
        clusters: list[str] = []  # of the questions that are kept

        def keep(question: Question, answer: range | None) -> bool:
            if not question.answers:
                notes.skip("no answer given", question.place)
            elif training and answer is None and question.answers != [""]:  # scoring needs only the text
                notes.skip("an answer that is not where the file says", question.place)
            else:
                place = question.place
                clusters.append(titles.get(place) or cluster_at(place.partition(", qas[")[0]))
                return True
            return False

        for passages in chunked(read_passages(source), CHUNK_PASSAGES):
            titled = (passage for passage in passages if by_title and passage.title)
            titles = {
                one.place: self.cluster(passage.title) for passage in titled for one in passage.questions
            }
            collector.add(passages, keep)
        return _identified(collector.examples(), clusters), notes

    def survey(self, source: Source, training: bool) -> Survey:
        asked = ((one, passage.context) for passage in read_passages(source) for one in passage.questions)
        examples = (Survey(Notes(), [one.text, text], one.answers[0]) for one, text in asked if one.answers)
        first = next(examples, Survey(Notes()))
        deque(examples, maxlen=0)
        return first

    def stream(self, source: Source, sequencer: Sequencer) -> Iterator[Examples]:
        # Known before the first chunk, so that no question's answer depends on where it stands in the file.
        may_abstain = any(passage.may_abstain for passage in read_passages(source))
        asked = (p._replace(may_abstain=may_abstain) for p in read_passages(source) if p.questions)
        for passages in chunked(asked, CHUNK_PASSAGES):
            collector = WindowCollector(self, sequencer)
            collector.add(passages, keep=lambda question, answer: True)
            yield collector.examples()

    def new_rows(self, source: Source) -> Iterator[NewRow]:
        for passage in read_passages(source):
            for one in passage.questions:
                yield NewRow(one.place, {"question": one.text, "context": passage.context}, [passage.context])

    def texts(self, source: Source) -> Iterator[str]:
        return (passage.context for passage in read_passages(source))

    def inputs(self, source: Source, examples: Examples) -> list[dict[str, Any]]:
        keys = [
            (lookup(examples, "question", at)[0], lookup(examples, "context", at))
            for at in examples.row_starts
        ]
        wanted = set(keys)
        asked = ((one, passage.context) for passage in read_passages(source) for one in passage.questions)
        found = {(one.id, context): one for one, context in asked if (one.id, context) in wanted}
        if len(found) < len(wanted):
            raise changed_in_use(source)
        return [
            {"place": found[key].place, "id": key[0], "question": found[key].text, "context": key[1]}
            for key in keys
        ]

    def is_table(self, source: Source) -> bool:
        return has_a_row_per_question(source)

    def reads_as(self, source: Source) -> str:
        return "questions about passages"

    def held_out(self, examples: Examples) -> np.ndarray:
        """Whole passages, since their questions give each other away."""
        contexts = np.unique(examples.extras["context"])
        chosen = every_tenth(contexts[fixed_order(len(contexts))], len(contexts))
        return np.unique(examples.rows[np.isin(examples.extras["context"], chosen)])


def _identified(examples: Examples, clusters: list[str]) -> Examples:
    """A question is known by its passage."""
    numbers: dict[tuple[int, str], int] = {}
    identities, of_rows = IdentityCollector(), []
    for sequence, cluster in zip(examples.row_starts, clusters, strict=True):
        if (key := (examples.extras["context"][sequence], cluster)) not in numbers:
            numbers[key] = len(numbers)
            identities.add([lookup(examples, "context", sequence)], cluster)
        of_rows.append(numbers[key])
    return identities.attached_to(examples, np.array(of_rows, dtype=np.int64)[examples.rows])
