"""The arguments of `LLM`, for every command that loads a model."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise._cli.flags import option
from corewise._ranks.launcher import joined_size

if TYPE_CHECKING:
    from corewise._api import LLM
    from corewise._api.settings import EngineConfig

_model, _engine = partial(option, "Model"), partial(option, "Engine")
_WEIGHTS = "auto (the default), int4, int8, bf16, fp32, int4-rtn-g32, int4-rtn-g128, mxfp4, mxfp8 or mxint8."


@dataclass(frozen=True)
class ModelFlags:
    """A flag that was not given is None, so that the defaults live in `LLM` alone."""

    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub id, a folder, a GGUF file or a corewise file.", show_default=False
        ),
    ]
    weights: Annotated[str | None, _model("FORMAT", _WEIGHTS)] = None
    kv: Annotated[str | None, _model("FORMAT", "int8 (the default), fp16, bf16 or fp32.")] = None
    max_context: Annotated[int | None, _model("N", "The most tokens of a prompt with its answer.")] = None
    revision: Annotated[str | None, _model("REF", "A branch, tag or commit on the hub.")] = None
    template: Annotated[str | None, _model("NAME|FILE", "instruction, story or a Jinja file.")] = None
    threads: Annotated[int | None, _engine("N", "By default, one per physical core.")] = None
    cores: Annotated[str | None, _engine("LIST", "CPUs, such as 0-15,32. By default, one socket's.")] = None
    numa: Annotated[str | None, _engine("NODES", "Such as 0,2; or auto (the default), interleave, off.")] = (
        None
    )
    ranks: Annotated[int | None, _engine("N", "Divide the model between N processes, over MPI.")] = None
    nodes: Annotated[str | None, _engine("HOSTS", "Their machines, this one first: a,b or a:2,b:2.")] = None
    draft: Annotated[str | None, _engine("MODEL", "A smaller model that proposes tokens.")] = None
    speculate: Annotated[str | None, _engine("auto|off|N", "How many tokens to propose a step.")] = None
    prefix_cache: Annotated[
        bool | None,
        _model(None, "Reuse earlier prompts' KV; on by default.", "--prefix-cache/--no-prefix-cache"),
    ] = None
    max_batch_tokens: Annotated[int | None, _engine("N", "The most tokens in one step.")] = None
    max_batch_sequences: Annotated[int | None, _engine("N", "The most sequences in one step.")] = None
    batching: Annotated[str | None, _engine("POLICY", "continuous (the default) or static.")] = None
    batch_window_ms: Annotated[float | None, _engine("MS", "How long to wait for a batch to fill.")] = None
    kv_memory: Annotated[str | None, _engine("SIZE", "Memory for the KV cache, such as 4GiB.")] = None

    def check(self) -> "EngineConfig":
        """What `LLM` would make of these flags. No file is opened."""
        from corewise._api.arguments import settings_of

        return settings_of(self._arguments())

    def load(self) -> "LLM":
        from corewise._api import LLM

        return LLM(**self._arguments())

    def _arguments(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.speculate and self.speculate.isdecimal() and len(self.speculate) < 10:
            given["speculate"] = int(self.speculate)
        if self.ranks is None and self.nodes is None and (size := joined_size()):
            given["ranks"] = size
        return given
