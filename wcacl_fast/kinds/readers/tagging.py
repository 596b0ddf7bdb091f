"""Sentences with a tag per word."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.formats.annotations import in_layers
from wcacl_fast.data.formats.sentences import (
    Sentence,
    is_table,
    read_sentences,
    require_one_column_of_tags,
    untagged,
)
from wcacl_fast.data.identity import IdentityCollector
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.records import lookup
from wcacl_fast.data.schemes import OUTSIDE
from wcacl_fast.data.sequencer import Sequencer, chunked
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.readers.base import CHUNK_ROWS, NewRow, Reader, Survey, changed_in_use, without_rows
from wcacl_fast.kinds.readers.numbering import Numbering
from wcacl_fast.kinds.readers.tagging_windows import WordCollector
from wcacl_fast.kinds.readers.unreached import Unreached


class TaggingReader(Reader):
    def read(self, source: Source, sequencer: Sequencer, training: bool) -> tuple[Examples, Notes]:
        collector, identities, notes = WordCollector(self, sequencer), IdentityCollector(), Notes()
        number, unreached, cluster_at = Numbering(source, notes), Unreached(), self.clusters(source)
        if self.config.split_by and not (self.is_table(source) or source.has_a_word_per_row):
            raise InputError(
                f"{source}: a CoNLL file has no named columns. Remove `split_by`, or give a table."
            )

        def labelled() -> Iterator[Sentence]:
            for sentence in self._labelled(source, notes, unreached):
                identities.add([sentence.text], cluster_at(sentence.place))
                yield sentence

        for sentences in chunked(labelled(), CHUNK_ROWS):
            collector.add(sentences, number)
        if places := collector.overlapped:
            shared = f"{places[0]}: {len(places):,} span(s) share a word with an earlier one, the first here."
            if self.config.tidies and not self.config.layer:
                raise InputError(
                    f"{source}, {shared} A word has one tag. Put a space between the two in the text, or set "
                    "`layer = 1` to learn only the first."
                )
            notes.doubts.append(f"{shared} A word has one tag, so they are left out.")
        if places := collector.widened:
            notes.doubts.append(
                f"{places[0]}: {len(places):,} span(s) start or end within a word, the first here, and are "
                "widened to whole words. If that surprises you, check how the file counts characters."
            )
        left_out = unreached.rows(notes) if self.config.tidies else ()
        return without_rows(identities.attached_to(collector.examples()), left_out), notes

    def survey(self, source: Source, training: bool) -> Survey:
        number, first = Numbering(source, notes := Notes()), None
        for sentence in self._labelled(source, notes, Unreached()):
            spans = sentence.spans or ()
            for tag in sentence.tags or [OUTSIDE, *(f"B-{span.label}" for span in spans)]:
                number(tag, sentence.place)
            if not (first and first.label):
                entities = [(sentence.text[span.start : span.end], span.label) for span in spans]
                first = Survey(notes, [sentence.text], sentence.tags or entities)
        return first or Survey(notes)

    def _labelled(self, source: Source, notes: Notes, unreached: Unreached) -> Iterator[Sentence]:
        """Gives the sentences to learn from, with the spans of the task's layer."""
        if self.config.tidies:
            require_one_column_of_tags(source)
        for sentence in read_sentences(source, labelled=True):
            if sentence.left_out:
                notes.skip(sentence.left_out, sentence.place)
                continue
            unreached.add(sentence.place, sentence.spans == [] and not sentence.is_reviewed)
            layers, layer = in_layers(sentence.spans or ()), self.config.layer
            if len(layers) > 1 and not layer and self.config.tidies:
                raise InputError(
                    f"{source}, {sentence.place}: spans overlap here, and a task gives a word one tag. Set "
                    "`layer = 1` for the outer spans, and add a task with `layer = 2` for those within them."
                )
            if layer and layers:
                sentence = sentence._replace(spans=layers[layer - 1] if layer <= len(layers) else [])
            yield sentence

    def stream(self, source: Source, sequencer: Sequencer) -> Iterator[Examples]:
        for sentences in chunked(read_sentences(source, labelled=False), CHUNK_ROWS):
            yield self._chunk(sentences, sequencer)

    def of_texts(self, texts: Sequence[str], sequencer: Sequencer) -> Examples:
        return self._chunk([untagged("", text) for text in texts], sequencer)

    def _chunk(self, sentences: Sequence[Sentence], sequencer: Sequencer) -> Examples:
        collector = WordCollector(self, sequencer)
        collector.add(sentences)
        return collector.examples()

    def new_rows(self, source: Source) -> Iterator[NewRow]:
        for sentence in read_sentences(source, labelled=False):
            yield NewRow(
                sentence.place, {source.columns.text[0]: sentence.words or sentence.text}, [sentence.text]
            )

    def texts(self, source: Source) -> Iterator[str]:
        return (sentence.text for sentence in read_sentences(source, labelled=True))

    def inputs(self, source: Source, examples: Examples) -> list[dict[str, Any]]:
        texts = [lookup(examples, "sentence", window)[0] for window in examples.row_starts]
        found: list[dict[str, Any]] = []
        for sentence in read_sentences(source, labelled=True):
            if sentence.text == texts[len(found)] and not sentence.left_out:
                found.append({"place": sentence.place, "text": sentence.text})
                if len(found) == len(texts):
                    return found
        raise changed_in_use(source)

    def is_table(self, source: Source) -> bool:
        return is_table(source) and not source.has_a_word_per_row

    def reads_as(self, source: Source) -> str:
        if source.has_a_word_per_row:
            return "a word on each row"
        return super().reads_as(source) if is_table(source) else "text without a header"

    @staticmethod
    def labelled(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        windows = np.searchsorted(examples.offsets, first_tokens(examples), side="right") - 1
        return examples.rows[windows], tags_of(examples)


def first_tokens(examples: Examples) -> np.ndarray:
    """[words] the token that stands for each word."""
    return examples.token_extras["words"][:, 2].nonzero()[0]


def tags_of(examples: Examples) -> np.ndarray:
    return examples.token_extras["targets"][first_tokens(examples), 0].astype(np.int64)
