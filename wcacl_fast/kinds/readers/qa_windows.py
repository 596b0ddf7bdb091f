"""Questions as windows, with all that decoding needs to find its way back to the passage's characters."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.formats.passages import Passage, Question
from wcacl_fast.data.records import Records
from wcacl_fast.data.sequencer import Collector, Sequencer
from wcacl_fast.data.windows import answer_tokens, checked_overlap, windows
from wcacl_fast.kinds.readers.base import Reader

# Whether to keep a question, given the tokens of its answer if they were found.
Filter = Callable[[Question, range | None], bool]

_PER_WINDOW = ("context", "question", "context_start", "context_end")


class WindowCollector:
    """Makes examples whose targets are the answer's first and last token, or 0 and 0, and whose extras are:

    context, question             [N] numbers for `lookup`: the passage, and the question's id and answers
    context_start, context_end    [N] the part of each window that is passage
    may_abstain                   [N] whether "no answer" is an answer
    characters                    [total, 2] where each token lies in the passage

    The prefix goes before the question, so it opens every window and is never part of the passage.
    """

    def __init__(self, reader: Reader, sequencer: Sequencer) -> None:
        self._sequencer = sequencer
        self._room = reader.max_length - sequencer.n_special(2)
        self._overlap = checked_overlap(reader.config.overlap, reader.max_length, most=self._room - 2)
        # A question may take half of what the overlap leaves, so that the windows always move on.
        self._longest_question = (self._room - self._overlap) // 2
        self._prefix = reader.prefix
        self._sequencer.opening(self._prefix, self._longest_question)  # refuses one that would be all of it
        self._collector = Collector()
        self._targets, self._extras, self._characters = array("f"), array("q"), array("i")
        self._records = Records()
        self._contexts: dict[str, int] = {}
        self._may_abstain = False

    def add(self, passages: Sequence[Passage], keep: Filter) -> None:
        contexts = self._sequencer.encodings([passage.context for passage in passages])
        texts = [self._prefix + one.text.strip() for passage in passages for one in passage.questions]
        asked = iter(self._sequencer.ids(texts))
        for passage, encoding in zip(passages, contexts, strict=True):
            self._may_abstain |= passage.may_abstain
            if passage.context not in self._contexts:
                self._contexts[passage.context] = self._records.add(passage.context)
            context, characters = encoding.ids, np.array(encoding.offsets, dtype=np.int32).reshape(-1, 2)
            for question, ids in zip(passage.questions, asked, strict=False):
                answer = answer_tokens(passage.context, characters, question.located)
                if keep(question, answer):
                    record = self._records.add([question.id, question.answers])
                    self._add_windows(
                        ids, context, characters, answer, (self._contexts[passage.context], record)
                    )

    def _add_windows(
        self,
        question: list[int],
        context: list[int],
        characters: np.ndarray,
        answer: range | None,
        records: tuple[int, int],
    ) -> None:
        kept = question[: self._longest_question]
        for window in windows(len(context), self._room - len(kept), self._overlap):
            part = slice(window.start, window.stop)
            sequence = self._sequencer.join([kept, context[part]], truncated=len(kept) < len(question))
            self._collector.add(sequence, same_row=window.start > 0)
            end = len(sequence.tokens) - self._sequencer.n_closing(2)
            start = end - len(window)
            self._extras.extend((*records, start, end))
            placed = np.zeros((len(sequence.tokens), 2), dtype=np.int32)
            placed[start:end] = characters[part]
            self._characters.frombytes(placed.tobytes())
            if answer and answer[0] in window and answer[-1] in window:
                self._targets.extend(start + token - window.start for token in (answer[0], answer[-1]))
            else:
                self._targets.extend((0, 0))

    def examples(self) -> Examples:
        columns = np.asarray(self._extras).reshape(-1, len(_PER_WINDOW)).T.copy()
        extras = dict(zip(_PER_WINDOW, columns, strict=True))
        extras["may_abstain"] = np.full(columns.shape[1], self._may_abstain)
        return self._collector.examples(
            np.reshape(self._targets, (-1, 2)),
            extras,
            token_extras={"characters": np.asarray(self._characters).reshape(-1, 2)},
            shared=self._records.arrays(),
        )
