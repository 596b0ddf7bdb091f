"""Questions about passages: SQuAD's JSON, MRQA's JSON Lines, and tables of one question per row."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from wcacl_fast.data import limits
from wcacl_fast.data.files import read_lines
from wcacl_fast.data.formats.tables import json_records, table_format
from wcacl_fast.data.sources import FileSource, JoinedSource, Source
from wcacl_fast.errors import InputError

FORMATS = "A `qa` task reads SQuAD's JSON or MRQA's JSON Lines: correct the file, or name another."
_SQUADS_KEYS = re.compile(r'(?<!\\)"(answer_start|is_impossible)"\s*:')


class Question(NamedTuple):
    place: str
    id: str
    text: str
    answers: list[str]  # all that count as right; [""] if the passage has no answer; [] if unlabelled
    located: list[tuple[str, int]]  # answers with the character at which the file says they start


class Passage(NamedTuple):
    context: str
    questions: list[Question]
    may_abstain: bool  # as in SQuAD 2.0
    title: str | None = None  # of its article in SQuAD


class _Model(BaseModel):
    model_config = ConfigDict(
        coerce_numbers_to_str=True, defer_build=True, str_max_length=limits.LONGEST_FIELD
    )


class _Answer(_Model):
    text: str
    answer_start: int


class _DetectedAnswer(_Model):
    text: str = ""
    char_spans: list[tuple[int, int]]  # the ends are inclusive

    def located(self, context: str) -> Iterator[tuple[str, int]]:
        """A span may differ from the text in case and punctuation. Beyond that, it is misplaced."""
        for first, last in self.char_spans:
            span = context[first : last + 1]
            yield span if _letters(self.text) in _letters(span) else self.text, first


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


class _Question(_Model):
    id: Annotated[str | None, Field(validation_alias=AliasChoices("qid", "id"))] = None
    question: str
    is_impossible: bool | None = None


class _SquadQuestion(_Question):
    answers: list[_Answer] = []

    def gold(self, context: str) -> tuple[list[str], list[tuple[str, int]]]:
        return [answer.text for answer in self.answers], [(a.text, a.answer_start) for a in self.answers]


class _MrqaQuestion(_Question):
    answers: list[str] = []
    detected_answers: list[_DetectedAnswer] = []

    def gold(self, context: str) -> tuple[list[str], list[tuple[str, int]]]:
        located = [pair for answer in self.detected_answers for pair in answer.located(context)]
        return self.answers or [text for text, _ in located], located


class _SquadParagraph(_Model):
    context: str
    qas: list[_SquadQuestion]


class _MrqaParagraph(_Model):
    context: str
    qas: list[_MrqaQuestion]


class _Article(_Model):
    title: Any = None
    paragraphs: list[_SquadParagraph]


class _Squad(_Model):
    version: str | None = None
    data: list[_Article]


class _AnswerColumns(_Model):
    text: list[str]
    answer_start: list[int]

    @model_validator(mode="after")
    def _pair_up(self) -> "_AnswerColumns":
        if len(self.text) != len(self.answer_start):
            raise ValueError("`text` and `answer_start` differ in length")
        return self


class _FlatQuestion(_Question):
    context: str
    answers: _AnswerColumns | None = None

    def passage(self, place: str) -> Passage:
        located = list(zip(self.answers.text, self.answers.answer_start, strict=True)) if self.answers else []
        impossible = self.answers is not None and not located
        answers = [""] if impossible else [text for text, _ in located]
        question = Question(place, self.id or place, self.question, answers, located)
        return Passage(self.context, [question], impossible)


M = TypeVar("M", bound=_Model)


def read_passages(source: Source) -> Iterator[Passage]:
    if isinstance(source, JoinedSource):
        return (_within(name, one) for name, part in source.named_parts() for one in read_passages(part))
    if not isinstance(source, FileSource) or (format := table_format(source.path)) == "parquet":
        records = source.records() or ()
        return (_record(json.dumps(record, default=str), True, source, place) for place, record in records)
    return _unanswered(source) if format == "xlsx" or _is_delimited(source) else _json(source)


def _within(file: str, passage: Passage) -> Passage:
    return passage._replace(
        questions=[one._replace(place=f"{file}, {one.place}") for one in passage.questions]
    )


def has_a_row_per_question(source: Source) -> bool:
    if not isinstance(source, FileSource) or table_format(source.path) in ("parquet", "xlsx"):
        return True
    if (is_delimited := _is_delimited(source)) or table_format(source.path) != "json":
        return is_delimited
    return not any("qas[" in question.place for question in next(_json(source)).questions)


def _is_delimited(source: FileSource) -> bool:
    """JSON is JSON, whatever the file is called."""
    opening = next(filter(None, map(str.strip, read_lines(source.path, source.encoding))), "")
    return bool({".csv", ".tsv"} & set(map(str.lower, source.path.suffixes))) and opening[:1] not in "{["


def _unanswered(source: Source) -> Iterator[Passage]:
    """A spreadsheet has no cell for where an answer starts, so it serves prediction alone."""
    columns = ("context", "question")
    for place, (context, text, *id) in source.with_texts((*columns, "id"), columns).rows(labelled=False):
        yield Passage(context, [Question(place, "".join(id) or place, text, [], [])], False)


def _json(source: FileSource) -> Iterator[Passage]:
    """The format is told from the content, since these files often have no extension."""
    lines = (line for line in enumerate(read_lines(source.path, source.encoding), 1) if line[1].strip())
    first = next(lines, None)
    if first is None:
        raise InputError(f"{source}: the file is empty. {FORMATS}")
    keys = _keys(first[1])
    if first[1].lstrip().startswith("["):
        for place, record in json_records(source.path, source.encoding):
            is_flat = isinstance(record, dict) and "question" in record
            yield _record(json.dumps(record), is_flat, source, place)
    elif "data" in keys or not keys & {"header", "context", "question", "qas"}:
        yield from _squad(_parse(_Squad, "".join(read_lines(source.path, source.encoding)), str(source)))
    else:
        for number, line in chain([] if "header" in keys and "context" not in keys else [first], lines):
            yield _record(line, "question" in keys, source, f"line {number}")


def _record(text: str, flat: bool, source: Source, place: str) -> Passage:
    if flat:
        return _parse(_FlatQuestion, text, f"{source}, {place}").passage(place)
    if _SQUADS_KEYS.search(text):  # its paragraphs without the articles around them
        paragraph = _parse(_SquadParagraph, text, f"{source}, {place}")
        return _passage(paragraph, f"{place}, qas", any(question.is_impossible for question in paragraph.qas))
    return _passage(_parse(_MrqaParagraph, text, f"{source}, {place}"), f"{place}, qas", False)


def _keys(line: str) -> set[str]:
    try:
        record: Any = json.loads(line)
    except (json.JSONDecodeError, RecursionError):  # the start of a document that spans lines
        return set()
    return set(record) if isinstance(record, dict) else set()


def _parse(model: type[M], text: str, where: str) -> M:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])
        place = f"{where}, {path.removeprefix('.')}" if path else where
        raise InputError(f"{place}: {first['msg']}. {FORMATS}") from None


def _squad(document: _Squad) -> Iterator[Passage]:
    paragraphs = {
        f"data[{a}].paragraphs[{p}].qas": (paragraph, article.title)
        for a, article in enumerate(document.data)
        for p, paragraph in enumerate(article.paragraphs)
    }
    may_abstain = (document.version or "").removeprefix("v") == "2.0" or any(
        question.is_impossible for paragraph, _ in paragraphs.values() for question in paragraph.qas
    )
    return (
        _passage(paragraph, place, may_abstain)._replace(title=title)
        for place, (paragraph, title) in paragraphs.items()
    )


def _passage(paragraph: _SquadParagraph | _MrqaParagraph, place: str, may_abstain: bool) -> Passage:
    questions = []
    items: Sequence[_SquadQuestion | _MrqaQuestion] = paragraph.qas
    for number, item in enumerate(items):
        answers, located = ([""], []) if item.is_impossible else item.gold(paragraph.context)
        here = f"{place}[{number}]"
        questions.append(Question(here, item.id or here, item.question, answers, located))
    return Passage(paragraph.context, questions, may_abstain)
