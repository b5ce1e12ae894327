"""What a checkpoint's config says of its quantization. What corewise cannot follow is refused here.

Lists of targets and of ignored modules are not read: the tensors show which modules are quantized.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, cast

from corewise._checkpoints.packed.specs import (
    FP8_ROWS,
    MXFP4,
    MXFP4_BLOCKS,
    MXFP8_BLOCKS,
    NVFP4_BLOCKS,
    WeightSpec,
)
from corewise._checkpoints.tensors import GroupFactor, QuantScheme
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError

GPTQ_BITS = (2, 3, 4, 8)

CONFIG_KEYS = ("quantization_config", "compression_config")
"""The second is compressed-tensors' older name."""

_MAX_BLOCK = 1 << 20
_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's `quantization_config`. Its repr is in the fingerprint that batch results store."""

    method: Literal["gptq", "gptq_v2", "awq", "mxfp4", "fp8", "modelopt", "compressed-tensors"]
    bits: int = 4
    group_size: int = 32
    """-1 means a whole row."""
    is_symmetric: bool = False
    is_act_order: bool = False
    is_mixed: bool = False
    """Whether a module may have bits and a group size of its own."""
    specs: tuple[WeightSpec, ...] | None = field(default=None, repr=False)
    """For the last three methods: each way in which a module may be quantized, from the fewest bits up."""

    @property
    def is_fp8(self) -> bool:
        """Whether its weights are all FP8 or wider, and so may be converted as unquantized ones are."""
        return self.specs is not None and all(spec.element == "fp8" for spec in self.specs)

    @property
    def is_sized_by_headers(self) -> bool:
        """Whether each tensor's format is known without reading, and so downloading, any values."""
        if self.specs is None or self.is_act_order:
            return False
        return len({spec.bits for spec in self.specs if spec.element == "int"}) <= 1

    @property
    def least_bits(self) -> int:
        """If the exact size of the weights depends on their values: the fewest bits that one can take."""
        if self.is_sized_by_headers:
            return 0
        return min(GPTQ_BITS) if self.is_mixed else self.bits

    def likely_scheme(self, width: int, *, is_expert: bool) -> QuantScheme | None:
        """Of a layer's matrix, going by the config alone. None means floats."""
        if self.specs is not None:
            spec = next(iter(self.specs), None)
            return spec and spec.scheme("bf16" if spec.element == "int" else "f32")
        if self.method == "mxfp4":
            return MXFP4 if is_expert else None
        span = width if self.group_size == -1 else self.group_size
        bits, scale = cast("Literal[2, 3, 4, 8]", self.bits), GroupFactor("scales", "f16", span)
        offset = () if self.is_symmetric else (scale, GroupFactor("zeros", "i8", span))
        return QuantScheme(f"{self.method}{bits}", bits, (scale,), offset)


def declared_quantization(config: ConfigReader) -> Quantization | None:
    """The quantization that config.json declares, if any."""
    for key in ("quantization", "quantization_bit"):  # MLX's and ChatGLM's
        if config.get(key):
            raise _unsupported(config, key)
    for table in (config, config.section("text_config")):
        for key in filter(table.get, CONFIG_KEYS):
            settings = ConfigReader(table.table(key), f"{table.source}'s {key}")
            if "quant_method" not in settings and not _implied_method(settings):
                raise _unsupported(settings, "quant_method")
            return parse_quantization(settings)
    return None


def parse_quantization(settings: ConfigReader) -> Quantization:
    """From `quantization_config`, or from the file in which AutoGPTQ, AutoAWQ or ModelOpt keeps it."""
    key, is_awq = (
        _first_key(settings, "quant_method", "method"),
        "zero_point" in settings or "version" in settings,
    )
    match settings.text(key, _implied_method(settings) or ("awq" if is_awq else "gptq")).lower():
        case "gptq":
            return _gptq(settings)
        case "awq":
            return _awq(settings)
        case "mxfp4":
            return Quantization("mxfp4")
        case "fp8":
            return _scaled("fp8", _fp8(settings))
        case "mxfp8":
            return _scaled("fp8", [MXFP8_BLOCKS])
        case "fbgemm_fp8":
            return _scaled("fp8", [FP8_ROWS])
        case "modelopt" | "modelopt_fp4" | "modelopt_mixed" | "modelopt_mxfp8":
            nested = "quantization" in settings
            return _scaled("modelopt", _modelopt(settings.section("quantization") if nested else settings))
        case "compressed-tensors" | "compressed_tensors":
            return _scaled("compressed-tensors", _compressed_tensors(settings))
    raise _unsupported(settings, key)


def _implied_method(settings: ConfigReader) -> str | None:
    if "quantization" in settings or "quant_algo" in settings:
        return "modelopt"
    return "compressed-tensors" if "config_groups" in settings else None


def _scaled(
    method: Literal["fp8", "modelopt", "compressed-tensors"], specs: Iterable[WeightSpec]
) -> Quantization:
    distinct = tuple(sorted(dict.fromkeys(specs), key=lambda spec: spec.bits))
    is_act_order = any(spec.is_act_order for spec in distinct)
    return Quantization(
        method, distinct[0].bits if distinct else 16, is_act_order=is_act_order, specs=distinct
    )


def _fp8(settings: ConfigReader) -> list[WeightSpec]:
    for key, supported in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if settings.get(key, supported) != supported:
            raise _unsupported(settings, key)
    # Without the key, transformers assumes blocks and vLLM does not. The scales' shapes decide.
    if "weight_block_size" not in settings.members:
        return [FP8_ROWS, WeightSpec("fp8", 8, (128, 128))]
    return [
        WeightSpec(
            "fp8", 8, _block(settings, "weight_block_size") if "weight_block_size" in settings else None
        )
    ]


def _modelopt(settings: ConfigReader, *, is_layer: bool = False) -> Iterator[WeightSpec]:
    if "quant_algo" not in settings and ("config_groups" in settings or is_layer):
        raise _unsupported(settings, "quant_algo")
    if settings.get("pre_quant_scale"):
        raise _unsupported(settings, "pre_quant_scale")
    match settings.text("quant_algo", "").upper():
        case "":  # only its KV cache is quantized
            pass
        case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
            yield FP8_ROWS
        case "FP8_PB_WO" | "FP8_BLOCK_SCALES":
            yield WeightSpec("fp8", 8, (_span(settings, 128),) * 2)
        case "MXFP8":
            yield MXFP8_BLOCKS
        case "NVFP4" | "W4A16_NVFP4":
            if _span(settings, 16) != 16:
                raise _unsupported(settings, "group_size")
            yield NVFP4_BLOCKS
        case "MIXED_PRECISION" if not is_layer:
            if not (layers := settings.section("quantized_layers")).members:
                raise settings.invalid("quantized_layers", "a table of each module's quant_algo")
            for name in layers.members:
                yield from _modelopt(layers.section(name), is_layer=True)
        case _:
            raise _unsupported(settings, "quant_algo")


def _compressed_tensors(settings: ConfigReader) -> Iterator[WeightSpec]:
    if settings.section("sparsity_config").get("format", "dense") != "dense":  # which stores the zeros
        raise _unsupported(settings.section("sparsity_config"), "format")
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            raise _unsupported(settings, key)
    groups = settings.section("config_groups")
    for group in map(groups.section, groups.members):
        if "weights" in group:
            owner = group if "format" in group else settings
            if owner.get("format") not in _COMPRESSED_FORMATS:
                raise _unsupported(owner, "format")
            yield _compressed_weights(group.section("weights"))


def _compressed_weights(weights: ConfigReader) -> WeightSpec:
    is_grouped = weights.integer("group_size", -1, low=-1, high=_MAX_BLOCK) > 0
    match weights.text("strategy", "group" if is_grouped else "channel").lower():
        case "tensor" | "channel":
            block = None
        case "group" | "tensor_group":
            block = 1, _span(weights)
        case "block":
            block = _block(weights, "block_structure")
        case _:
            raise _unsupported(weights, "strategy")
    if weights.get("dynamic"):
        raise _unsupported(weights, "dynamic")
    element, is_symmetric = weights.text("type", "int").lower(), weights.flag("symmetric", True)
    bits = weights.integer("num_bits", 8, high=64)
    if element not in ("int", "float"):
        raise _unsupported(weights, "type")
    if bits not in ((2, 4, 8) if element == "int" else (4, 8)):
        raise _unsupported(weights, "num_bits")
    if element == "int":
        # `weight` and `static` order only the rounding, and leave the columns where they were.
        is_act_order = str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
        return WeightSpec("int", cast("Literal[2, 4, 8]", bits), block, is_symmetric, is_act_order)
    if not is_symmetric:
        raise _unsupported(weights, "symmetric")
    if bits == 8:
        return WeightSpec("fp8", 8, block)
    for spec in (NVFP4_BLOCKS, MXFP4_BLOCKS):
        if spec.block == block:
            return spec
    raise _unsupported(weights, "group_size")


def _span(settings: ConfigReader, default: int | None = None) -> int:
    if not _is_span(size := settings.integer("group_size", default, high=_MAX_BLOCK)):
        raise settings.invalid("group_size", "16 or a multiple of 32")
    return size


def _block(settings: ConfigReader, key: str) -> tuple[int, int]:
    value = settings.get(key)
    if isinstance(value, str):  # such as 128x128
        value = [int(part) if part.isdecimal() and len(part) < 8 else None for part in value.split("x")]
    match value:
        case [int(rows), int(inputs)] if 0 < rows <= _MAX_BLOCK and _is_span(inputs):
            return rows, inputs
    raise settings.invalid(key, "[rows, inputs], with 16 inputs or a multiple of 32")


def _is_span(size: int) -> bool:
    return size == 16 or (0 < size <= _MAX_BLOCK and size % 32 == 0)


def _gptq(settings: ConfigReader) -> Quantization:
    packing = _packing(settings, ("gptq", "gptq_v2"), "checkpoint_format", "format")
    for key in ("is_marlin_format", "adapter"):
        if settings.get(key):
            raise _unsupported(settings, key)
    return Quantization(
        "gptq" if packing == "gptq" else "gptq_v2",
        _bits(settings, GPTQ_BITS),
        _group_size(settings, default=-1),
        is_symmetric=settings.flag("sym", True),
        is_act_order=settings.flag("desc_act", False) and not settings.flag("static_groups", False),
        is_mixed=bool(settings.table("dynamic")),
    )


def _awq(settings: ConfigReader) -> Quantization:
    _packing(settings, ("gemm",), "version", "checkpoint_format", "format")
    if settings.get("backend") == "llm-awq":
        raise _unsupported(settings, "backend")
    if not settings.flag("zero_point", True):
        raise _unsupported(settings, "zero_point")
    return Quantization("awq", _bits(settings, (4,)), _group_size(settings, default=128))


def _packing(settings: ConfigReader, supported: tuple[str, ...], *keys: str) -> str:
    if settings.text("pack_dtype", "int32").removeprefix("torch.") != "int32":
        raise _unsupported(settings, "pack_dtype")
    key = _first_key(settings, *keys)
    if (packing := settings.text(key, supported[0]).lower()) not in supported:
        raise _unsupported(settings, key)
    return packing


def _bits(settings: ConfigReader, supported: tuple[int, ...]) -> int:
    key = _first_key(settings, "bits", "w_bit", "wbits")
    if (bits := settings.integer(key, high=32)) not in supported:
        raise _unsupported(settings, key)
    return bits


def _group_size(settings: ConfigReader, default: int) -> int:
    key = _first_key(settings, "group_size", "q_group_size")
    if (size := settings.integer(key, default, low=-1, high=_MAX_BLOCK)) != -1 and (size == 0 or size % 32):
        raise settings.invalid(key, "-1 or a multiple of 32")
    return size


def _first_key(settings: ConfigReader, *keys: str) -> str:
    return next((key for key in keys if key in settings), keys[0])


def _unsupported(settings: ConfigReader, key: str) -> CorewiseError:
    found = quote(settings.get(key)) if key in settings else "missing"
    return CorewiseError(
        f"{settings.source}: {key} is {found}, and corewise does not support that quantization. It reads "
        "GPTQ (2, 3, 4 or 8 bits), AWQ (4 bits, GEMM), FP8, NVFP4, MXFP4, compressed-tensors (without "
        "transforms or packed sparsity) and GGUF. Use one of those, or the model's unquantized weights."
    )
