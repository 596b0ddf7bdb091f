"""Properties of the readers for question answering and for tagging."""

import json

from hypothesis import given
from hypothesis import strategies as st
from toy_data import question, squad

from wcacl_fast.data.formats.questions import read_passages
from wcacl_fast.data.formats.sentences import read_sentences
from wcacl_fast.data.sources import Columns, FileSource
from wcacl_fast.errors import InputError

TEXT = st.text('a ,"\\{}[\n\r\x85\u2028é🙂', max_size=8)
WORD = st.text("aO#-,\"'\xa0\x85é🙂", min_size=1, max_size=4).filter(str.strip)
TAGGED = st.lists(st.tuples(WORD, st.sampled_from(["O", "B-X", "I-X"])), min_size=1, max_size=4)
KEYS = ["data", "paragraphs", "context", "qas", "question", "answers", "text", "answer_start", "header"]
JSON = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)


def source(tmp_path_factory, name, content):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return FileSource(Columns(("text",), ("label",)), path)


@given(st.lists(st.tuples(TEXT, TEXT, TEXT, st.integers(0, 9)), min_size=1, max_size=3))
def test_every_format_keeps_any_question(tmp_path_factory, rows):
    flat = [
        {"context": c, "question": q, "answers": {"text": [a], "answer_start": [n]}} for c, q, a, n in rows
    ]
    for content in (
        squad(*((c, question(q, (a, n))) for c, q, a, n in rows)),
        json.dumps(flat, ensure_ascii=False),
        "\r\n".join(json.dumps(record, ensure_ascii=False) for record in flat),
    ):
        passages = read_passages(source(tmp_path_factory, "questions", content))
        assert [(p.context, q.text, *q.located[0]) for p in passages for q in p.questions] == rows


@given(
    st.lists(JSON, max_size=2).map(lambda values: "\n".join(map(json.dumps, values))) | st.binary(max_size=9)
)
def test_any_questions_are_read_or_refused_by_name(tmp_path_factory, content):
    try:
        passages = list(read_passages(source(tmp_path_factory, "questions", content)))
    except InputError as error:
        assert "questions" in str(error)
    else:
        assert all(isinstance(passage.context, str) for passage in passages)


@given(st.lists(TAGGED, max_size=3), st.sampled_from([" ", "\t", " NN "]), st.sampled_from(["\n", "\r\n"]))
def test_conll_keeps_any_word(tmp_path_factory, sentences, between, newline):
    content = newline.join(
        "".join(f"{word}{between}{tag}{newline}" for word, tag in one) for one in sentences
    )
    read = read_sentences(source(tmp_path_factory, "a.conll", content), labelled=True)
    assert [list(zip(one.words, one.tags, strict=True)) for one in read] == sentences


@given(
    st.sampled_from(["a.conll", "a.txt", "a.tsv"]),
    st.text("aO #\t\r\n\0", max_size=20) | st.binary(max_size=9),
)
def test_any_sentences_are_read_or_refused_by_name(tmp_path_factory, name, content):
    try:
        sentences = list(read_sentences(source(tmp_path_factory, name, content), labelled=True))
    except InputError as error:
        assert name in str(error)
    else:
        assert all(len(one.words) == len(one.tags) > 0 for one in sentences)
