import codecs
import csv
import io
import os
import sys
import threading
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corewise import CorewiseError, _rows
from corewise._rows import open_rows, read_json_lines

JSONL = '"One"\n\n{"prompt": "Twö 😀", "id": 2}\n"Three"\n'
CSV = 'id,prompt\n1,"Twö, 😀\n\n""b"""\n2,x;y\n'
CELLS = [{"id": "1", "prompt": 'Twö, 😀\n\n"b"'}, {"id": "2", "prompt": "x;y"}]


@pytest.fixture
def read(tmp_path):
    def rows(name, data, format=None):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        with open_rows(tmp_path / name, format, ["prompt"]) as opened:
            return list(opened)

    return rows


def values(rows):
    return [row.parse() for row in rows]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.rstrip(),
        lambda text: text + " \t\n\n",
        *(
            lambda text, to=to: text.replace("\n", "\r\n").encode(to)
            for to in ("utf-16", "utf-16-be", "utf-32")
        ),
    ],
)
def test_any_usual_encoding_reads_as_clean(read, save):
    expected = [(1, "One"), (3, {"prompt": "Twö 😀", "id": 2}), (4, "Three")]
    assert [(row.line, row.parse()) for row in read("a.jsonl", save(JSONL))] == expected
    assert [(row.line, row.parse()) for row in read("a.csv", save(CSV))] == [(2, CELLS[0]), (5, CELLS[1])]
    assert [(row.line, row.parse()) for row in read("a.txt", save(" a, b\n\nç\n"))] == [
        (1, " a, b"),
        (3, "ç"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        'id;prompt\n1;"Twö, 😀\n\n""b"""\n2;"x;y"\n',
        'sep=;\nid;prompt\n1;"Twö, 😀\n\n""b"""\n2;"x;y"\n',
        'id\tprompt\n1\t"Twö, 😀\n\n""b"""\n2\tx;y\n',
        '\nid , prompt \n1, "Twö, 😀\n\n""b"""\n\n2, x;y\n',
        '"id","prompt",\n1,"Twö, 😀\n\n""b""",\n2,x;y,\n,,\n',
        'id,prompt\n1,"Twö, 😀\n\n""b"""\n\ufeffid,prompt\n2,x;y\n',
    ],
)
def test_csv_as_spreadsheets_and_people_write_it(read, text):
    assert values(read("a.csv", text)) == CELLS


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text(' ,;\t"\na\u2028é'), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_csv_gives_back_what_was_written(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(texts)])
    with open_rows(path) as rows:
        assert [cells["prompt"] for cells in values(rows)] == texts


def test_one_column_needs_no_quotes(read):
    assert values(read("a.csv", 'Prompt\na, b\n"c, d"\n')) == [{"Prompt": "a, b"}, {"Prompt": "c, d"}]


def test_a_ragged_or_undecodable_row_spoils_only_itself(read):
    *bad, good = read("a.csv", b"id,prompt\n1,a, b\n2\n3,caf\xe9\n4," + b"x" * 200_000)
    for row, cause in zip(bad, ["3 cells", "1 cell,", "UTF-8"], strict=True):
        with pytest.raises(CorewiseError, match=cause):
            row.parse()
    assert len(good.parse()["prompt"]) == 200_000


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', "begins on line 3"),
        ("a.csv", 'id,prompt\n1,"a" b\n', "begins on line 2"),
        ("a.csv", "id,prompt\n1," + "x" * 2000, "limit of 1,000"),
        ("a.csv", "My report\nid,prompt\n1,a\n", "no column prompt.*My report"),
        ("a.csv", "prompt,prompt\na,b\n", "one name"),
        ("a.json", '[\n {"prompt": "a"}\n]\n', "JSON array"),
        ("a.xlsx", b"PK\x03\x04\x14\x00", "not text"),
    ],
)
def test_a_file_whose_rows_cannot_be_told_is_refused(read, monkeypatch, name, data, cause):
    monkeypatch.setattr(_rows, "MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(CorewiseError, match=cause):
        read(name, data)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"prompt": "a"}\n', [{"prompt": "a"}]),
        ('"a"\n', ["a"]),
        ('"id","prompt"\n1,a\n', [{"id": "1", "prompt": "a"}]),
        ('"Go", she said\n{x}\n', ['"Go", she said', "{x}"]),
        ("Be quick, prompt, brief\n", ["Be quick, prompt, brief"]),
        ("prompt\nlate\n", ["prompt", "late"]),
    ],
)
def test_stdin_is_known_by_its_first_line_and_can_be_read_twice(monkeypatch, text, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    with open_rows("-", columns=["prompt"]) as rows:
        assert values(rows) == values(rows) == expected


def test_a_named_format_overrides_the_suffix(read):
    assert values(read("a.jsonl", '"a"\n', "lines")) == ['"a"']


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_named_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["a\nb\n"]).start()
    with open_rows(pipe) as rows:
        assert values(rows) == ["a", "b"]


def test_damaged_utf16_spoils_only_its_line(read):
    first, second, third = read("a.jsonl", '"a\ud800"\n"b"\n"c'.encode("utf-16", "surrogatepass")[:-1])
    assert second.parse() == "b"
    for row in (first, third):
        with pytest.raises(CorewiseError, match="not text"):
            row.parse()


def test_an_input_that_changes_under_the_reader_is_an_error(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(JSONL, encoding="utf-8")
    rows = read_json_lines(path)
    next(rows)
    path.write_text('"Other"\n')
    with pytest.raises(CorewiseError, match="changed while"):
        next(rows)


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    (tmp_path / name).write_text("prompt\n" + f"{'x' * 2000}\n" * 2000)
    tracemalloc.start()
    with open_rows(tmp_path / name) as rows:
        count = sum(1 for row in rows if row.parse())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count >= 2000
    assert peak < 400_000
