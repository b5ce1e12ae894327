"""The tuning cache: the best settings that `vision bench --tune` found for a model on this machine."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from corewise import _checks as check
from corewise._cache import vision_folder
from corewise._cnn import onnx_files
from corewise._cnn.model import OnnxModel
from corewise._cnn.runtimes import installed_engines
from corewise._cnn.settings import CnnOverrides, CnnSettings, resolve_settings
from corewise._errors import CorewiseError
from corewise._files import is_file, read_json
from corewise._runtime.atomic import write_atomically
from corewise._runtime.topology import detect_topology

GOALS = ("latency", "throughput")

_log = logging.getLogger("corewise")


class ConfiguredModel(NamedTuple):
    """What to run, and how."""

    model: OnnxModel  # the one that was opened, or the INT8 form of it that won a tuning
    settings: CnnSettings
    goal: str | None = None  # of the tuning that was applied

    def settings_dict(self) -> dict[str, Any]:
        return self.settings._asdict() | {"tuned": self.goal}


def check_tuned(tuned: object) -> str:
    return check.choice("tuned", tuned, ("auto", *GOALS, "off"))


def apply_tuning(model: OnnxModel, overrides: CnnOverrides, tuned: str = "auto") -> ConfiguredModel:
    """Takes each setting from `overrides`, else from the tuning that `tuned` selects, else by default."""
    given = overrides.checked()
    tuning = None if check_tuned(tuned) == "off" else _latest_tuning(model, tuned)
    if tuning is None and tuned in GOALS:
        raise CorewiseError(
            f"{model.name} has not been tuned for {tuned} here. Run `corewise vision bench --tune {tuned}`."
        )
    # A tuning says nothing about another precision.
    if tuning is None or overrides.precision not in (None, tuning.settings.precision):
        return ConfiguredModel(model, resolve_settings(model, overrides))
    kept = tuning.settings._asdict()
    if overrides.engine == "onnxruntime" and tuning.settings.precision == "bf16":
        del kept["precision"]
    if overrides.threads or overrides.instances:  # they divide the cores, so they were tuned together
        del kept["threads"], kept["instances"]
    return tuning._replace(settings=resolve_settings(tuning.model, CnnOverrides(**kept | given)))


def save_tuning(model: OnnxModel, goal: str, winner: OnnxModel, settings: CnnSettings) -> None:
    """Stores the best settings. `winner` is `model`, or its INT8 form at `int8_path(winner.digest)`."""
    record = {
        "settings": settings._asdict(),
        "int8": winner.digest if winner.digest != model.digest else None,
    }
    path = _record_paths(model)[goal]
    try:
        with write_atomically(path) as file:
            file.write(json.dumps(record).encode())
    except OSError as error:
        raise CorewiseError(f"Cannot save the tuning in {path.parent}: {error.strerror}.") from None


def load_tuning(model: OnnxModel, goal: str) -> tuple[OnnxModel, CnnSettings] | None:
    """The winner and the settings that `save_tuning` stored."""
    tuning = _latest_tuning(model, goal)
    return (tuning.model, tuning.settings) if tuning else None


def int8_path(digest: str) -> Path:
    """The cache path of a winning INT8 file. It is content-addressed, so no later calibration replaces it."""
    return vision_folder() / f"{digest}-int8.onnx"


def _latest_tuning(model: OnnxModel, tuned: str) -> ConfiguredModel | None:
    """The record for the goal `tuned`, or for `auto` the most recent one."""
    paths = {goal: path for goal, path in _record_paths(model).items() if tuned in ("auto", goal)}
    if not (goals := [goal for goal, path in paths.items() if is_file(path)]):
        return None
    goal = max(goals, key=lambda goal: paths[goal].stat().st_mtime_ns)
    with suppress(CorewiseError, KeyError, TypeError):
        record = read_json(paths[goal])
        settings, winner = CnnSettings(**CnnOverrides(**record["settings"]).checked()), model
        if record["int8"]:
            file = int8_path(record["int8"])
            winner = replace(model, path=file, digest=onnx_files.read(file)[1], is_quantized=True)
        if winner.digest == (record["int8"] or model.digest):
            return ConfiguredModel(winner, settings, goal)
    _log.warning(f"The {goal} tuning of {model.name} is damaged, or its INT8 file is gone. Tune it again.")
    return None


def _record_paths(model: OnnxModel) -> dict[str, Path]:
    """By goal. The key has the preprocessing, which INT8 was calibrated with, and all that affects speed."""
    machine = detect_topology()
    engines = [(engine, _version(engine)) for engine in installed_engines()]
    key = [model.digest, model.preprocessor, machine.cpu_name, len(machine.cpus), machine.threads, engines]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:32]
    return {goal: vision_folder() / f"{digest}-{goal}.json" for goal in GOALS}


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):  # another distribution may provide it
        return metadata.version(package)
    return None
