import pickle
import random
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest

from corewise import CorewiseError
from corewise._checkpoints.shards import Shards
from support.pytorch_files import Raw, archive, call, encode, named, tensor

VALUES = np.arange(24, dtype=np.float32)
STORAGES = {"0": VALUES}
both_formats = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


@pytest.fixture
def load(tmp_path):
    def write_and_open(data):
        (tmp_path / "pytorch_model.bin").write_bytes(data)
        return Shards("model", [tmp_path / "pytorch_model.bin"])

    return write_and_open


def view(shape=(4, 6), strides=(6, 1), start=0, *, storage=VALUES, legacy=False):
    return tensor("0", storage, shape, strides, start, legacy=legacy)


def sample(legacy):
    other = np.arange(3, dtype=np.int32)
    table = {"a": view(legacy=legacy), "b": view((3, 2), (1, 6), 2, legacy=legacy)}
    table["c"] = tensor("1", other, (3,), (1,), legacy=legacy)
    return archive(table, STORAGES | {"1": other}, legacy=legacy)


@both_formats
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.uint8])
def test_views_of_one_storage(load, legacy, dtype):
    storage = VALUES.astype(dtype)
    matrix = storage.reshape(4, 6)
    views = {
        "whole": (matrix, (6, 1), 0),
        "tied": (matrix, (6, 1), 0),
        "lower": (matrix[2:], (6, 1), 12),
        "transposed": (matrix.T, (1, 6), 0),
        "corner": (matrix[1:, 3::2], (6, 2), 9),
        "repeated": (np.broadcast_to(matrix[1], (3, 6)), (0, 1), 6),
        "scalar": (matrix[3, 5, ...], (), 23),
        "empty": (matrix[:0], (6, 1), 24),
    }
    table = {
        name: view(array.shape, strides, start, storage=storage, legacy=legacy)
        for name, (array, strides, start) in views.items()
    }
    table["tied"] = call("torch._utils._rebuild_parameter", table["tied"], True, {})
    tensors = load(archive(table, {"0": storage}, legacy=legacy))
    assert list(tensors) == list(views)
    for name, (array, _, _) in views.items():
        np.testing.assert_array_equal(tensors.read(name), array, strict=True)
        for rows in (slice(1, 3), slice(-1, None), slice(9, 99)) if array.ndim else ():
            read = tensors.read(name, rows)
            np.testing.assert_array_equal(read, array[rows], strict=True)
            assert read.flags.c_contiguous


@pytest.mark.reference
@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_reads_what_torch_writes(tmp_path, legacy, protocol):
    import torch

    torch.manual_seed(0)
    state = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7)).state_dict()
    cube = torch.randn(3, 4, 5)
    state.update(tied=state["0.weight"], turned=cube.permute(2, 0, 1), part=cube[1:, ::2, 2], empty=cube[:0])
    state.update(parameter=torch.nn.Parameter(cube), mask=cube > 0, ids=torch.arange(9).expand(1, -1))
    state.update({str(dtype): cube.to(dtype).mT for dtype in (torch.half, torch.bfloat16, torch.int8)})
    path = tmp_path / "pytorch_model.bin"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    tensors = Shards("model", [path])
    assert list(tensors) == list(state)
    for name, theirs in state.items():
        ours = tensors.read(name)
        assert f"torch.{ours.dtype}" == str(theirs.dtype)
        np.testing.assert_array_equal(ours.astype(np.float64), theirs.detach().double().numpy(), strict=True)


@both_formats
def test_a_file_cannot_run_anything(load, tmp_path, legacy):
    table = {"a": call("os.mkdir", str(tmp_path / "made"))}
    with pytest.raises(CorewiseError, match=r'it needs "os\.mkdir", but only plain tensors are read'):
        load(archive(table, {}, legacy=legacy))
    assert not (tmp_path / "made").exists()


NEGATED = Raw(view()[:-2] + encode({"neg": True}) + pickle.TUPLE + pickle.REDUCE)
DAMAGE = {
    "of another format": b"<!DOCTYPE html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is compressed": archive({"a": view()}, STORAGES, compression=zipfile.ZIP_DEFLATED),
    "it is not little-endian": archive({"a": view()}, STORAGES, byteorder="big"),
    "or not little-endian": archive({"a": view()}, STORAGES, byteorder="big", legacy=True),
    'lacks "data/0"': archive({"a": view()}, {}),
    "not where its zip directory says": sample(False).replace(b"archive/data/0", b"archive/data/1", 1),
    "list of storages is not": archive({"a": view()}, {}, legacy=True),
    "not as long as": archive({"a": view()}, {"0": VALUES[1:]}),
    "not as long as its": archive({"a": view()}, {"0": VALUES[1:]}, legacy=True),
    "disagree about storage": archive({"a": view(), "b": view(storage=VALUES.view(np.int32))}, STORAGES),
    "does not hold a table": archive(view(), STORAGES),
    '"model" is not a tensor': archive({"model": {"a": view()}}, STORAGES),
    "other than a plain tensor": archive({"a": NEGATED}, STORAGES),
    "makes something other": archive({"a": call("torch.FloatStorage", 2**40)}, {}),
    "impossible shape": archive({"a": view((4, 6), (-6, 1), 18)}, STORAGES),
    "impossible shape,": archive({"a": view((4, 6), (6,))}, STORAGES),
    "impossible shape, offset": archive({"a": view((0, 2**50, 2**50), (0, 0, 0))}, STORAGES),
    "does not fit": archive({"a": view(start=1)}, STORAGES),
    "does not fit in": archive({"a": view((2**20, 2**20), (0, 0))}, STORAGES),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(load, message):
    with pytest.raises(CorewiseError, match=rf"pytorch_model\.bin.*{message}"):
        load(DAMAGE[message])


DOUBLING = pickle.EMPTY_TUPLE + (pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2) * 200
BOMBS = {
    "a key of 2^200 tuples": ({Raw(DOUBLING): 1}, "keys are not names"),
    "a shape of 2^200 tuples": ({"a": view(Raw(DOUBLING), (1, 1))}, "impossible shape"),
    "a module of 2^200 tuples": (Raw(DOUBLING + encode("a") + pickle.STACK_GLOBAL), "malformed"),
    "a far memo slot": (Raw(pickle.NONE + pickle.LONG_BINPUT + b"\xff" * 4), "LONG_BINPUT"),
    "a 4 GB string": (Raw(pickle.BINUNICODE + b"\xff" * 4), "truncated"),
    "an exabyte": (Raw(pickle.BYTEARRAY8 + b"\0" * 7 + b"\x10"), "truncated"),
    "a long name": ({"a" * 1001: view()}, "over 1,000 characters"),
    "deep nesting": (Raw(pickle.NONE + pickle.TUPLE1 * 19_000), "does not hold a table"),
    "endless marks": (Raw(pickle.MARK * 30_000), "over 20,000 instructions"),
    "an object": (Raw(named("collections.OrderedDict") + encode(()) + pickle.NEWOBJ), "NEWOBJ"),
}


@both_formats
@pytest.mark.parametrize("name", BOMBS)
def test_bombs_are_refused_in_little_memory(load, monkeypatch, name, legacy):
    monkeypatch.setattr("corewise._checkpoints.pytorch.MAX_STEPS", 20_000)
    table, message = BOMBS[name]
    data = archive(table, STORAGES, legacy=legacy)
    tracemalloc.start()
    try:
        with pytest.raises(CorewiseError, match=message):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("table", "storages"),
    [({str(i): view() for i in range(20)}, STORAGES), ({}, {str(i): VALUES for i in range(20)})],
    ids=["pickle", "directory"],
)
def test_table_size_limit(load, monkeypatch, table, storages):
    monkeypatch.setattr("corewise._checkpoints.pytorch.MAX_TABLE_BYTES", 1000)
    with pytest.raises(CorewiseError, match="over the limit of 1,000"):
        load(archive(table, storages))


@both_formats
def test_every_truncation_is_refused(load, legacy):
    whole = sample(legacy)
    for length in range(len(whole)):
        with pytest.raises(CorewiseError, match="truncated"):
            load(whole[:length])


@both_formats
def test_fuzzed_files_are_refused_or_read_within_bounds(load, legacy):
    rng, whole, outcomes = random.Random(0), sample(legacy), set()
    for _ in range(1000):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), 0, 255, rng.choice(whole)])
        try:
            tensors = load(data)
        except CorewiseError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        for name, info in tensors.items():
            read = tensors.read(name)
            assert read.shape == info.shape
            assert read.nbytes < len(data)
            assert all(item.tobytes() in data for item in read.flat)
    assert outcomes == {"refused", "read"}
