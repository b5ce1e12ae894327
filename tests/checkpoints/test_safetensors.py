import json
import os
import random

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from corewise import CorewiseError
from corewise._checkpoints import read_header
from corewise._checkpoints.shards import Shards


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def encode(header, data_bytes=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64, np.uint8, np.int8, np.int32, np.bool_]
)
def test_reads_what_the_reference_library_writes(path, dtype):
    values = np.random.default_rng(0).uniform(0, 100, (5, 3, 2)).astype(dtype)
    arrays = {"cube": values, "scalar": np.array(7, dtype), "empty": values[:0]}
    save_file(arrays, path, metadata={"format": "pt"})
    header, tensors = read_header(path), Shards("model", [path])
    assert header.metadata == {"format": "pt"}
    assert dict(tensors) == header.tensors
    for name, array in arrays.items():
        info, read = header.tensors[name], tensors.read(name)
        assert (info.shape, info.dtype) == (read.shape, read.dtype) == (array.shape, array.dtype)
        assert path.read_bytes()[info.offset :][: info.nbytes] == read.tobytes() == array.tobytes()


@pytest.mark.parametrize("rows", [slice(1, 3), slice(2, 99), slice(-1, None), slice(3, 1), slice(None)])
def test_rows(model, rows):
    read = Shards("model", [model / "model.safetensors"]).read("matrix", rows)
    np.testing.assert_array_equal(read, np.arange(12, dtype=np.float32).reshape(4, 3)[rows], strict=True)
    assert read.flags.c_contiguous
    assert read.flags.writeable


def test_padding_between_tensors_is_allowed(path):
    path.write_bytes(encode({"a": entry(), "b": entry(offsets=(64, 72))}, 72))
    assert read_header(path).tensors["b"].offset == path.stat().st_size - 8


DAMAGE = {
    "0 bytes hold no header": b"",
    "hold no header": b"\xff" * 64,
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "not UTF-8": encode(b"\xff\xfe{}"),
    "not valid JSON": encode(b'{"a"'),
    "must hold a JSON object": encode([]),
    "appears twice": encode(b'{"a": %b, "a": %b}' % ((json.dumps(entry()).encode(),) * 2)),
    "metadata is not": encode({"__metadata__": {"a": 1}, "a": entry()}),
    "lacks a type": encode({"a": entry(offsets=[0])}),
    'the type "Q4", not one of .*BF16': encode({"a": entry("Q4")}),
    "impossible shape": encode({"a": entry(shape=(-1, -2))}),
    "impossible shape or": encode({"a": entry(shape=(True, 2))}),
    "impossible shape or offset": encode({"a": entry(offsets=(-8, 0))}),
    r"wrong for F32 \[3\]": encode({"a": entry(shape=(3,))}),
    r"wrong for F32 \[0, ": encode({"a": entry(shape=(0, 2**62, 2**62), offsets=(0, 0))}, 0),
    '"a" and "b" overlap': encode({"a": entry(), "b": entry(offsets=(4, 12))}, 12),
    "truncated, with": encode({"a": entry(shape=(2**40,), offsets=(0, 2**42))}),
    "accounts for": encode({"a": entry()}, 9),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(path, message):
    path.write_bytes(DAMAGE[message])
    with pytest.raises(CorewiseError, match=rf"weights\.safetensors.*{message}"):
        read_header(path)


def test_header_size_limit(path, monkeypatch):
    monkeypatch.setattr("corewise._checkpoints.safetensors.MAX_HEADER_BYTES", 10)
    path.write_bytes(encode({"a": entry()}))
    with pytest.raises(CorewiseError, match="over the limit of 10"):
        read_header(path)


def test_every_truncation_is_refused(model, path):
    whole = (model / "model.safetensors").read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(CorewiseError, match="truncated"):
            read_header(path)


def mutants(whole, rng):
    """Files with random bytes overwritten, and files with an odd value in a well-formed header."""
    odd = [None, True, -1, 0, 1, 2, 8, 2.0, 2**63, 10**30, "F16", "", [], {}, [0], [0, 0], [8, 0], [1] * 99]
    for _ in range(400):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), *b'019-,"[]{}'])
        yield data
        pick = rng.choice(odd)
        fields = [
            {"dtype": pick},
            {"shape": pick},
            {"shape": [pick, 2]},
            {"offsets": [rng.choice(odd), pick]},
        ]
        yield encode({"a": entry(**rng.choice(fields))})


def test_fuzzed_files_are_refused_or_read_within_bounds(model, path):
    outcomes = set()
    for data in mutants((model / "model.safetensors").read_bytes(), random.Random(0)):
        path.write_bytes(data)
        try:
            tensors = Shards("model", [path])
        except CorewiseError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        for name, info in tensors.items():
            assert tensors.read(name).tobytes() == data[info.offset : info.offset + info.nbytes]
    assert outcomes == {"refused", "read"}


@pytest.mark.parametrize("change", ["cut", "replaced", "removed"])
def test_a_file_that_changes_after_opening_is_an_error(path, change):
    save_file({"a": np.zeros(64, np.float32)}, path)
    tensors = Shards("model", [path])
    if change == "cut":
        os.truncate(path, 100)
    elif change == "replaced":
        save_file({"a": np.ones(64, np.float32)}, path.with_name("new"))
        path.with_name("new").replace(path)
    else:
        path.unlink()
    with pytest.raises(CorewiseError, match=r"changed while it was being read|Cannot read"):
        tensors.read("a")


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        ({"a": (2, 3), "x": (1,), "y": (1,)}, 'lacks the tensor "x" and 1 more'),
        ({"a": (3, 2)}, r'"a" has the shape \[2, 3\], but its config implies \[3, 2\]'),
        ({"a": (2, 3), "codes": (4,)}, '"codes" as I8'),
        ({}, r'no place for the tensor "a"\.'),
    ],
)
def test_check(path, expected, message):
    save_file({"a": np.zeros((2, 3), np.float16), "codes": np.zeros(4, np.int8)}, path)
    tensors = Shards("model", [path])
    tensors.check({"a": (2, 3)}, ignorable=lambda name: name == "codes")
    with pytest.raises(CorewiseError, match=message):
        tensors.check(expected, ignorable=lambda name: name == "codes")
