"""SQuAD's and MRQA's JSON, where questions stand within their passages."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from wcacl_fast.data import limits
from wcacl_fast.data.formats.passages import FORMATS, Passage, Question
from wcacl_fast.errors import InputError

_SQUADS_KEYS = re.compile(r'(?<!\\)"(answer_start|is_impossible)"\s*:')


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


M = TypeVar("M", bound=_Model)


def read_paragraph(text: str, source: str, place: str) -> Passage:
    if _SQUADS_KEYS.search(text):  # its paragraphs without the articles around them
        paragraph = _parse(_SquadParagraph, text, f"{source}, {place}")
        return _passage(paragraph, f"{place}, qas", any(question.is_impossible for question in paragraph.qas))
    return _passage(_parse(_MrqaParagraph, text, f"{source}, {place}"), f"{place}, qas", False)


def _parse(model: type[M], text: str, where: str) -> M:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])
        place = f"{where}, {path.removeprefix('.')}" if path else where
        raise InputError(f"{place}: {first['msg']}. {FORMATS}") from None


def read_articles(text: str, source: str) -> Iterator[Passage]:
    document = _parse(_Squad, text, source)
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
