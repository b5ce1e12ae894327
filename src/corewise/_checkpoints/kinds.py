"""What a model is for: to generate text, to embed it, or to score it against a query."""

from collections.abc import Collection
from pathlib import PurePath
from typing import Literal, TypeAlias, get_args

from corewise._checkpoints.source import Source
from corewise._checks import ConfigReader
from corewise._errors import CorewiseError
from corewise._files import parse_json, read_json, read_text

ModelKind: TypeAlias = Literal["chat", "embedding", "reranker"]
KINDS: tuple[ModelKind, ...] = get_args(ModelKind)
CHAT: tuple[ModelKind, ...] = ("chat",)

MODULES = "modules.json"
SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"

_MAX_MODULES_BYTES = 1 << 16
_ENCODERS = ("bert", "camembert", "distilbert", "modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta")
"""These cannot generate text, whatever other files they come with."""

_USES: dict[ModelKind, tuple[str, str]] = {
    "chat": ("a model that generates text", "LLM, `corewise run` or /v1/chat/completions"),
    "embedding": ("an embedding model", "Embedder, `corewise embed` or /v1/embeddings"),
    "reranker": ("a reranker", "Reranker or /v1/rerank"),
}


def require_kind(name: str, kind: ModelKind, wanted: Collection[ModelKind]) -> None:
    if kind not in wanted:
        (noun, uses), others = _USES[kind], " or ".join(_USES[each][0] for each in wanted)
        raise CorewiseError(f"{name} is {noun}, not {others}. Use it with {uses}, or name another model.")


def kind_of_folder(name: str, source: Source, config: ConfigReader) -> ModelKind:
    """For a model in the transformers format. It reads at most two small files."""
    family, is_classifier = config.get("model_type"), has_classifier(config)
    if source.has(MODULES):
        scores = any(module_type(each) == "LogitScore" for each in read_modules(name, source))
        scores |= read_optional(name, source, SETTINGS).get("model_type") == "CrossEncoder"
        return "reranker" if scores else "embedding"
    if family in _ENCODERS:
        return "reranker" if is_classifier else "embedding"
    # Qwen3-Reranker was first published with nothing but its name to tell it from Qwen3.
    is_named = "qwen3-reranker" in PurePath(name).name.lower()
    return "reranker" if family == "qwen3" and (is_classifier or is_named) else "chat"


def kind_of_gguf(config: ConfigReader) -> ModelKind:
    return "reranker" if has_classifier(config) else "embedding" if "pooling_mode" in config else "chat"


def has_classifier(config: ConfigReader) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def read_modules(name: str, source: Source) -> list[ConfigReader]:
    source.fetch([MODULES])
    where = f"{name.rstrip('/')}/{MODULES}"
    listed = parse_json(f'{{"modules": {read_text(source.folder / MODULES, _MAX_MODULES_BYTES)}}}', where)
    modules = listed["modules"]
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        raise CorewiseError(f"{where} must be a list of objects. Fetch it again.")
    return [ConfigReader(each, where) for each in modules]


def module_type(module: ConfigReader) -> str:
    """The class's name if it is sentence-transformers' own, whose modules have moved, or else its path."""
    path = module.text("type")
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def read_optional(name: str, source: Source, file: str) -> ConfigReader:
    where = f"{name.rstrip('/')}/{file}"
    if not (source.has(file) or ("/" in file and source.find(file))):
        return ConfigReader({}, where)
    source.fetch([file])
    return ConfigReader(read_json(source.folder / file), where)
