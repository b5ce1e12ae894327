"""Imports ONNX Runtime and OpenVINO with their telemetry off. Both would send an event on a plain import."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from corewise._errors import CorewiseError

ENGINES = ("onnxruntime", "openvino")


def installed_engines() -> list[str]:
    """OpenVINO has no wheels for some platforms."""
    return [engine for engine in ENGINES if find_spec(engine)]


@cache
def onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the call below would come after its first event
    module = import_module("onnxruntime")
    module.disable_telemetry_events()  # Windows' own tracing does not read the variable
    return module


@cache
def openvino() -> Any:
    """Hides `openvino_telemetry` during the import, so that OpenVINO falls back on its no-op stub."""
    if not find_spec("openvino"):
        raise CorewiseError("OpenVINO is not installed. Run `pip install openvino`, or use onnxruntime.")
    telemetry = sys.modules.get("openvino_telemetry")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules["openvino_telemetry"]
        if telemetry:
            sys.modules["openvino_telemetry"] = telemetry


@cache
def openvino_core() -> Any:
    core = openvino().Core()
    core.set_property({"ENABLE_MMAP": False})  # mapped weights would change if their file were overwritten
    return core
