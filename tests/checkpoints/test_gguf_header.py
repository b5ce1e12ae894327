"""The container, as the `gguf` package writes it and as it may be damaged."""

import io
import random
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from corewise import CorewiseError
from corewise._checkpoints.gguf import header, parts_of
from corewise._engine.api.loading import ModelSource
from corewise._models.convert.conversion import checked_tensors
from support.gguf_files import NEWER_KINDS, random_blocks, write_file, write_gguf

MATRIX = np.arange(15, dtype=np.float32).reshape(5, 3)


def read(path):
    return header.read_header([path.with_name(part) for part in parts_of(path.name)])


def values(stored):
    return stored.read(range(stored.shape[0]))


@pytest.fixture
def small(tmp_path):
    blocks = random_blocks("Q4_0", (2, 32), np.random.default_rng(0))
    metadata = {"key": "text", "kez": ["a", "b"], "numbers": [1, 2]}
    return write_file(tmp_path / "a.gguf", "llama", metadata, {"one": MATRIX, "two": (blocks, "Q4_0")})


@pytest.fixture
def split(tmp_path):
    tensors = {f"t{index}": MATRIX + index for index in range(5)}
    first = write_file(tmp_path / "a.gguf", "llama", {"key": 1}, tensors, tensors_per_part=2)
    return [first.with_name(f"a-0000{number}-of-00003.gguf") for number in (1, 2, 3)]


def test_type_numbers_are_ggmls():
    known = {number: name for number, name in header._TENSOR_TYPES.items() if name not in NEWER_KINDS}
    assert all(gguf.GGMLQuantizationType(number).name == name for number, name in known.items())


@pytest.mark.parametrize("seed", range(3))
def test_strings_that_look_like_lengths_are_read_whole(seed):
    dice = random.Random(seed)
    odd = [b"", b"\0", b"a\0", b"\0" * 8, b"\1" + b"\0" * 7 + b"a", b"a" * 256, b"\xe2\x96", b"\x81"]
    share = [0.0005, 0.01, 0.9][seed]
    words = [dice.choice(odd) if dice.random() < share else f"▁{index}".encode() for index in range(20_000)]
    data = b"".join(struct.pack("<Q", len(word)) + word for word in [*words, b"next", b"key"])
    cursor = header._Cursor(io.BytesIO(data), len(data))
    assert cursor.strings(len(words)) == [word.decode(errors="replace") for word in words]
    assert cursor.strings(1) == ["next"]


def test_every_kind_of_value(tmp_path):
    numbers = {"uint8": 255, "int8": -128, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1, "int32": -3}
    numbers |= {"uint64": 2**64 - 1, "int64": -(2**63), "float32": 1e-5, "float64": 1 / 3, "bool": True}
    words = [f"{index}é" * (index % 5) for index in range(30_000)]  # past several refills of the buffer
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    for kind, number in numbers.items():
        getattr(writer, f"add_{kind}")(kind, number)
    writer.add_array("words", words)
    writer.add_array("scores", [0.5, -2.0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    metadata = read(tmp_path / "a.gguf").metadata
    assert metadata.pop("scores").tolist() == [0.5, -2.0]
    assert metadata == {"general.architecture": "llama", "words": words} | numbers
    assert {type(metadata[kind]) for kind in numbers} == {int, float, bool}


@pytest.mark.parametrize("alignment", [None, 8, 4096])
@pytest.mark.parametrize("version", [2, 3])
def test_versions_and_alignments(tmp_path, version, alignment):
    tensors = {"one": MATRIX, "two": MATRIX.T.astype(np.float16, order="C")}
    path = write_file(tmp_path / "a.gguf", "llama", {}, tensors, alignment=alignment)
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    for name, stored in read(path).tensors.items():
        np.testing.assert_array_equal(values(stored), tensors[name], strict=True)


def test_any_part_names_a_whole_split_model(split):
    whole = read(split[1])
    assert whole.metadata["key"] == 1
    assert [values(stored)[0, 0] for stored in whole.tensors.values()] == [0, 1, 2, 3, 4]


def test_parts_that_are_renamed_repeated_or_missing(split):
    with pytest.raises(CorewiseError, match="part 1 of 3, but is named as part 1 of 1"):
        read(shutil.copy(split[0], split[0].with_name("renamed.gguf")))
    split[2].write_bytes(split[2].read_bytes().replace(b"t4", b"t0"))
    with pytest.raises(CorewiseError, match='"t0" is in an earlier part'):
        read(split[0])
    split[2].replace(split[1])
    with pytest.raises(CorewiseError, match="part 3 of 3, but is named as part 2 of 3"):
        read(split[0])
    split[1].unlink()
    with pytest.raises(CorewiseError, match=r"Cannot read .*a-00002-of-00003\.gguf"):
        read(split[0])


@pytest.mark.parametrize(
    ("after", "skip", "new", "message"),
    [
        (b"", 0, b"GGML", "of another format"),
        (b"", 0, b"version ", "Git LFS pointer"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**40), "more than 65,536 tensors"),
        (b"key", 0, struct.pack("<I", 13), "value of type 13"),
        (b"key", 4, struct.pack("<Q", 2**63), "truncated"),
        (b"kez", -1, b"y", "'key' appears twice"),
        (b"kez", 4, struct.pack("<I", 9), "value of type 9"),
        (b"kez", 8, struct.pack("<Q", 2**60), "truncated"),
        (b"numbers", 8, struct.pack("<Q", 2**62), "truncated"),
        (b"one", 0, struct.pack("<I", 5), "5 dimensions"),
        (b"one", 4, struct.pack("<Q", 0), r"shape \[5, 0\]"),
        (b"one", 20, struct.pack("<I", 1), "does not begin where"),
        (b"two", -3, b"one", "'one' appears twice"),
        (b"two", 4, struct.pack("<Q", 48), "which Q4_0 cannot have"),
        (b"two", 12, struct.pack("<Q", 2**62), "truncated"),
        (b"two", 12, struct.pack("<Q", 1), "accounts for"),
        (b"two", 20, struct.pack("<I", 15), '"two" as Q8_K, which is not supported.*Q4_K, Q5_K'),
        (b"two", 20, struct.pack("<I", 99), "as type 99"),
        (b"two", 24, struct.pack("<Q", 32), "does not begin where"),
    ],
)
def test_false_claims(small, after, skip, new, message):
    data = small.read_bytes()
    start = data.index(after) + len(after) + skip
    small.write_bytes(data[:start] + new + data[start + len(new) :])
    with pytest.raises(CorewiseError, match=message):
        read(small)


@pytest.mark.parametrize("alignment", [0, 24, "32"])
def test_impossible_alignments(tmp_path, alignment):
    with pytest.raises(CorewiseError, match="no power of two"):
        read(write_file(tmp_path / "a.gguf", "llama", {"general.alignment": alignment}, {}))


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_HEADER_BYTES", "over the limit"), ("MAX_STRINGS", "strings")]
)
def test_limits(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(header, limit, 100)
    with pytest.raises(CorewiseError, match=message):
        read(write_file(tmp_path / "a.gguf", "llama", {"words": ["a"] * 100}, {}))


def test_a_file_cut_anywhere(small):
    data, last = small.read_bytes(), read(small).tensors["two"]
    for size in range(last.offset + last.nbytes):
        small.write_bytes(data[:size])
        with pytest.raises(CorewiseError, match="truncated"):
            read(small)


def test_a_file_that_changes_after_it_was_opened(small):
    stored = read(small).tensors["one"]
    small.write_bytes(small.read_bytes()[:-32])
    with pytest.raises(CorewiseError, match="changed while it was being read"):
        values(stored)


def test_fuzzed_headers_load_or_are_refused_in_bounded_memory(tmp_path):
    text = {f"tokenizer.ggml.{key}": None for key in ("merges", "token_type")}
    text |= {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.chat_template": None}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    path = write_gguf(tmp_path / "a.gguf", "Q4_0", metadata=text, **sizes)
    original, length = path.read_bytes(), min(stored.offset for stored in read(path).tensors.values())
    rng, refused = np.random.default_rng(0), 0
    tracemalloc.start()
    try:
        for _ in range(300):
            start = rng.integers(length)
            new = [rng.bytes(1), bytes([rng.integers(13)]), b"\xff" * 4, bytes(4), rng.bytes(8)][
                rng.integers(5)
            ]
            path.write_bytes(original[:start] + new + original[start + len(new) :])
            try:
                model = ModelSource.open(path)
                tensors = checked_tensors(model.checkpoint, model.graph)
                assert all(tensors.read(name).shape == tensors[name].shape for name in tensors)
            except CorewiseError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert 150 < refused < 300
