import json

import pytest

from corewise import CorewiseError
from corewise._models.convert.calibration_data import read_calibration
from corewise._text import ChatTemplate, Tokenizer
from support.tokenizer import write_sentencepiece_tokenizer

PROSE = "[1] Héllo world, and the rest of it.\n\n" * 30 + "The end."
CHAT = [{"role": "user", "content": "Why? " * 40}, {"role": "assistant", "content": "Because."}]
RECORDS = [{"id": 1, "messages": CHAT}, {"text": PROSE}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(scope="module")
def text(tiny_model):
    return Tokenizer.load(tiny_model), ChatTemplate.load(tiny_model)


@pytest.fixture
def read(text, tmp_path):
    def reader(content, name="sample.txt", text=text, **keywords):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_calibration(tmp_path / name, *text, **{"context": 4096} | keywords)

    return reader


def test_text_is_cut_into_sequences_and_none_of_it_is_lost(read, text, caplog):
    sequences = read(PROSE, context=100)
    assert {len(sequence) for sequence in sequences[:-1]} == {100}
    assert text[0].decode(token for sequence in sequences for token in sequence) == PROSE
    long = "word " * 30_000 + "x" * 120_000
    assert text[0].decode(token for each in read(long, limit=1 << 20) for token in each) == long
    assert not caplog.text


def test_every_sequence_begins_with_one_bos(read, tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    sequences = read("<s>" + PROSE, text=(Tokenizer.load(tmp_path), None), context=64)
    assert len(sequences) > 3
    assert all(sequence[0] == 1 and sequence.count(1) == 1 and len(sequence) <= 64 for sequence in sequences)


@pytest.mark.parametrize("clean", [PROSE, LINES], ids=["text", "records"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_other_spellings_read_as_the_clean_one(read, clean, encoding):
    assert read(f"\n{clean}\n\n".replace("\n", "\r\n").encode(encoding)) == read(clean)


def test_records_in_every_arrangement(read, text):
    tokenizer, template = text
    expected = [template.encode(tokenizer, CHAT), *read(PROSE)]
    assert read(LINES) == read(LINES.replace("}\n", "}\n\n\ufeff"), "a.jsonl") == expected
    assert read(json.dumps(RECORDS, indent=2)) == read(json.dumps([CHAT, PROSE]), "a.JSON") == expected


def test_chats_without_a_template_are_text(read, text, caplog):
    assert text[0].decode(read(LINES, text=(text[0], None))[0]).endswith("Why? \n\nBecause.")
    assert "no chat template" in caplog.text


def test_the_limit_is_exact_and_is_announced(read, caplog):
    total = sum(map(len, read(PROSE)))
    assert (sum(map(len, read(PROSE, limit=total))), caplog.text) == (total, "")
    assert [*map(len, read(PROSE, limit=300, context=100))] == [100] * 3
    assert "Only the first 300 tokens" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has 0 tokens"),
        ("Too short.", "needs at least 256"),
        (b"\xff\xfd" * 400, "not valid UTF-8"),
        (LINES + '\n{"text": "cut', "line 4: the record is not valid JSON"),
        ('{"text": "cut\n' + LINES, "line 1: the record is not valid JSON"),
        (LINES + '{"prompt": "a"}', "line 3: A record must be"),
        ('[{"text": "a"}, 5]', "line 1, item 2: A record must be"),
        (LINES + '{"messages": [{"role": "cat"}]}', "line 3: messages.0. has the role"),
        (LINES + '{"text": "\\ud800"}', "line 3: .* not valid Unicode"),
    ],
    ids=range(9),
)
def test_bad_files_are_named(read, content, message):
    with pytest.raises(CorewiseError, match=rf"sample\.txt.*{message}"):
        read(content)
