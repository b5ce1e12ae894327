"""Files as `torch.save` writes them, made without torch."""

import io
import pickle
import struct
import zipfile

MAGIC = 0x1950A86A20F9469CFC6C
KINDS = {"float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "int32": "Int", "uint8": "Byte"}


class Raw(bytes):
    """Instructions that leave one value on the stack."""


def encode(value):
    match value:
        case Raw():
            return value
        case tuple():
            return Raw(pickle.MARK + b"".join(map(encode, value)) + pickle.TUPLE)
        case dict():
            items = b"".join(encode(part) for item in value.items() for part in item)
            return Raw(call("collections.OrderedDict") + pickle.MARK + items + pickle.SETITEMS)
        case str():
            return Raw(pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode())
    return Raw(pickle.dumps(value, 2)[2:-1])


def named(path):
    return Raw(pickle.GLOBAL + "\n".join([*path.rsplit(".", 1), ""]).encode())


def call(path, *arguments):
    return Raw(named(path) + encode(arguments) + pickle.REDUCE)


def tensor(key, storage, shape, strides, start=0, *, legacy=False):
    identity = ("storage", named(f"torch.{KINDS[storage.dtype.name]}Storage"), key, "cuda:0", storage.size)
    reference = Raw(encode(identity + (None,) * legacy) + pickle.BINPERSID)
    return call("torch._utils._rebuild_tensor_v2", reference, start, shape, strides, False, {})


def archive(table, storages, *, legacy=False, compression=zipfile.ZIP_STORED, byteorder="little"):
    """`table` is what to pickle, and `storages` holds flat arrays by key."""
    data = b"\x80\x02" + encode(table) + pickle.STOP
    if legacy:
        head = [MAGIC, 1001, {"protocol_version": 1001, "little_endian": byteorder == "little"}]
        values = [struct.pack("<q", storages[key].size) + storages[key].tobytes() for key in sorted(storages)]
        return b"".join(
            [*(pickle.dumps(x, 2) for x in head), data, pickle.dumps(sorted(storages), 2), *values]
        )
    members = {"data.pkl": data, "byteorder": byteorder}
    members |= {f"data/{key}": storage.tobytes() for key, storage in storages.items()}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        for name, content in members.items():
            zipped.writestr(zipfile.ZipInfo(f"archive/{name}"), content, compression)
    return file.getvalue()


def save_state_dict(arrays, path, *, legacy=False):
    storages = {str(key): array.ravel() for key, array in enumerate(arrays.values())}
    table = {}
    for (name, array), (key, storage) in zip(arrays.items(), storages.items(), strict=True):
        strides = tuple(stride // array.itemsize for stride in storage.reshape(array.shape).strides)
        table[name] = tensor(key, storage, array.shape, strides, legacy=legacy)
    path.write_bytes(archive(table, storages, legacy=legacy))
