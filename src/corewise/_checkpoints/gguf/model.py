"""A GGUF as the things that a model's folder holds."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from corewise._checkpoints.fields import ConfigReader, quote
from corewise._checkpoints.gguf.architectures import ARCHITECTURES
from corewise._checkpoints.gguf.header import read_header
from corewise._checkpoints.gguf.settings import GgufHparams, plain
from corewise._checkpoints.gguf.tensors import GgufTensors
from corewise._checkpoints.quantized import QuantizedTensor, StoredFormat
from corewise._checkpoints.remote import RemoteFile
from corewise._checkpoints.tensors import Tensors
from corewise._errors import CorewiseError

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# The converter keeps only one of a model's end tokens, so the others go by their text, as in llama.cpp.
_END_TOKENS = {
    "llama": {"<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"},
    "phi3": {"<|endoftext|>", "<|end|>", "<|im_end|>"},
    "gpt-oss": {"<|endoftext|>", "<|return|>", "<|call|>"},
    **{name: {"<|endoftext|>", "<|im_end|>"} for name in ("qwen2", "qwen3", "qwen3moe")},
    **{name: {"<eos>", "<end_of_turn>"} for name in ("gemma", "gemma2", "gemma3")},
    **{name: {"<|endoftext|>", "<|user|>", "<|observation|>"} for name in ("glm4", "chatglm")},
}


class Gguf:
    """`config` and `generation` stand for config.json and generation_config.json."""

    def __init__(self, name: str, files: Sequence[Path | RemoteFile]) -> None:
        header = read_header(files)
        self.metadata: Mapping[str, Any] = header.metadata
        general = ConfigReader({key: plain(value) for key, value in header.metadata.items()}, name)
        architecture = _architecture(general)
        settings = GgufHparams.of(header, f"{architecture}.", name)
        original = ARCHITECTURES[architecture](settings)
        self.tensors = GgufTensors(settings, original)
        settings.refuse_unread()
        self.config = ConfigReader(original.config, name)
        generation = {theirs: general.get(f"general.sampling.{ours}") for theirs, ours in _SAMPLING.items()}
        self.generation = ConfigReader(
            generation | {"eos_token_id": self._end_tokens(general, architecture)}, name
        )

    def _end_tokens(self, general: ConfigReader, architecture: str) -> list[Any]:
        named = [general.get(f"tokenizer.ggml.{kind}_token_id", -1) for kind in ("eos", "eot", "eom")]
        tokens, ends = self.metadata.get("tokenizer.ggml.tokens"), _END_TOKENS.get(architecture, ())
        if not isinstance(tokens, list):
            return named
        return named + [index for index, token in enumerate(tokens) if token in ends]


class RemoteTensors(Tensors):
    """Those of a GGUF that is still on the hub. The first read downloads it."""

    def __init__(self, headers: Tensors, download: Callable[[], Gguf]) -> None:
        super().__init__(headers.model, headers)
        self._headers, self._download = headers, download

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        return self._download().tensors.read(name, rows)

    def storage(self, name: str) -> StoredFormat:
        return self._headers.storage(name)


def _architecture(general: ConfigReader) -> str:
    if general.text("general.type", "model") != "model":
        raise general.unsupported("general.type", "files that are not whole models")
    if (architecture := general.text("general.architecture")) not in ARCHITECTURES:
        raise CorewiseError(
            f"{general.source}: the GGUF architecture {quote(architecture)} is not supported. "
            f"Choose a model of one of these: {', '.join(sorted(ARCHITECTURES))}."
        )
    return architecture
