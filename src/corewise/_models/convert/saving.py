"""Writes a model as one self-contained file, with a manifest of how its matrices are fused.

A reader derives the same manifest from its own graph and compares. So a release that fuses or orders rows
differently cannot misread a file whose shapes happen to fit.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from corewise._checkpoints import TOKENIZER_TENSOR, Checkpoint, SavedCheckpoint, TransformersCheckpoint
from corewise._checkpoints.container import ContainerLayout, checksum, is_container
from corewise._checkpoints.packed import CONFIG_KEYS
from corewise._checks import quote
from corewise._errors import CorewiseError
from corewise._files import check_output, unwritable
from corewise._kernels import rotation_block
from corewise._kernels.formats import FORMATS, WeightFormat
from corewise._models.convert import store
from corewise._models.convert.calibration import CalibrationState
from corewise._models.convert.conversion import checked_tensors, convert
from corewise._models.graph import Graph, PackedWeights, QuantSpec, QuantSpecs
from corewise._models.graph.ops import Stack
from corewise._models.graph.views import Weight
from corewise._models.graph.weights import piece_formats, view_name
from corewise._runtime.atomic import write_atomically
from corewise._runtime.team import Team
from corewise._text import Tokenizer, saved_text

Json = dict[str, Any]

_PRIVATE_KEY = re.compile("path|token|key|secret|password", re.IGNORECASE)
_PATH = re.compile(r"[/\\]")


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
    for spec in (quant_specs(matrix, part.weight) for matrix in graph.matrices for part in matrix.parts):
        assert FORMATS.get(spec.format.name) is spec.format, "a reader finds formats by their names"
        assert spec.order is None, "a saved file holds nothing that kernels index by"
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


def require_unquantized(checkpoint: Checkpoint) -> TransformersCheckpoint:
    """Quantizing twice would add the two errors, and repacking would gain nothing."""
    if isinstance(checkpoint, TransformersCheckpoint) and checkpoint.is_original:
        return checkpoint
    raise CorewiseError(
        f"{checkpoint.name} is a GGUF file or is already quantized, and corewise runs it as it is. "
        "To make a file, name the original model in the transformers format, unquantized or in FP8."
    )


def check_destination(path: Path, checkpoint: Checkpoint, *, replace: bool) -> None:
    """Refuses a path that cannot or must not be written. `save_model` checks for disk space itself."""
    belongs = partial(_belongs_to, checkpoint.folder)
    check_output(path, replace=replace, source=checkpoint.name, belongs=belongs)
    if adapter := checkpoint.adapter:
        belongs = partial(_belongs_to, adapter.files[0].parent)
        check_output(path, replace=replace, source=adapter.name, belongs=belongs)


def _belongs_to(folder: Path, target: Path) -> bool:
    """Whether `target` is one of the source model's files. A file that corewise saved never is."""
    if target.name == "model.safetensors" and target.parent.samefile(folder):
        return True
    if target.exists() and not is_container(target):
        for entry in folder.iterdir():
            with suppress(OSError):
                if entry.samefile(target):
                    return True
    return False


def _contents(
    checkpoint: TransformersCheckpoint,
    graph: Graph,
    recipe: str,
    quant_specs: QuantSpecs,
    origin: Mapping[str, Any] | None,
) -> tuple[dict[str, str], dict[str, bytes]]:
    """The metadata, and the tensors that are not weights."""
    adapter = checkpoint.adapter
    vocabulary, text = saved_text(adapter.text if adapter and adapter.text else checkpoint.folder)
    merged = {"lora": Path(adapter.name).absolute().name} if adapter else {}
    generation = checkpoint.generation
    suppressed = {"suppress_tokens": sorted(generation.suppress_tokens)} if generation.suppress_tokens else {}
    sections = {
        "origin": {**checkpoint.origin, **merged, **(origin or {}), "recipe": recipe},
        "config": _without_private(_without_quantization(checkpoint.config_json)),
        "generation_config": {
            "eos_token_id": sorted(generation.eos_token_ids),
            **generation.sampling,
            **suppressed,
        },
        "text": text | {"tokenizer_checksum": checksum(vocabulary)},
        **manifest(graph, quant_specs),
    }
    metadata = {name: json.dumps(section, separators=(",", ":")) for name, section in sections.items()}
    return metadata, {TOKENIZER_TENSOR: vocabulary}


def _without_quantization(config: Mapping[str, Any]) -> Json:
    """What an FP8 source declares is not true of the file."""
    kept = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = _without_quantization(text)
    return kept


def _without_private(value: Any, is_secret: bool = False) -> Any:
    """Drops paths and secrets from a config. No string that shapes a model has a slash or such a key."""
    if isinstance(value, list):
        return [_without_private(item, is_secret) for item in value if not _is_private(item, is_secret)]
    if isinstance(value, dict):
        members = {key: (item, is_secret or bool(_PRIVATE_KEY.search(key))) for key, item in value.items()}
        return {key: _without_private(*each) for key, each in members.items() if not _is_private(*each)}
    return value


def _is_private(value: object, is_secret: bool) -> bool:
    return isinstance(value, str) and (is_secret or bool(_PATH.search(value)))


def manifest(graph: Graph, quant_specs: QuantSpecs) -> dict[str, Json]:
    """The `vectors` and `matrices` of docs/file-format.md."""
    pieces = piece_formats(graph, quant_specs).items()
    return {
        "vectors": {view_name(vector): _view_entry(vector) for vector in graph.vectors},
        "matrices": {
            view_name(stack[0].parts[0].weight): _matrix_entry(stack, format) for stack, format in pieces
        },
    }


def _matrix_entry(stack: Stack, format: WeightFormat) -> Json:
    """A stack is described by its first matrix. The others are the same views of the later experts."""
    first = stack[0]
    parts = [
        _view_entry(weight) | ({"bias": _view_entry(bias)} if bias else {}) for weight, bias in first.parts
    ]
    rotation = {"rotation": rotation_block(first.padded_shape[1])} if format.is_rotated else {}
    return {"format": format.name, "count": len(stack), "gated": first.gated, "parts": parts, **rotation}


def _view_entry(weight: Weight) -> Json:
    changes = {
        "stacked": weight.index is not None,
        "block": weight.span and [weight.span.start, len(weight.span)],
        "transposed": weight.is_transposed,
        "rows": weight.selection and _runs(np.frombuffer(weight.selection, np.int32).tolist()),
        "plus": weight.addend,
        "unit_rows": weight.has_unit_rows,
    }
    return {"name": weight.name, "shape": list(weight.shape)} | {k: v for k, v in changes.items() if v}


def _runs(rows: list[int]) -> list[list[int]]:
    """Run-length encodes row numbers as `[first, count, step]`, each run as long as it can be."""
    runs: list[list[int]] = []
    for row in rows:
        if runs and runs[-1][1] == 1:
            runs[-1][1:] = 2, row - runs[-1][0]
        elif runs and row == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][1] += 1
        else:
            runs.append([row, 1, 1])
    return runs


def stored_quant_specs(checkpoint: SavedCheckpoint, graph: Graph) -> QuantSpecs:
    """The file's formats, once its manifest matches the graph.

    None has an `order`, so no array of a saved file is ever used as an index.
    """
    by_weight: dict[Weight, QuantSpec] = {}
    for stack in graph.stacks:
        for index, format in enumerate(_part_formats(checkpoint, stack)):
            by_weight |= {matrix.parts[index].weight: QuantSpec(format) for matrix in stack}

    def quant_specs(_: object, weight: Weight) -> QuantSpec:
        return by_weight[weight]

    for kind, expected in manifest(graph, quant_specs).items():
        stored = checkpoint.fields(kind).members
        if differing := [name for name in {**expected, **stored} if expected.get(name) != stored.get(name)]:
            raise _manifest_mismatch(checkpoint, differing[0])
    return quant_specs


def _part_formats(checkpoint: SavedCheckpoint, stack: Stack) -> list[WeightFormat]:
    formats: list[WeightFormat] = []
    while len(formats) < len(parts := stack[0].parts):
        name = view_name(parts[len(formats)].weight)
        match checkpoint.fields("matrices").get(name):
            case {"format": str(format), "parts": [_, *others]}:
                if format not in FORMATS:
                    raise CorewiseError(
                        f"{checkpoint.location} holds {name} as {quote(format)}, a format that this release "
                        "does not know. Upgrade corewise, or quantize the original model again."
                    )
                formats += [FORMATS[format]] * (1 + len(others))
            case _:
                raise _manifest_mismatch(checkpoint, name)
    return formats[: len(parts)]


def _manifest_mismatch(checkpoint: SavedCheckpoint, name: str) -> CorewiseError:
    return CorewiseError(
        f"{checkpoint.location} does not hold {quote(name)} as this release arranges it for its config. "
        "Upgrade corewise, or quantize the original model again."
    )
