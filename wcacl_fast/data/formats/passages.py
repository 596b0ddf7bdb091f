"""Questions about passages, and the plainest way to write one: a record for each question."""

from typing import Any, NamedTuple

from wcacl_fast.data import limits
from wcacl_fast.data.formats.columns import require_whole_characters
from wcacl_fast.errors import InputError

FORMATS = "A `qa` task reads SQuAD's JSON or MRQA's JSON Lines: correct the file, or name another."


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


def flat_passage(record: Any, source: str, place: str) -> Passage:
    """Reads a `question` and its `context`, with any `id` and `answers` as `datasets` has them."""
    where = f"{source}, {place}"
    if not isinstance(record, dict):
        raise InputError(f"{where}: this is not an object. {FORMATS}")
    context, text = (_text(record.get(key), f"{where}, {key}") for key in ("context", "question"))
    id = record.get("qid", record.get("id"))
    id = "" if id is None else _text(id, f"{where}, id")
    located = None if record.get("answers") is None else _located(record["answers"], f"{where}, answers")
    answers = [""] if located == [] else [answer for answer, _ in located or ()]
    return Passage(context, [Question(place, id or place, text, answers, located or [])], located == [])


def _text(value: Any, where: str) -> str:
    if value is None or value != value or isinstance(value, bool | list | dict):  # pandas has NaN for None
        raise InputError(f"{where}: this needs a text. Give each question a `question` and a `context`.")
    if len(text := str(value)) > limits.LONGEST_FIELD:
        raise limits.too_long(where)
    require_whole_characters(text, where)
    return text


def _located(answers: Any, where: str) -> list[tuple[str, int]]:
    try:
        texts, starts = answers["text"], answers["answer_start"]
        pairs = [(text, int(start)) for text, start in zip(texts, starts, strict=True)]
    except (KeyError, TypeError, ValueError, OverflowError):
        pairs = None
    if pairs is None or not isinstance(texts, list):
        raise InputError(f"{where}: give the lists `text` and `answer_start`, of one length. {FORMATS}")
    return [(_text(text, where), start) for text, start in pairs]
