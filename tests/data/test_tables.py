import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from wcacl_fast.data.formats.delimited import Layout
from wcacl_fast.data.formats.lists import cell_items
from wcacl_fast.data.sources import Columns, FileSource
from wcacl_fast.errors import InputError

CLEAN = [["Hello, you", "007"], ['café "x"', "NA"]]


def read(path, content=None, encoding="utf-8", columns=("text", "label"), sheet=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    source = FileSource(Columns(tuple(columns), ()), path, encoding, Layout(sheet=sheet))
    return [list(row.cells) for row in source.rows(labelled=False)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", 'text,label\n"Hello, you",007\n"café ""x""",NA\n'),
        ("windows.csv", '\ufefftext,label\r\n"Hello, you",007\r\n"café ""x""",NA'),
        ("mac.csv", 'text,label\r"Hello, you",007\r"café ""x""",NA\r'),
        ("semicolons.csv", 'sep=;\ntext;label;net, gross\nHello, you;007;1,5\n"café ""x""";NA;2\n'),
        ("title.csv", 'Tickets, May\n\n Label ,TEXT\n007,"Hello, you"\n\n,\nNA,"café ""x"""\n,\n'),
        ("spaced.csv", '"text", "label"\n"Hello, you", 007\n"café ""x""", NA\n'),
        ("names.csv", 'text,label,"a;b"\n"Hello, you",007,\n"café ""x""",NA,\n'),
        ("array.json", json.dumps([{"text": text, "label": label} for text, label in CLEAN], indent=1)),
        ("joined.jsonl", "".join(f"\ufeff{json.dumps({'text': a, 'label': b})}\n" for a, b in CLEAN)),
        ("verbatim.tsv", 'text\tlabel\nHello, you\t007\n\t\ncafé "x"\tNA\n'),
        ("sheet.tsv", 'text\tlabel\n"Hello, you"\t007\n"café ""x"""\tNA\n'),
        ("zipped.tsv.gz", gzip.compress('text\tlabel\nHello, you\t007\ncafé "x"\tNA\n'.encode())),
        ("a.jsonl", '\ufeff{"text":"Hello, you","label":"007"}\r\n\n{"Label":"NA","text":"café \\"x\\""}'),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, content):
    assert read(tmp_path / name, content) == CLEAN


@pytest.mark.parametrize(
    "content", ['label,text\nx,a\n\ufeffy,"b, c"\n', 'text,label\na,x\n\ufeff"b, c",y\n']
)
def test_rows_that_were_appended_from_another_file(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    rows = FileSource(Columns(("text",), ("label",)), tmp_path / "a.csv").rows(labelled=True)
    assert [list(row.cells) for row in rows] == [["a", "x"], ["b, c", "y"]]


@pytest.mark.parametrize("texts", [['"open', "b", "c"], ['"open', "b", 'close"'], ['"a" and "b"', "c\x85d"]])
def test_quotes_in_a_tsv_swallow_no_rows(tmp_path, texts):
    content = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    assert read(tmp_path / "a.tsv", content) == [[text, "x"] for text in texts]


@given(
    st.lists(st.tuples(st.text("ab ,;\"\n'é", max_size=8), st.text("xy1.,", min_size=1, max_size=3))),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, quoting=quoting).writerows([("text", "label"), *rows])
    assert read(tmp_path_factory.getbasetemp() / "a.csv", file.getvalue()) == [list(row) for row in rows]


TEXT = st.text("a1 ,;|\"'\\[]\n\t\x85\u2028\xa0\ufeffé漢🙂", max_size=9)


@given(st.lists(st.tuples(TEXT, TEXT.map("x".__add__)), min_size=1, max_size=5))
def test_all_formats_keep_any_text(tmp_path_factory, rows):
    folder, records = tmp_path_factory.getbasetemp(), [{"text": a, "label": b} for a, b in rows]
    pq.write_table(pa.Table.from_pylist(records), folder / "a.parquet")
    file = io.StringIO()
    csv.writer(file).writerows([("text", "label"), *rows])
    lines = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    for name, content in (("a.parquet", None), ("a.csv", file.getvalue()), ("a.jsonl", lines)):
        assert read(folder / name, content) == [list(row) for row in rows]


@given(
    st.sampled_from(["a.csv", "a.tsv", "a.jsonl", "a.xlsx", "a.parquet"]),
    st.sampled_from([b"", b"text,label\n", b"text\tlabel\n", b'{"text": "a", "label": 1}\n', b"\x1f\x8b"]),
    st.binary(max_size=20) | st.text('a,;\t"\r\n\0[]{}:\\', max_size=20).map(str.encode),
)
def test_any_bytes_are_read_or_refused_by_name(tmp_path_factory, name, start, rest):
    try:
        assert all(len(row) == 2 for row in read(tmp_path_factory.getbasetemp() / name, start + rest))
    except InputError as error:
        assert name in str(error)


@given(st.lists(TEXT, max_size=4))
@example([])
@example(["😀", "a/b"])
def test_lists_that_were_printed_into_a_cell(items):
    as_json = json.dumps(items, ensure_ascii=False), json.dumps(items).replace("/", "\\/")
    for cell in str(items), *as_json, f"[{' '.join(map(repr, items))}]":
        assert cell_items(cell, ",") == items


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_workbooks(tmp_path):
    rows = [["Tickets"], [], [None, " Label", "TEXT"], [1, "007", "Hello, you"], [], [2, 7, 1.5], [3, True]]
    path = workbook(tmp_path / "a.xlsx", notes=[["text"], ["about"]], may=rows)
    assert read(path) == [["Hello, you", "007"], ["1.5", "7"], ["", "true"]]
    workbook(path, may=rows, june=[["text", "label"], ["a", "b"], ["c", "#N/A"]])
    assert len(read(path, sheet="may")) == 3 and read(path, sheet="june")[1] == ["c", "#N/A"]
    for sheet, message in {
        None: "Choose one with `sheet`",
        "June": "Did you mean 'june'",
    }.items():
        with pytest.raises(InputError, match=message):
            read(path, sheet=sheet)


def test_typed_values_keep_their_plain_spelling(tmp_path):
    values = ["1", "1.0", "1.50", "true", '"2020-01-01"', "null"]
    lines = "".join(f'{{"text": 12, "label": {value}}}\n' for value in values) + '{"text": "a"}'
    labels = [label for _, label in read(tmp_path / "a.jsonl", lines)]
    assert labels == ["1", "1.0", "1.50", "true", "2020-01-01", "", ""]
    pq.write_table(
        pa.table({"Text": [7, None], "label": [True, None], "x": [[1], []]}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet") == [["7", "true"], ["", ""]]


def test_a_single_column_and_a_very_long_field(tmp_path):
    assert read(tmp_path / "a.csv", 'text\n"a, b"\nc\n', columns=["text"]) == [["a, b"], ["c"]]
    assert read(tmp_path / "a.csv", 'text\na\n""\n\nc\n', columns=["text"]) == [["a"], [""], ["c"]]
    assert read(tmp_path / "a.txt", 'text\na, b\n"c\n', columns=["text"]) == [["a, b"], ['"c']]
    assert read(tmp_path / "b.csv", f"text,label\n{'a' * 200_000},x\n") == [["a" * 200_000, "x"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_need_the_key(tmp_path, encoding):
    content = "text,label\na,x\ncafé,y\n".encode(encoding)
    with pytest.raises(InputError, match=f"line {3 if encoding == 'cp1252' else 1}: .*`encoding`"):
        read(tmp_path / "a.csv", content)
    assert read(tmp_path / "a.csv", encoding=encoding) == [["a", "x"], ["café", "y"]]
    with pytest.raises(InputError, match="no encoding 'klingon'"):
        read(tmp_path / "a.csv", encoding="klingon")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'Title\ntext,label\n"a\nb",x\n\nc,d,x\n', "line 6: expected 2 fields.*found 3"),
        ("a.csv", "text,label\na,x\nb\n", "line 3: expected 2 fields.*found 1"),
        ("a.tsv", 'text\tlabel\n"a\tx\nb\tx\nc\n', "line 4: expected 2 fields"),
        ("a.tsv", 'text\tlabel\n"a\nb"\tx\nc\n', "line 4: expected 2 fields"),
        ("a.csv", 'label,text\nx,a\nx,"b\ny,c\n', "line 3: a quote opens"),
        ("a.csv", "Title\ntext,lable\na,x\n", "line 2: there is no column 'label'. Did you mean 'lable'"),
        ("a.csv", "text,label,label\na,x,y\n", "line 1: 2 columns are named 'label'"),
        ("a.csv", "text,label\na,x\ntext,label\n", "line 3: the header is repeated"),
        ("a.csv", '\ufeff"text","label"\na,x\n' * 2, "line 3: the header is repeated"),
        ("a.csv", "\n", "the file is empty"),
        ("a.csv.gz", gzip.compress(b"text,label\na,x\n")[:-9], "gzip file is damaged"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b",', "line 3, column 14: invalid JSON"),
        (
            "a.jsonl",
            '{"text": "a", "labels": 1}',
            "line 1: there is no column 'label'. Did you mean 'labels'",
        ),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"label": 1}', "line 2: there is no column 'text'"),
        ("a.jsonl", '{"text": "a", "label": [1]}', "line 1: column 'label' holds a value of type list"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "line 1: .*half of a character"),
        ("a.json", '[{"text": "a", "label": 1}, 2]', "record 2: this is not an object"),
        ("a.json", '\n[{"text": "a",\n}]', "line 3, column 1: invalid JSON"),
        ("a.parquet", "text,label\n", "not a sound Parquet file"),
        ("a.xlsx", "PK", "not a sound .xlsx workbook"),
        ("a.xls", "", "Save it as .xlsx"),
    ],
)
def test_errors_name_the_file_and_the_true_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "tickets.csv").touch()
    with pytest.raises(InputError, match=r"no such file\. Did you mean 'tickets\.csv'"):
        read(tmp_path / "ticket.csv")
    with pytest.raises(InputError, match="this is a folder"):
        read(tmp_path)


def test_a_padded_title_that_names_the_column_is_no_header(tmp_path):
    content = "Feedback,,\nid,feedback,label\n1,great,good\n"
    assert read(tmp_path / "a.csv", content, columns=["feedback"]) == [["great"]]


def test_excels_carriage_return_is_a_line_break(tmp_path):
    path = workbook(tmp_path / "a.xlsx", rows=[["text", "label"], ["a_x000D_\nb", "c"]])
    assert read(path) == read(tmp_path / "a.csv", 'text,label\n"a\r\nb",c\n') == [["a\nb", "c"]]
