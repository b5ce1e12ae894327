import os

import pytest

from corewise import CorewiseError
from corewise._files import decode_text, read_json, read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [(encoding, mark) for encoding in ("utf-8", "utf-16-le", "utf-16-be") for mark in ("", "\ufeff")]
    + [("utf-32-le", "\ufeff"), ("utf-32-be", "\ufeff")],
)
def test_every_usual_encoding_reads_as_clean(tmp_path, encoding, mark, newline):
    text = '{\n "name": "Grüße 世界 🙂"\n}\n'
    path = tmp_path / "a.json"
    path.write_bytes((mark + text.replace("\n", newline)).encode(encoding))
    assert read_text(path, 1000) == text
    assert read_json(path) == {"name": "Grüße 世界 🙂"}


def test_empty_text_is_text():
    assert decode_text(b"", "stdin") == ""


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b" \n", "is empty", id="empty"),
        pytest.param(b'{"a": 1,\n}', "not valid JSON .*line 2", id="trailing comma"),
        pytest.param(b"[1]", "must hold a JSON object", id="list"),
        pytest.param(b'{"a": "\xe9"}', "not valid UTF-8 at byte 7", id="latin-1"),
        pytest.param(bytes(64), "NUL bytes", id="zeroed"),
        pytest.param(b'{"a": ' + b"9" * 5000 + b"}", "not valid JSON", id="huge integer"),
        pytest.param(b'{"a":' * 65 + b"1" + b"}" * 65, "more than 64 levels", id="deep"),
        pytest.param(b"[" * 200_000, "more than 64 levels", id="deeper than the stack"),
    ],
)
def test_bad_json_is_refused_by_name(tmp_path, data, message):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(CorewiseError, match=rf"a\.json .*{message}"):
        read_json(tmp_path / "a.json")


def test_size_limit(tmp_path):
    (tmp_path / "a").write_text("x" * 2000)
    assert len(read_text(tmp_path / "a", 2000)) == 2000
    with pytest.raises(CorewiseError, match=r"is 2\.0 kB, over the limit of 1\.0 kB"):
        read_text(tmp_path / "a", 1000)


@pytest.mark.parametrize("name", ["missing", "."])
def test_no_file(tmp_path, name):
    with pytest.raises(CorewiseError, match="Cannot read"):
        read_text(tmp_path / name, 10)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CorewiseError, match="not a regular file"):
        read_json(tmp_path / "pipe")
