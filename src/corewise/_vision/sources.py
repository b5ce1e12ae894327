"""Finds a model, and the preprocessing and labels that go with it."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from corewise import _checks as check
from corewise._checkpoints.folder import Folder
from corewise._checkpoints.hub import Snapshot, is_repo_id
from corewise._errors import CorewiseError
from corewise._files import is_file, parse_json, read_json, read_text
from corewise._vision import onnx_files
from corewise._vision.export import DESCRIPTION_KEY, DESCRIPTION_VERSION, exported
from corewise._vision.model import Model, Scoring

Name: TypeAlias = str | os.PathLike[str]

_MAX_TEXT_BYTES = 16_000_000
_FILES = ("config.json", "preprocessor_config.json")


def open_model(
    model: Name,
    *,
    revision: str | None = None,
    labels: Name | Sequence[str] | None = None,
    preprocessor: Name | Mapping[str, Any] | None = None,
) -> Model:
    """An ONNX file, or a folder or hub id in the transformers format. What is on disk wins."""
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise check.refusal("The model", name, "an ONNX file, a folder or a hub id")
    given = {"labels": _given_labels(labels), "preprocessor": _given_preprocessor(preprocessor)}
    path = _locate(name, revision, may_be_hub_id=isinstance(model, str))
    proto, digest = onnx_files.read(path)
    described = _description(onnx_files.metadata(proto), name) or _description_beside(path)
    described |= {key: value for key, value in given.items() if value}
    scoring: Scoring = "sigmoid" if described.get("is_multi_label") else "softmax"
    opened = Model(
        name=name,
        path=path,
        digest=digest,
        inputs=onnx_files.inputs(proto.graph),
        outputs=onnx_files.ports(proto.graph.output),
        is_quantized=onnx_files.is_quantized(proto.graph),
        scoring="none" if onnx_files.gives_probabilities(proto.graph) else scoring,
        labels=tuple(described["labels"]) if described.get("labels") else None,
        preprocessor=described.get("preprocessor"),
    )
    _check_fit(opened)
    return opened


def description_of(model: Model) -> dict[str, str]:
    """The metadata that makes a file of this model self-contained."""
    described = {
        "version": DESCRIPTION_VERSION,
        "labels": model.labels,
        "preprocessor": model.preprocessor,
        "is_multi_label": model.scoring == "sigmoid",
    }
    return {DESCRIPTION_KEY: json.dumps(described)}


def _locate(name: str, revision: str | None, *, may_be_hub_id: bool) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib's raises on an unknown user)
    is_local = os.path.lexists(path) or path.suffix.lower() == ".onnx"
    source: Folder | Snapshot
    if may_be_hub_id and not is_local and is_repo_id(name):
        source = Snapshot(name, revision)
    elif revision is not None:
        raise CorewiseError(f"{name} is on disk, and only hub models have revisions. Leave out the revision.")
    elif os.path.isdir(path):  # noqa: PTH112
        source = Folder(path)
    else:
        return path.absolute()
    if missing := [file for file in _FILES if not source.has(file)]:
        raise CorewiseError(
            f"{name} has no {missing[0]}, so it is not an image classifier in the transformers format. "
            "Name one of those, or an ONNX file."
        )
    weights = "model.safetensors" if source.has("model.safetensors") else "pytorch_model.bin"
    if not source.has(weights):
        raise CorewiseError(f"{name} has no model.safetensors. If it has an ONNX file, name that.")
    identity = f"{source.folder} {source.identify([*_FILES, weights])}"
    return exported(name, source, [*_FILES, weights], hashlib.sha256(identity.encode()).hexdigest()[:32])


def _description(metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    if DESCRIPTION_KEY not in metadata:
        return {}
    match described := parse_json(metadata[DESCRIPTION_KEY], f"The metadata of {name}"):
        case {"version": int(version)} if version > DESCRIPTION_VERSION:
            raise CorewiseError(f"{name} was written by a newer corewise. Upgrade to open it.")
        case {"labels": list() | None as labels, "preprocessor": dict() | None}:
            return described | {"labels": labels and _checked_labels(labels, name)}
    raise CorewiseError(f"The metadata of {name} is damaged. Make the file again.")


def _description_beside(path: Path) -> dict[str, Any]:
    """Optimum leaves these files beside its export, and hub repositories keep theirs in `onnx/`."""
    folder = path.parent.parent if path.parent.name == "onnx" else path.parent
    folder = path.parent if is_file(path.parent / _FILES[1]) else folder
    if not is_file(folder / _FILES[1]):
        return {}
    config = read_json(folder / _FILES[0]) if is_file(folder / _FILES[0]) else {}
    return {
        "preprocessor": read_json(folder / _FILES[1]),
        "labels": _checked_labels(config, str(folder / _FILES[0])) if "id2label" in config else None,
        "is_multi_label": config.get("problem_type") == "multi_label_classification",
    }


def _given_preprocessor(preprocessor: object) -> Mapping[str, Any] | None:
    if isinstance(preprocessor, str | os.PathLike):
        preprocessor = read_json(preprocessor, _MAX_TEXT_BYTES)
    if preprocessor is None or (isinstance(preprocessor, Mapping) and preprocessor):
        return preprocessor and dict(preprocessor)
    raise check.refusal("preprocessor", preprocessor, "a preprocessor_config.json, or what one holds")


def _given_labels(labels: object) -> list[str] | None:
    if not isinstance(labels, str | os.PathLike):
        return None if labels is None else _checked_labels(labels, "labels")
    text, name = read_text(labels, _MAX_TEXT_BYTES), os.fspath(labels)
    if name.lower().endswith(".json"):
        return _checked_labels(parse_json(f'{{"labels": {text}}}', name)["labels"], name)
    return _checked_labels([line.strip() for line in text.split("\n") if line.strip()], name)


def _checked_labels(labels: object, name: str) -> list[str]:
    """From a list, an object whose keys count from 0, or a config that has one as `id2label`."""
    if isinstance(labels, dict):
        labels = labels.get("id2label", labels)
    if isinstance(labels, dict):
        labels = [labels.get(str(index), labels.get(index)) for index in range(len(labels))]
    if isinstance(labels, list | tuple) and labels and all(isinstance(label, str) for label in labels):
        return list(labels)
    raise CorewiseError(f"{name} must give one label, as text, for each class from 0 on.")


def _check_fit(model: Model) -> None:
    model.check_preprocessing()
    shape = model.outputs[0].shape or ()
    classes = math.prod(side or 0 for side in shape[1:]) if len(shape) == 2 or shape[2:] == (1, 1) else 0
    if model.labels and classes and len(model.labels) != classes:
        raise CorewiseError(
            f"{model.name} has {classes:,} classes, but there are {len(model.labels):,} labels."
        )
