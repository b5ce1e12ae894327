"""The arguments of `Classifier`, for every command that loads a CNN."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corewise._cli.flags import option
from corewise._files import check_output

if TYPE_CHECKING:
    from corewise._cnn.model import OnnxModel
    from corewise._cnn.settings import CnnOverrides, CnnSettings

_model, _engine = partial(option, "Model"), partial(option, "Engine")

ForceFlag = Annotated[bool, option("Output", None, "Replace the file if it exists.", "--force")]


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

    def check_output(self, path: Path, inputs: Iterable[Path], *, replace: bool) -> None:
        """Not even with `replace` is anything lost that the command reads."""

        def is_input(target: Path) -> bool:
            return any(_is_same(target, file) for file in (self.labels, self.preprocessor, *inputs) if file)

        check_output(path, replace=replace, source="the input", belongs=is_input)


def _is_same(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return False


@dataclass(frozen=True)
class CnnEngineFlags:
    tuned: Annotated[str, _engine("GOAL", "latency, throughput, off, or auto: the latest tuning.")] = "auto"
    engine: Annotated[str | None, _engine("NAME", "onnxruntime or openvino.")] = None
    precision: Annotated[str | None, _engine("NAME", "fp32, bf16, or int8 for a quantized model.")] = None
    threads: Annotated[int | None, _engine("N", "Of each instance. By default, all of its cores.")] = None
    instances: Annotated[int | None, _engine("N", "Copies that run at once, on cores of their own.")] = None
    batch: Annotated[int | None, _engine("N", "The most images that an instance runs at once.")] = None

    def check(self) -> "CnnOverrides":
        """No file is opened."""
        from corewise._cnn.settings import CnnOverrides
        from corewise._cnn.tuning_cache import check_tuned

        check_tuned(self.tuned)
        (
            wishes := CnnOverrides(self.engine, self.precision, self.threads, self.instances, self.batch)
        ).checked()
        return wishes

    def choose(self, model: "OnnxModel") -> "tuple[OnnxModel, CnnSettings, str | None]":
        from corewise._cnn.tuning_cache import apply_tuning

        return apply_tuning(model, self.check(), self.tuned)
