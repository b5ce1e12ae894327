"""Finds a draft model that nobody has named: on disk, or for `draft="auto"` also on the hub.

The target runs without one, so no fault of a candidate is an error.
"""

import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from corewise._cache import weights_folder
from corewise._checkpoints import Checkpoint, SavedCheckpoint, open_checkpoint
from corewise._checkpoints.cached_models import CachedModel, hub_models, models_in
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._models.convert import SUFFIX, read_label
from corewise._models.convert.conversion import checked_tensors
from corewise._models.families import FAMILIES, record
from corewise._models.graph import Graph
from corewise._text import Tokenizer

if TYPE_CHECKING:
    from corewise._engine.api.loading import ModelSource

_log = logging.getLogger("corewise")

KNOWN_DRAFTS = {
    ("gemma3", 262_144): "google/gemma-3-270m-it",
    ("llama", 49_152): "HuggingFaceTB/SmolLM2-135M-Instruct",
    ("llama", 128_256): "meta-llama/Llama-3.2-1B-Instruct",
    ("qwen2", 151_936): "Qwen/Qwen2.5-0.5B-Instruct",
    ("qwen3", 151_936): "Qwen/Qwen3-0.6B",
    ("qwen3_5", 248_320): "Qwen/Qwen3.5-0.8B",
}
"""The smallest chat model of each series, by the start of its `model_type` and its vocabulary's size."""

_LARGEST_SHARE = 1 / 6
"""Of the weights that a token of the target reads. A larger draft costs about as much as it saves."""
_LEAST_WEIGHTS = 50e6
"""Smaller models with a published vocabulary are mostly test fixtures, with random weights."""
_QUICK_CONVERSION_WEIGHTS = 200e6
"""So many weights convert in seconds."""
_VOCAB_PADDING = 1024
_MOST_FILES = 4
"""GGUFs and saved files to try. Each has its vocabulary in its header, which takes a while to read."""
_COMPARED_IDS = 1000


def draft_on_disk(target: "ModelSource", config: EngineConfig) -> "ModelSource | None":
    """From the hub's cache and the folders that the weight cache knows, those of a like name first."""
    for candidate in _candidates(target):
        try:
            draft = _as_draft(candidate.open(FAMILIES), target, config)
            if not isinstance(draft.checkpoint, SavedCheckpoint):
                checked_tensors(draft.checkpoint, draft.graph)
            if config.draft == "auto" or _starts_promptly(draft, target, config):
                return draft
            _log.info(f'{candidate.name} could draft, but has to be converted first. draft="auto" does that.')
        except Exception as error:  # whatever damage makes a parser raise
            _log.debug(f"{candidate.name} cannot draft: {error}")
    return None


def known_draft(target: "ModelSource", config: EngineConfig) -> "ModelSource | None":
    """Its small files are downloaded now, and its weights when it loads."""
    own, reason = target.checkpoint.config, "No small model of its series is known."
    for (family, vocab_size), name in KNOWN_DRAFTS.items():
        if own.family.startswith(family) and abs(own.vocab_size - vocab_size) <= _VOCAB_PADDING:
            try:
                return _as_draft(open_checkpoint(name, families=FAMILIES), target, config)
            except CorewiseError as error:
                reason = str(error)
    _log.warning(f"{target.checkpoint.name} runs without a draft model. {reason}")
    return None


def _candidates(target: "ModelSource") -> Iterator[CachedModel]:
    """Those whose files, at 2 to 32 bits a weight, could hold a model of a useful size."""
    try:
        most_weights = _LARGEST_SHARE * _active_weights(target.graph)
    except CorewiseError:  # an op has no cost model, so nothing says that a draft would pay
        return
    if most_weights < _LEAST_WEIGHTS:
        return
    own = _words(f"{_last_part(target.checkpoint.name)} {target.checkpoint.config.family}")

    def rank(model: CachedModel) -> tuple[float, int, Path]:
        words = _words(_last_part(model.name))
        return -len(own & words) / len(own | words), model.size_bytes, model.path

    found = {*hub_models(), *_converted_folders()}
    sized = (model for model in found if _LEAST_WEIGHTS / 4 <= model.size_bytes <= most_weights * 4)
    files = count()
    yield from (
        model for model in sorted(sized, key=rank) if model.path.is_dir() or next(files) < _MOST_FILES
    )


def _converted_folders() -> Iterator[CachedModel]:
    with suppress(OSError):
        for label in filter(None, map(read_label, weights_folder().glob(f"*{SUFFIX}"))):
            if (folder := Path(label.model)).is_absolute():  # else it is a hub id
                yield from models_in(folder)


def _as_draft(checkpoint: Checkpoint, target: "ModelSource", config: EngineConfig) -> "ModelSource":
    """Raises unless it suits the target. The cheap checks come first."""
    if abs(checkpoint.config.vocab_size - target.graph.vocab_size) > _VOCAB_PADDING:
        raise CorewiseError(f"{checkpoint.name} has another vocabulary.")
    graph = record(checkpoint.config, checkpoint)
    draft = replace(target, checkpoint=checkpoint, graph=graph, is_optional=True)
    if not _LEAST_WEIGHTS <= _active_weights(graph) <= _LARGEST_SHARE * _active_weights(target.graph):
        raise CorewiseError(f"{checkpoint.name} would not make it faster.")
    draft.loader(config)  # refuses a format that the model cannot have
    if not _have_one_vocabulary(draft.tokenizer, target.tokenizer, target.graph.vocab_size):
        raise CorewiseError(f"{checkpoint.name} has another vocabulary.")
    return draft


def _have_one_vocabulary(a: Tokenizer, b: Tokenizer, vocab_size: int) -> bool:
    """Nearly all of a sample of ids must agree. Others, such as added tokens, cost only refused drafts."""
    ids = range(0, vocab_size, max(1, vocab_size // _COMPARED_IDS))
    return sum(a.token_bytes(token) == b.token_bytes(token) for token in ids) >= 0.98 * len(ids)


def _starts_promptly(draft: "ModelSource", target: "ModelSource", config: EngineConfig) -> bool:
    """A conversion must happen only once, and be short, by itself or beside the target's."""
    if draft.loader(config).is_converted:
        return True
    cache = next(folder for folder in (weights_folder(), *weights_folder().parents) if folder.exists())
    is_short = draft.graph.parameter_count <= _QUICK_CONVERSION_WEIGHTS or (
        draft.graph.parameter_count <= _LARGEST_SHARE * target.graph.parameter_count
        and not target.loader(config).is_converted
    )
    return is_short and os.access(cache, os.W_OK)


def _active_weights(graph: Graph) -> float:
    """Those that one token is multiplied by."""
    return sum(
        cost.active_share * len(stack) * math.prod(stack[0].padded_shape)
        for cost in (op.cost() for op in graph.fused_ops)
        for stack in cost.matmuls
    )


def _last_part(name: str) -> str:
    return re.split(r"[/\\]", name.rstrip("/\\"))[-1]


def _words(name: str) -> set[str]:
    """Without sizes, such as `1.7B`."""
    return set(re.findall(r"[a-z0-9]+", re.sub(r"[\d.]+[bm]\b", "", name.lower())))
