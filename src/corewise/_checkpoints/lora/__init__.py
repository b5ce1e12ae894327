"""LoRA adapters, from PEFT or llama.cpp, on disk or on the hub."""

import logging
import os

from corewise._checkpoints.adapter import Adapter
from corewise._checkpoints.checkpoint import Checkpoint
from corewise._checkpoints.locate import locate
from corewise._checkpoints.lora import peft
from corewise._checkpoints.lora.llama_cpp import is_left_permuted, read_gguf_adapter
from corewise._checkpoints.source import Source
from corewise._errors import CorewiseError

_log = logging.getLogger("corewise")

_VOCABULARIES = (("tokenizer.json",), ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"))
_TEMPLATE = "chat_template.jinja"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", _TEMPLATE)


def open_adapter(given: str | os.PathLike[str], base: Checkpoint) -> Adapter:
    """It is named as a model is. Its files are downloaded and their headers checked."""
    name = os.fspath(given)
    source, format, file = locate(name, None, may_be_on_hub=isinstance(given, str))
    if format == "gguf" and (name.lower().endswith(".gguf") or not source.has(peft.CONFIG)):
        adapter = read_gguf_adapter(name, source, file, base)
    elif format != "saved" and source.has(peft.CONFIG):
        adapter = peft.read_peft(name, source)
        _take_tokenizer(adapter, source)
        for tensor in (*adapter.deltas, *adapter.replacements):
            if is_left_permuted(base.config, tensor):
                raise CorewiseError(
                    f"{name} changes linear attention, whose heads are in another order in {base.name}. "
                    "Name the model in the transformers format, or the adapter as a GGUF."
                )
    else:
        raise CorewiseError(f"{name} is no LoRA adapter. Name a folder with an {peft.CONFIG}, or a GGUF one.")
    if not (adapter.deltas or adapter.replacements):
        raise CorewiseError(f"{name} has no tensors, so it would change nothing. Save it again.")
    return adapter


def _take_tokenizer(adapter: Adapter, source: Source) -> None:
    """Trainers save one beside the adapter, and it may have new tokens and another chat template."""
    vocabulary = next((files for files in _VOCABULARIES if any(map(source.has, files[:2]))), None)
    if vocabulary is None:
        if source.has(_TEMPLATE):
            _log.warning(f"{adapter.name} has no tokenizer, so its {_TEMPLATE} is used only as `template`.")
        return
    files = [
        *filter(source.has, (*vocabulary, *_SETTINGS)),
        *source.find("additional_chat_templates/*.jinja"),
    ]
    source.fetch(files)
    adapter.text = source.folder
    adapter.fingerprint += source.identify(files)
