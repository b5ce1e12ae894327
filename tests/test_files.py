import os
import sys
from itertools import product
from pathlib import Path

import pytest

from corewise import CorewiseError
from corewise._files import decode_text, extended, read_json, read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_usual_encoding_reads_as_clean(tmp_path, encoding, mark, newline):
    text = '{\n "name": "Grüße 世界 🙂"\n}\n'
    path = tmp_path / "a.json"
    path.write_bytes((mark + text.replace("\n", newline)).encode(encoding))
    assert read_text(path, 1000) == text
    assert read_json(path) == {"name": "Grüße 世界 🙂"}


def test_valid_utf8_is_never_taken_for_another_encoding():
    """Only the first four bytes decide, so these cover each kind of byte in each of those places."""
    characters = "\x01 a\x7f\x80þÿ\u07ff一\ufffe\uffff🙂"
    for length in range(1, 5):
        for text in map("".join, product(characters, repeat=length)):
            assert decode_text(text.encode(), "It") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xef\xbb\xbfab\xe9", "UTF-8 at byte 5"),
        ("ab\ud800c".encode("utf-16", "surrogatepass"), "UTF-16.* at byte 6"),
        ("abc".encode("utf-32-be")[:-1], "UTF-32-BE at byte 8"),
    ],
)
def test_bad_bytes_are_located_in_the_file(data, message):
    with pytest.raises(CorewiseError, match=f"It is not valid {message}"):
        decode_text(data, "It")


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


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has the limit")
def test_long_paths_get_windows_s_prefix():
    name = "x" * 200
    assert str(extended(Path(f"C:/a/../{name}"))) == rf"\\?\C:\{name}"
    assert str(extended(extended(Path(f"//host/share/{name}")))) == rf"\\?\UNC\host\share\{name}"
    assert extended(Path("C:/short")) == Path("C:/short")
