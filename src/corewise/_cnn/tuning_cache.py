"""The settings that tuning found, for one model on one machine, and their use in later runs."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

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


def check_tuned(tuned: object) -> str:
    return check.choice("tuned", tuned, ("auto", *GOALS, "off"))


def apply_tuning(
    model: OnnxModel, overrides: CnnOverrides, tuned: str = "auto"
) -> tuple[OnnxModel, CnnSettings, str | None]:
    """What to run and how, and the goal of the tuning that had a say. Wishes go before it."""
    given = overrides.checked()
    goals = _goals(model, check_tuned(tuned))
    if not goals or not (found := load_tuning(model, goals[0])):
        if tuned in GOALS:
            raise CorewiseError(
                f"{model.name} has not been tuned for {tuned} here. "
                f"Run `corewise vision bench --tune {tuned}`."
            )
        return model, resolve_settings(model, overrides), None
    winner, settings = found
    kept = settings._asdict()
    if overrides.precision not in (None, settings.precision):  # for which nothing was learned
        return model, resolve_settings(model, overrides), None
    if overrides.engine == "onnxruntime" and settings.precision == "bf16":
        del kept["precision"]
    if overrides.threads or overrides.instances:  # which share the cores
        del kept["threads"], kept["instances"]
    return winner, resolve_settings(winner, CnnOverrides(**kept | given)), goals[0]


def save_tuning(model: OnnxModel, goal: str, winner: OnnxModel, settings: CnnSettings) -> None:
    """`winner` is the model itself, or its INT8 form at `int8_path(winner.digest)`."""
    record = {
        "settings": settings._asdict(),
        "int8": winner.digest if winner.digest != model.digest else None,
    }
    path = _record_path(model, goal)
    try:
        with write_atomically(path) as file:
            file.write(json.dumps(record).encode())
    except OSError as error:
        raise CorewiseError(f"Cannot save the tuning in {path.parent}: {error.strerror}.") from None


def load_tuning(model: OnnxModel, goal: str) -> tuple[OnnxModel, CnnSettings] | None:
    if not is_file(path := _record_path(model, goal)):
        return None
    with suppress(CorewiseError, KeyError, TypeError):
        record = read_json(path)
        settings, winner = CnnSettings(**CnnOverrides(**record["settings"]).checked()), model
        if record["int8"]:
            file = int8_path(record["int8"])
            winner = replace(model, path=file, digest=onnx_files.read(file)[1], is_quantized=True)
        if winner.digest == (record["int8"] or model.digest):
            return winner, settings
    _log.warning(f"The {goal} tuning of {model.name} is damaged, or its INT8 file is gone. Tune it again.")
    return None


def int8_path(digest: str) -> Path:
    """Where a winning INT8 file lies. It is named by its own digest, so no later calibration replaces it."""
    return vision_folder() / f"{digest}-int8.onnx"


def _goals(model: OnnxModel, tuned: str) -> list[str]:
    """Those that may apply and have a record, the latest first."""
    paths = {goal: _record_path(model, goal) for goal in GOALS if tuned in ("auto", goal)}
    times = {goal: path.stat().st_mtime_ns for goal, path in paths.items() if is_file(path)}
    return sorted(times, key=times.__getitem__, reverse=True)


def _record_path(model: OnnxModel, goal: str) -> Path:
    """INT8 was calibrated and checked with one preprocessing. Speeds hold for these cores and engines."""
    machine = detect_topology()
    engines = [(engine, _version(engine)) for engine in installed_engines()]
    key = [model.digest, model.preprocessor, machine.cpu_name, len(machine.cpus), machine.threads, engines]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:32]
    return vision_folder() / f"{digest}-{goal}.json"


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):  # another distribution may provide it
        return metadata.version(package)
    return None
