"""What a model in the transformers format says of how it is quantized."""

from dataclasses import dataclass
from typing import Literal

from corewise._checkpoints.fields import ConfigReader, quote
from corewise._errors import CorewiseError

GPTQ_BITS = (2, 3, 4, 8)


@dataclass(frozen=True)
class Quantization:
    method: Literal["gptq", "gptq_v2", "awq", "mxfp4"]
    bits: int = 4
    group_size: int = 32
    """-1 means a whole row."""
    is_symmetric: bool = False
    is_act_order: bool = False
    is_mixed: bool = False
    """Whether a module may have bits and a group size of its own."""


def declared_quantization(config: ConfigReader) -> Quantization | None:
    """From config.json."""
    for key in ("compression_config", "quantization", "quantization_bit"):  # the last two: MLX's, ChatGLM's
        if config.get(key):
            raise _unsupported(config, key)
    if not config.get("quantization_config"):
        return None
    settings = ConfigReader(config.table("quantization_config"), f"{config.source}'s quantization_config")
    if "quant_method" not in settings:
        raise _unsupported(settings, "quant_method")
    return parse_quantization(settings)


def parse_quantization(settings: ConfigReader) -> Quantization:
    """From `quantization_config`, or from the file in which AutoGPTQ and AutoAWQ kept it, with no method."""
    key = _spelling(settings, "quant_method", "method")
    match settings.text(key, "awq" if "zero_point" in settings or "version" in settings else "gptq").lower():
        case "gptq":
            return _gptq(settings)
        case "awq":
            return _awq(settings)
        case "mxfp4":
            return Quantization("mxfp4")
    raise _unsupported(settings, key)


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
    key = _spelling(settings, *keys)
    if (packing := settings.text(key, supported[0]).lower()) not in supported:
        raise _unsupported(settings, key)
    return packing


def _bits(settings: ConfigReader, supported: tuple[int, ...]) -> int:
    key = _spelling(settings, "bits", "w_bit", "wbits")
    if (bits := settings.integer(key, high=32)) not in supported:
        raise _unsupported(settings, key)
    return bits


def _group_size(settings: ConfigReader, default: int) -> int:
    key = _spelling(settings, "group_size", "q_group_size")
    if (size := settings.integer(key, default, low=-1, high=1 << 20)) != -1 and (size == 0 or size % 32):
        raise settings.invalid(key, "-1 or a multiple of 32")
    return size


def _spelling(settings: ConfigReader, *keys: str) -> str:
    return next((key for key in keys if key in settings), keys[0])


def _unsupported(settings: ConfigReader, key: str) -> CorewiseError:
    found = quote(settings.get(key)) if key in settings else "missing"
    return CorewiseError(
        f"{settings.source}: {key} is {found}, and corewise does not support that quantization. It reads "
        "GPTQ (2, 3, 4 or 8 bits), AWQ (4 bits, GEMM), gpt-oss's MXFP4 and GGUF. Use one of those, or the "
        "model's unquantized weights."
    )
