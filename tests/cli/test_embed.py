"""`corewise embed`."""

import json

import numpy as np
import pytest

from corewise import Embedder
from corewise._engine.embedding.model import LoadedEncoder
from support.encoders import write_encoder

LINES = [f"the word, {'a ' * (index % 9)}{chr(97 + index % 26)}" for index in range(700)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="module")
def expected(model):
    return Embedder(model).embed(LINES)


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(LINES))
    return tmp_path / "texts.txt"


def read(path):
    if path.suffix == ".npy":
        return np.load(path)
    rows = list(map(json.loads, path.read_text().splitlines()))
    assert [row["line"] for row in rows] == list(range(1, len(rows) + 1))
    return np.float32([row["embedding"] for row in rows])


@pytest.mark.parametrize(
    ("data", "flags", "labels"),
    [
        ("\ufeff{0}\r\n\r\n{1}\r\n", [], [{"line": 1}, {"line": 3}]),
        ('{{"id": 7, "text": "{0}"}}\n"{1}"', [], [{"line": 1, "id": 7}, {"line": 2}]),
        (
            'ID,Body\nx,"{0}"\ny,"{1}"\n',
            ["--column", "body"],
            [{"line": 2, "id": "x"}, {"line": 3, "id": "y"}],
        ),
    ],
)
def test_each_format_goes_from_stdin_to_stdout(corewise, model, expected, data, flags, labels):
    outcome = corewise("embed", model, *flags, stdin=data.format(*LINES).encode())
    rows = list(map(json.loads, outcome.out.splitlines()))
    assert np.array_equal(np.float32([row.pop("embedding") for row in rows]), expected[:2])
    assert rows == labels


@pytest.mark.parametrize("name", ["out.npy", "out.jsonl"])
def test_a_rerun_goes_on_where_the_last_stopped(corewise, model, texts, expected, monkeypatch, name):
    out, embed, counts = texts.with_name(name), LoadedEncoder.embed, []

    def failing_once(self, encoded, **keywords):
        counts.append(len(encoded))
        if len(counts) == 2:
            raise RuntimeError("killed")
        return embed(self, encoded, **keywords)

    monkeypatch.setattr(LoadedEncoder, "embed", failing_once)
    with pytest.raises(RuntimeError, match="killed"):
        corewise("embed", model, "-i", texts, "-o", out)
    (partial,) = out.parent.glob("*.partial")
    assert not out.exists()
    partial.write_bytes(partial.read_bytes()[:-10])

    other = corewise("embed", model, "-i", texts, "-o", out, "--dimensions", 8)
    assert ("Resuming" not in other.err, read(out).shape) == (True, (700, 8))
    assert "--force" in corewise("embed", model, "-i", texts, "-o", out).refusal
    del counts[2:]
    assert "Resuming after 255 of 700" in corewise("embed", model, "-i", texts, "-o", out, "--force").err
    assert sum(counts[2:]) == 700 - 255
    assert np.array_equal(read(out), expected)
    assert not partial.exists()


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("a\n" + "a " * 200, [], "stdin, line 2: the text has 202 tokens"),
        ('{"text": "a"}\n{"text": 5}', [], "stdin, line 2: text must be a string"),
        ('{"body": "a"}', [], "--column names another"),
        ("\n", [], "stdin has no texts"),
        ("a", ["-o", "vectors.txt"], "must end in .npy or .jsonl"),
        ("a", ["--dimensions", 65], "from 1 to 64"),
    ],
)
def test_a_fault_is_found_before_the_model_loads(corewise, model, monkeypatch, data, flags, message):
    monkeypatch.delattr(LoadedEncoder, "__init__")
    assert message in corewise("embed", model, *flags, stdin=data.encode()).refusal


def test_truncation_is_counted_and_a_chat_model_refused(corewise, model, tiny_model):
    assert "cut 1 of the texts" in corewise("embed", model, "--truncate", stdin=b"a\n" + b"a " * 200).err
    assert "not an embedding model" in corewise("embed", tiny_model, stdin=b"a").refusal
    assert "Use it with Embedder, `corewise embed`" in corewise("run", model, "Hi").refusal


def test_the_input_is_never_overwritten(corewise, model, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('"a"')
    assert "would overwrite" in corewise("embed", model, "-i", path, "-o", path, "--force").refusal
