"""Writes a model as one self-contained file, a matrix at a time."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from corewise._cache import write_atomically
from corewise._checkpoints import TOKENIZER_TENSOR, Checkpoint, TransformersCheckpoint
from corewise._checkpoints.container import ContainerLayout, checksum, is_container
from corewise._convert import manifest, store
from corewise._convert.calibration import CalibrationState
from corewise._convert.conversion import convert
from corewise._convert.inventory import checked_tensors
from corewise._errors import CorewiseError
from corewise._files import check_output, unwritable
from corewise._graph import Graph, PackedWeights, QuantSpecs
from corewise._quant import FORMATS
from corewise._runtime import Team
from corewise._text import Tokenizer, saved_text

_PRIVATE_KEY = re.compile("path|token|key|secret|password", re.IGNORECASE)
_PATH = re.compile(r"[/\\]")


def require_unquantized(checkpoint: Checkpoint) -> TransformersCheckpoint:
    """Rounding what has been rounded adds the two errors, and repacking it would gain nothing."""
    if isinstance(checkpoint, TransformersCheckpoint) and not checkpoint.keeps_formats:
        return checkpoint
    raise CorewiseError(
        f"{checkpoint.name} is a GGUF file or is already quantized, and corewise runs it as it is. "
        "To make a file, name the original model in the transformers format."
    )


def check_destination(path: Path, checkpoint: Checkpoint, *, replace: bool) -> None:
    """Whether there is room, `save_model` finds before it converts."""
    belongs = partial(_belongs_to, checkpoint.folder)
    check_output(path, replace=replace, source=checkpoint.name, belongs=belongs)


def save_model(
    path: Path,
    checkpoint: Checkpoint,
    graph: Graph,
    tokenizer: Tokenizer,
    team: Team,
    *,
    recipe: str,
    quant_specs: QuantSpecs,
    calibration: CalibrationState | None = None,
    origin: Mapping[str, Any] | None = None,
    replace: bool = False,
) -> None:
    """`recipe` is what `weights` may call the file. Without a `calibration`, the built-in text calibrates.

    `origin` is added to what the file says of how it was made.
    """
    checkpoint = require_unquantized(checkpoint)
    check_destination(path, checkpoint, replace=replace)
    for form in (quant_specs(matrix, part.weight) for matrix in graph.matrices for part in matrix.parts):
        assert FORMATS.get(form.format.name) is form.format, "a reader finds formats by their names"
        assert form.order is None, "a saved file holds nothing that kernels index by"
    metadata, attachments = _contents(checkpoint, graph, recipe, quant_specs, origin)

    def fill(out: PackedWeights) -> None:
        read, title = checked_tensors(checkpoint, graph).read, f"Converting {checkpoint.name} to {recipe}"
        convert(checkpoint, read, graph, out, tokenizer, team, title, calibration)

    try:
        with write_atomically(path) as file:
            store.write(
                file, graph, quant_specs, fill, metadata=metadata, attachments=attachments, threads=team.size
            )
            os.fsync(file.fileno())
            check_destination(path, checkpoint, replace=replace)  # hours may have passed
    except OSError as error:
        raise unwritable(path, error) from None


def saved_size(
    checkpoint: Checkpoint,
    graph: Graph,
    recipe: str,
    quant_specs: QuantSpecs,
    origin: Mapping[str, Any] | None,
) -> int:
    """Of the file that `save_model` would write."""
    metadata, attachments = _contents(require_unquantized(checkpoint), graph, recipe, quant_specs, origin)
    return ContainerLayout(store.shapes(graph, quant_specs, attachments), metadata).size


def _contents(
    checkpoint: TransformersCheckpoint,
    graph: Graph,
    recipe: str,
    quant_specs: QuantSpecs,
    origin: Mapping[str, Any] | None,
) -> tuple[dict[str, str], dict[str, bytes]]:
    """The metadata, and the tensors that are not weights."""
    vocabulary, text = saved_text(checkpoint.folder)
    generation = checkpoint.generation
    sections = {
        "origin": {**checkpoint.origin, **(origin or {}), "recipe": recipe},
        "config": _without_private(checkpoint.config_json),
        "generation_config": {"eos_token_id": sorted(generation.eos_token_ids), **generation.sampling},
        "text": text | {"tokenizer_checksum": checksum(vocabulary)},
        **manifest.describe(graph, quant_specs),
    }
    metadata = {name: json.dumps(section, separators=(",", ":")) for name, section in sections.items()}
    return metadata, {TOKENIZER_TENSOR: vocabulary}


def _belongs_to(folder: Path, target: Path) -> bool:
    """A file that we wrote earlier is no part of a model, even in its folder."""
    if target.name == "model.safetensors" and target.parent.samefile(folder):
        return True
    if target.exists() and not is_container(target):
        for entry in folder.iterdir():
            with suppress(OSError):
                if entry.samefile(target):
                    return True
    return False


def _without_private(value: Any, is_secret: bool = False) -> Any:
    """A config often names its author's folders. No text that shapes a model has a slash or such a key."""
    if isinstance(value, list):
        return [_without_private(item, is_secret) for item in value if not _is_private(item, is_secret)]
    if isinstance(value, dict):
        members = {key: (item, is_secret or bool(_PRIVATE_KEY.search(key))) for key, item in value.items()}
        return {key: _without_private(*each) for key, each in members.items() if not _is_private(*each)}
    return value


def _is_private(value: object, is_secret: bool) -> bool:
    return isinstance(value, str) and (is_secret or bool(_PATH.search(value)))
