"""Opens a CNN: finds or exports its ONNX file, and reads its labels and preprocessing."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, TypeAlias

from filelock import FileLock

from corewise import _checks as check
from corewise._cache import unwritable_cache, vision_folder
from corewise._checkpoints.hub import Snapshot, is_repo_id
from corewise._checkpoints.links import parse_link
from corewise._checkpoints.shards import Shards
from corewise._checkpoints.source import LocalFolder
from corewise._checkpoints.tensors import changed
from corewise._cnn import onnx_files, timm
from corewise._cnn.model import OnnxModel
from corewise._cnn.onnx_files import find_heads
from corewise._errors import CorewiseError
from corewise._files import check_output, is_file, parse_json, read_json, read_text, user_path
from corewise._progress import progress
from corewise._runtime.processes import ChildProcess, python_command

Name: TypeAlias = str | os.PathLike[str]

CONFIG_FILES = ("config.json", "preprocessor_config.json")

_MAX_TEXT_BYTES = 16_000_000

_DESCRIPTION_KEY = "corewise.vision"
"""The entry in an ONNX file's metadata that holds its labels and preprocessing, as JSON."""
_DESCRIPTION_VERSION = 1

_EXPORT_VERSION = 1
"""Raise it to invalidate cached exports. A source digest would make users need torch after every upgrade."""
_EXPORT_PACKAGES = ("torch", "transformers", "onnxscript")


def open_onnx_model(
    model: Name,
    *,
    revision: str | None = None,
    labels: Name | Sequence[str] | None = None,
    preprocessor: Name | Mapping[str, Any] | None = None,
) -> OnnxModel:
    """Opens an ONNX file, or a folder or hub id from transformers or timm. A local path shadows a hub id."""
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise check.invalid("The model", name, "an ONNX file, a folder or a hub id")
    given = {"labels": _given_labels(labels), "preprocessor": _given_preprocessor(preprocessor)}
    path = _locate(name, revision, may_be_hub_id=isinstance(model, str))
    proto, digest = onnx_files.read(path)
    described = _description(onnx_files.metadata(proto), name) or _description_beside(path)
    described |= {key: value for key, value in given.items() if value}
    names = tuple(described.get("labels") or ())
    opened = OnnxModel(
        name=name,
        path=path,
        digest=digest,
        inputs=onnx_files.inputs(proto.graph),
        outputs=onnx_files.ports(proto.graph.output),
        is_quantized=onnx_files.is_quantized(proto.graph),
        heads=find_heads(proto.graph, len(names)),
        is_multi_label=bool(described.get("is_multi_label")),
        labels=names or None,
        preprocessor=described.get("preprocessor"),
    )
    opened.check_fit()
    return opened


def description_metadata(
    labels: Sequence[str] | None, preprocessor: Mapping[str, Any] | None, *, is_multi_label: bool
) -> dict[str, str]:
    """The ONNX metadata that makes a file self-contained. `open_onnx_model` reads it back."""
    description = {
        "version": _DESCRIPTION_VERSION,
        "labels": labels,
        "preprocessor": preprocessor,
        "is_multi_label": is_multi_label,
    }
    return {_DESCRIPTION_KEY: json.dumps(description)}


def check_output_path(path: Path, inputs: Iterable[Name | None], *, replace: bool) -> None:
    """Refuses a path that cannot be written, or that is one of `inputs`, even with `replace`."""

    def is_input(target: Path) -> bool:
        return any(_is_same_file(target, file) for file in inputs if file)

    check_output(path, replace=replace, source="the input", belongs=is_input)


def _is_same_file(path: Path, other: Name) -> bool:
    with suppress(OSError, ValueError):  # either may not exist, or be no path at all
        return path.samefile(other)
    return False


def _locate(name: str, revision: str | None, *, may_be_hub_id: bool) -> Path:
    path = user_path("The model", name)
    is_local = os.path.lexists(path) or path.suffix.lower() == ".onnx"
    link = parse_link(name) if may_be_hub_id and not is_local else None
    if link and not (link.folder or link.file or link.choice):
        name, revision = link.repo_id, link.revision_with(revision)
    if may_be_hub_id and not is_local and is_repo_id(name):
        path = _cached_export(name, snapshot := Snapshot(name, revision))
        snapshot.adopt()
        return path
    if revision is not None:
        raise CorewiseError(f"{name} is on disk, and only hub models have revisions. Leave out the revision.")
    return _cached_export(name, LocalFolder(path)) if os.path.isdir(path) else path.absolute()  # noqa: PTH112


def _description(metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    if _DESCRIPTION_KEY not in metadata:
        return {}
    match described := parse_json(metadata[_DESCRIPTION_KEY], f"The metadata of {name}"):
        case {"version": int(version)} if version > _DESCRIPTION_VERSION:
            raise CorewiseError(f"{name} was written by a newer corewise. Upgrade to open it.")
        case {"labels": list() | None as labels, "preprocessor": dict() | None}:
            return described | {"labels": labels and _checked_labels(labels, name)}
    raise CorewiseError(f"The metadata of {name} is damaged. Make the file again.")


def _description_beside(path: Path) -> dict[str, Any]:
    """Reads `CONFIG_FILES` beside an ONNX file, as Optimum leaves them, or above its `onnx/` folder."""
    is_in_subfolder = path.parent.name == "onnx" and not is_file(path.with_name(CONFIG_FILES[1]))
    config_path, preprocessor_path = (path.parents[is_in_subfolder] / name for name in CONFIG_FILES)
    if not is_file(preprocessor_path):
        return {}
    config = read_json(config_path) if is_file(config_path) else {}
    return {
        "preprocessor": read_json(preprocessor_path),
        "labels": _checked_labels(config, str(config_path)) if "id2label" in config else None,
        "is_multi_label": config.get("problem_type") == "multi_label_classification",
    }


def _given_preprocessor(preprocessor: object) -> Mapping[str, Any] | None:
    if isinstance(preprocessor, str | os.PathLike):
        preprocessor = read_json(user_path("preprocessor", preprocessor), _MAX_TEXT_BYTES)
    if preprocessor is None or (isinstance(preprocessor, Mapping) and preprocessor):
        return preprocessor and dict(preprocessor)
    raise check.invalid("preprocessor", preprocessor, "a preprocessor_config.json, or what one holds")


def _given_labels(labels: object) -> list[str] | None:
    if not isinstance(labels, str | os.PathLike):
        return None if labels is None else _checked_labels(labels, "labels")
    path = user_path("labels", labels)
    text, name = read_text(path, _MAX_TEXT_BYTES), str(path)
    if name.lower().endswith(".json"):
        return _checked_labels(_list_or_object(text, name), name)
    return _checked_labels([line.strip() for line in text.split("\n") if line.strip()], name)


def _list_or_object(text: str, name: str) -> object:
    with suppress(ValueError, RecursionError):  # `parse_json` gives the error its message
        if isinstance(value := json.loads(text), list):
            return value
    return parse_json(text, name)


def _checked_labels(labels: object, name: str) -> list[str]:
    """From a list, an object whose keys count from 0, or a config that has one as `id2label`.

    In Keras' ImageNet index, each value is `[WordNet id, label]`.
    """
    if isinstance(labels, dict):
        labels = labels.get("id2label", labels)
    if isinstance(labels, dict):
        labels = [labels.get(str(index), labels.get(index)) for index in range(len(labels))]
        labels = [each[-1] if isinstance(each, list) and each else each for each in labels]
    if isinstance(labels, list | tuple) and labels and all(isinstance(label, str) for label in labels):
        return list(labels)
    raise CorewiseError(f"{name} must give one label, as text, for each class from 0 on.")


def _cached_export(name: str, source: LocalFolder | Snapshot) -> Path:
    """The path of the model's ONNX export in the cache. It is exported first if need be."""
    # A hub commit identifies the content, so the export stays usable once the download is deleted.
    if isinstance(source, Snapshot) and is_file(path := _cached_path(source, ())):
        return path
    config = _timm_config(name, source)
    files = _source_files(name, source, CONFIG_FILES[:1] if config else CONFIG_FILES)
    path = _cached_path(source, files)
    if is_file(path):
        return path
    if not config and (missing := [package for package in _EXPORT_PACKAGES if find_spec(package) is None]):
        raise CorewiseError(
            f"{name} must be exported to ONNX once, which needs {missing[0]}. "
            "Run `pip install '.[vision-export]'` in a clone of corewise, or name an ONNX file."
        )
    source.fetch(files)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not is_file(path):
                if config:
                    _write_timm(config, Shards(name, [source.folder / files[-1]]), path)
                else:
                    _export(name, source.folder, path)
                if _cached_path(source, files) != path:
                    path.unlink()
                    raise changed(name)
    except OSError as error:
        raise unwritable_cache(path.parent, error) from None
    return path


def _timm_config(name: str, source: LocalFolder | Snapshot) -> timm.TimmConfig | None:
    """timm keeps its preprocessing in config.json."""
    if not source.has(CONFIG_FILES[0]) or source.has(CONFIG_FILES[1]):
        return None
    source.fetch(CONFIG_FILES[:1])
    config = read_json(source.folder / CONFIG_FILES[0])
    return timm.TimmConfig(check.ConfigReader(config, name)) if timm.is_timm(config) else None


def _write_timm(config: timm.TimmConfig, tensors: Shards, path: Path) -> None:
    model = timm.resnet(config, tensors)
    onnx_files.annotate(model, description_metadata(config.labels, config.preprocessor, is_multi_label=False))
    onnx_files.write(model, path)


def _source_files(name: str, source: LocalFolder | Snapshot, configs: Sequence[str]) -> list[str]:
    if missing := [file for file in configs if not source.has(file)]:
        raise CorewiseError(
            f"{name} has no {missing[0]}, so it is not an image classifier from transformers or timm. "
            "Name one of those, or an ONNX file."
        )
    for weights in ("model.safetensors", "pytorch_model.bin"):
        if source.has(weights):
            return [*configs, weights]
    raise CorewiseError(f"{name} has no model.safetensors. If it has an ONNX file, name that.")


def _cached_path(source: LocalFolder | Snapshot, files: Sequence[str]) -> Path:
    identity = hashlib.sha256(os.fsencode(f"{source.folder} {source.identify(files)}")).hexdigest()[:32]
    return vision_folder() / f"{identity}-export{_EXPORT_VERSION}.onnx"


def _export(name: str, folder: Path, path: Path) -> None:
    command = python_command("corewise._cnn.exporter", str(folder), str(path))
    with (
        progress(f"Exporting {name} to ONNX", 1),
        ChildProcess(command, stdout=DEVNULL, stderr=PIPE) as exporter,
    ):
        _, log = exporter.communicate()
    if exporter.returncode:
        last_line = log.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_line or f"The exporter {exporter.exit_reason()}."
        raise CorewiseError(f"Cannot export {name} to ONNX. {cause}")
