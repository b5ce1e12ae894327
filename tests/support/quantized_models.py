"""Tiny quantized checkpoints, each with a float32 twin of exactly equal weights.

The packers work a code at a time on Python's integers, and share nothing with corewise's readers.
"""

import json
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from support.models import write_model

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def pack_rows(codes, bits):
    """Each row as one long little-endian number, cut into 32-bit words."""
    numbers = [sum(code << bits * place for place, code in enumerate(row)) for row in codes.tolist()]
    data = b"".join(number.to_bytes(codes.shape[1] * bits // 8, "little") for number in numbers)
    return np.frombuffer(data, "<i4").reshape(len(codes), -1)


def quantize(weight, groups, bits, symmetric):
    """Rounds `[outputs, inputs]` to nearest: codes, then zero points and scales as `[outputs, groups]`."""
    top = 2**bits - 1
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = np.stack([np.minimum(member.min(axis=1), 0) for member in members], axis=1)
    high = np.stack([np.maximum(member.max(axis=1), 0) for member in members], axis=1)
    if symmetric:
        high = np.maximum(high, -low)
        low = -high
    scales = np.maximum((high - low) / top, 1e-4).astype(np.float16)
    zeros = np.full(scales.shape, (top + 1) // 2) if symmetric else np.rint(-low / scales).astype(int)
    zeros = zeros.clip(1, top)  # the first GPTQ format has no sure way to say 0
    codes = (np.rint(weight / scales[:, groups]).astype(int) + zeros[:, groups]).clip(0, top)
    return codes, zeros, scales


def pack_module(method, bits, codes, zeros, scales, groups):
    """A module's tensors, by the last part of their names."""
    if method == "awq":
        outputs = np.arange(len(codes)).reshape(-1, 8)[:, AWQ_ORDER].ravel()
        parts = {"qweight": pack_rows(codes[outputs].T, 4), "qzeros": pack_rows(zeros[outputs].T, 4)}
    else:
        parts = {
            "qweight": pack_rows(codes, bits).T,
            "qzeros": pack_rows(zeros.T - (method == "gptq"), bits),
            "g_idx": groups.astype(np.int32),
        }
    return {part: np.ascontiguousarray(array) for part, array in (parts | {"scales": scales.T}).items()}


def quantization_config(method, bits, group_size, symmetric, act_order):
    config = {"bits": bits, "group_size": group_size}
    if method == "awq":
        return config | {"quant_method": "awq", "version": "gemm", "zero_point": True}
    return config | {
        "quant_method": "gptq",
        "checkpoint_format": method,
        "sym": symmetric,
        "desc_act": act_order,
    }


def write_quantized(
    folder,
    method="gptq",
    *,
    bits=4,
    group_size=32,
    symmetric=False,
    act_order=False,
    blank_biases=False,
    chooses=lambda module: module.endswith("_proj"),
    **changes,
):
    """Returns two folders under `folder`: the quantized model, and its twin.

    `method` is gptq, gptq_v2 or awq. `chooses` picks the modules to quantize. `changes` go to `write_model`.
    """
    assert method != "awq" or (bits == 4 and not act_order)
    folders = [write_model(Path(folder) / name, **changes) for name in ("quantized", "twin")]
    packed, twin = (load_file(folder / "model.safetensors") for folder in folders)
    for name in [name for name in twin if name.endswith(".weight") and chooses(name[: -len(".weight")])]:
        module, weight = name.removesuffix(".weight"), packed.pop(name).astype(np.float64)
        groups = np.arange(weight.shape[1]) // (weight.shape[1] if group_size == -1 else group_size)
        if act_order:
            groups = np.random.RandomState(_input_seed(module)).permutation(groups)
        codes, zeros, scales = quantize(weight, groups, bits, symmetric)
        twin[name] = np.ascontiguousarray((codes - zeros[:, groups]) * scales[:, groups], np.float32)
        parts = pack_module(method, bits, codes, zeros, scales, groups)
        packed |= {f"{module}.{part}": array for part, array in parts.items()}
        if blank_biases:
            packed.setdefault(f"{module}.bias", np.zeros(len(weight), np.float16))
    for folder, tensors in zip(folders, (packed, twin), strict=True):
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folders[0] / "config.json").read_text())
    config["quantization_config"] = quantization_config(method, bits, group_size, symmetric, act_order)
    (folders[0] / "config.json").write_text(json.dumps(config))
    return tuple(folders)


def compressed(format, *groups, **settings):
    """compressed-tensors' `quantization_config`, for the `weights` of each config group."""
    named = {f"group_{index}": {"targets": ["Linear"], "weights": each} for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": named, **settings}


def integers(bits, group_size=None, **settings):
    strategy = "group" if group_size else "channel"
    return {"type": "int", "num_bits": bits, "group_size": group_size, "strategy": strategy, **settings}


def _block_scales(weight, block, largest):
    """Each block's absmax over `largest`, and each weight's place among those. None is a whole axis."""
    rows, columns = (np.arange(n) // (size or n) for n, size in zip(weight.shape, block, strict=True))
    scales, places = np.zeros((rows[-1] + 1, columns[-1] + 1), np.float32), np.ix_(rows, columns)
    np.maximum.at(scales, places, abs(weight) / largest)
    return scales, places


# Each of these rounds a matrix, and gives its tensors by the end of their names, and the values they mean.


def as_fp8(weight, block=(None, None), scale="_scale", scale_type=np.float32):
    scales, places = _block_scales(weight, block, 200)
    scales = scales.astype(scale_type)
    wide = scales.astype(np.float32)[places]
    codes = (weight / wide).astype(ml_dtypes.float8_e4m3fn)
    stored = scales.view(np.uint8) if scale_type is ml_dtypes.float8_e8m0fnu else scales
    return {"": codes, scale: stored.reshape(()) if block == (None, None) else stored}, codes.astype(
        "f4"
    ) * wide


def _as_fp4(weight, wide):
    codes = (weight / wide).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    return pack_rows(codes.view(np.uint8), 4).view(np.uint8), codes.astype(np.float32) * wide


def as_nvfp4(weight, modelopt=True):
    scales, places = _block_scales(weight, (1, 16), 6)
    unit = np.float32(2.0 ** np.ceil(np.log2(scales.max() / 448)) * (1.3 if modelopt else 1))
    scales = (scales / unit).astype(ml_dtypes.float8_e4m3fn)
    codes, values = _as_fp4(weight, (scales.astype(np.float32) * unit)[places])
    if modelopt:
        return {"": codes, "_scale": scales, "_scale_2": np.array(unit)}, values
    return {"_packed": codes, "_scale": scales, "_global_scale": np.array([1 / unit])}, values


def as_mxfp4(weight):
    scales, places = _block_scales(weight, (1, 32), 6)
    scales = scales.astype(ml_dtypes.float8_e8m0fnu)
    codes, values = _as_fp4(weight, scales.astype(np.float32)[places])
    return {"_packed": codes, "_scale": scales.view(np.uint8)}, values


def as_integers(weight, bits, group_size=None, *, packed=True, symmetric=True, act_order=False):
    groups, middle = np.arange(weight.shape[1]) // (group_size or weight.shape[1]), 2 ** (bits - 1)
    groups = np.random.default_rng(0).permutation(groups) if act_order else groups
    codes, zeros, scales = quantize(weight, groups, bits, symmetric)
    parts = {"_scale": (scales := scales.astype(ml_dtypes.bfloat16))}
    if packed:
        parts |= {"_packed": pack_rows(codes, bits), "_shape": np.array(weight.shape)}
    else:
        parts[""] = (codes - middle).astype(np.int8)
    if not symmetric:
        padded = np.pad(zeros.T, [(0, 0), (0, -len(zeros) % (32 // bits))])
        parts["_zero_point"] = pack_rows(padded, bits).T.copy() if packed else (zeros - middle).astype("i1")
    if act_order:
        parts["_g_idx"] = groups.astype(np.int32)
    return parts, (codes - zeros[:, groups]).astype(np.float32) * scales.astype(np.float32)[:, groups]


def rounded(name, weight, rounding):
    """The tensors by their whole names, and their values. A third axis is a stack of experts."""
    if weight.ndim == 2:
        parts, values = rounding(weight)
        return {name + end: array for end, array in parts.items()}, values
    each, values = zip(*(rounded(name, matrix, rounding) for matrix in weight), strict=True)
    return {part: np.stack([parts[part] for parts in each]) for part in each[0]}, np.stack(values)


def write_scaled(folder, settings, rounding, write=write_model, chooses=lambda name: "_proj" in name):
    """The model that `write` makes, with the chosen matrices put through `rounding`; and its twin."""
    folders = [write(Path(folder) / name) for name in ("quantized", "twin")]
    packed, twin = (load_file(folder / "model.safetensors") for folder in folders)
    for name in [name for name in twin if twin[name].ndim > 1 and chooses(name)]:
        parts, values = rounded(name, packed.pop(name), rounding)
        packed |= parts
        twin[name] = np.ascontiguousarray(values)
    for folder, tensors in zip(folders, (packed, twin), strict=True):
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folders[0] / "config.json").read_text())
    (folders[0] / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return tuple(folders)


def write_fp8(folder, **options):
    """As DeepSeek and Qwen publish it, with blocks to suit the tiny models."""
    settings = {"quant_method": "fp8", "weight_block_size": [48, 32]}
    return write_scaled(folder, settings, partial(as_fp8, block=(48, 32), scale="_scale_inv"), **options)


def _input_seed(module):
    """Act-order sorts by the inputs' sizes, so modules that share their inputs share their order."""
    for other, first in (("k_proj", "q_proj"), ("v_proj", "q_proj"), ("up_proj", "gate_proj")):
        module = module.replace(other, first)
    return list(module.encode())
