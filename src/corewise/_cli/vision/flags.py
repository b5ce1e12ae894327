"""The flag groups that the `vision` commands share. They mirror the arguments of `Classifier`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corewise._cli.flags import option

if TYPE_CHECKING:
    from corewise._cnn.model import OnnxModel
    from corewise._cnn.settings import CnnOverrides
    from corewise._cnn.tuning_cache import ConfiguredModel

_model, _engine = partial(option, "Model"), partial(option, "Engine")


@dataclass(frozen=True)
class CnnModelFlags:
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An ONNX file, a hub id or a folder.", show_default=False)
    ]
    revision: Annotated[str | None, _model("REF", "A branch, tag or commit on the hub.")] = None
    labels: Annotated[Path | None, _model("FILE", "The classes' names: one a line, or JSON.")] = None
    preprocessor: Annotated[Path | None, _model("FILE", "A preprocessor_config.json.")] = None

    def open(self) -> "OnnxModel":
        from corewise._cnn.loading import open_onnx_model

        return open_onnx_model(**asdict(self))

    def open_for_output(self, output: Path, inputs: Sequence[Path], *, replace: bool) -> "OnnxModel":
        """Checks `output` first, since opening may download and export the model."""
        from corewise._cnn.loading import check_output_path

        check_output_path(output, [self.model, self.labels, self.preprocessor, *inputs], replace=replace)
        model = self.open()
        check_output_path(output, [model.path], replace=replace)  # a cached export has a path of its own
        return model


@dataclass(frozen=True)
class CnnEngineFlags:
    tuned: Annotated[str, _engine("GOAL", "latency, throughput, off, or auto: the latest tuning.")] = "auto"
    engine: Annotated[str | None, _engine("NAME", "onnxruntime or openvino.")] = None
    precision: Annotated[str | None, _engine("NAME", "fp32, bf16, or int8 for a quantized model.")] = None
    threads: Annotated[int | None, _engine("N", "Of each instance. By default, all of its cores.")] = None
    instances: Annotated[int | None, _engine("N", "Copies that run at once, on cores of their own.")] = None
    batch: Annotated[int | None, _engine("N", "The most images that an instance runs at once.")] = None

    def check(self) -> "CnnOverrides":
        """Validates the flags without opening a file."""
        from corewise._cnn.settings import CnnOverrides
        from corewise._cnn.tuning_cache import check_tuned

        check_tuned(self.tuned)
        overrides = CnnOverrides(self.engine, self.precision, self.threads, self.instances, self.batch)
        overrides.checked()
        return overrides

    def configure(self, model: "OnnxModel") -> "ConfiguredModel":
        from corewise._cnn.tuning_cache import apply_tuning

        return apply_tuning(model, self.check(), self.tuned)
