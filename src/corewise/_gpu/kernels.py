"""Each kernel's launch: its WGSL for one layer's constants, its buffers, and its grid of workgroups.

The sources in `wgsl/` are Jinja templates. As in the CPU's kernels, loops and branches of the template act at
compile time. A variable that a source declares without a binding takes the buffer of the same name, and is
left out if that is None. Kernels clear their own workgroup memory, since Mesa's software driver does not.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray

from corewise._gpu.device import Gpu
from corewise._gpu.protocol import Access, BufferId, Dispatch, Job
from corewise._kernels import (
    WIDTH_MULTIPLE,
    AttentionParams,
    Epilogue,
    Heads,
    NormSpec,
    UnaryOps,
    rotation_block,
)
from corewise._kernels.elementwise import ERFC_POLYNOMIAL, ERFC_RATE
from corewise._kernels.formats import TINY, planes
from corewise._kernels.formats.two_level import OFFSET_BASE
from corewise._runtime.jit import vectors
from corewise._runtime.memory import round_up

SEGMENT_KEYS = 256
MOST_TILE_TOKENS = 16
TILE_TOKENS = (1, 4, MOST_TILE_TOKENS)
"""Each has a matmul kernel of its own."""

_DECLARATION = re.compile(r"^var<(uniform|storage|storage, read_write)> (\w+):.*$", re.MULTILINE)
_ACCESS: dict[str, Access] = {
    "uniform": "uniform",
    "storage": "read-only-storage",
    "storage, read_write": "storage",
}


class Buffer(NamedTuple):
    """Unlike its id, which may be 0, it is always true in a template."""

    id: BufferId


class Columns(NamedTuple):
    """`f32[token, stride]` from column `start` on."""

    buffer: Buffer
    stride: int
    start: int = 0


class NormBuffers(NamedTuple):
    spec: NormSpec = NormSpec()
    weight: Buffer | None = None
    bias: Buffer | None = None


class QuantizedRows(NamedTuple):
    """A matmul's input."""

    codes: Buffer
    """`i8[token, padded width]`, with tokens padded to `MOST_TILE_TOKENS`."""
    scales: Buffer
    rotated: Buffer
    """`f32[token, padded width]`, a workspace."""


class MatrixBuffers(NamedTuple):
    """Whole blocks of a matrix's rows, in `int8` or a two-level format."""

    bits: int
    panels: int
    width: int
    outputs: int
    codes: Buffer
    scales: Buffer
    grids: Buffer | None = None
    bias: Buffer | None = None


class Tiling(NamedTuple):
    """A matmul's workgroup."""

    tokens: int
    panels: int
    threads: int

    @classmethod
    def of(cls, tokens: int, epilogue: Epilogue) -> "Tiling":
        """Few tokens need many workgroups to keep memory busy. Many need wide ones, to share their inputs."""
        height = next((each for each in TILE_TOKENS if tokens <= each), MOST_TILE_TOKENS)
        return cls(height, 4 if height == MOST_TILE_TOKENS else epilogue.panels, 128)


class AttentionBuffers(NamedTuple):
    """One layer's weights and cache, and what it reads of a step. The WGSL gives their shapes."""

    heads: Heads
    params: AttentionParams
    page_bytes: int
    cache: Buffer
    places: Buffer
    block_table: Buffer
    rope_pairs: int = 0
    rope_stages: int = 1
    angles: Buffer | None = None
    temperatures: Buffer | None = None
    query_norm: Buffer | None = None
    key_norm: Buffer | None = None
    slopes: Buffer | None = None
    sinks: Buffer | None = None
    key_bias: Buffer | None = None
    bias_pages: Buffer | None = None
    page_angles: Buffer | None = None


class AttentionWorkspace(NamedTuple):
    queries: Buffer
    query_scales: Buffer
    float_queries: Buffer
    states: Buffer
    running: Buffer
    state_floats: int
    """The size of `states`."""


def softmax_state_floats(heads: Heads) -> int:
    """Of one token, for one segment."""
    return heads.num_heads * (17 + heads.padded_dim)


class Kernels:
    """A launch has workgroups for `tokens` tokens, and those beyond a job's `batch_size` return at once."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._batch = self.allocate(8)
        self._segments = cache(lambda *span: self.upload(np.array(span, np.uint32)))
        self.has_fma = True
        """Whether WGSL's `fma` rounds once here, as it does on GPUs but not on Mesa's software driver."""
        self.has_fma = self._fma_rounds_once()

    def allocate(self, size: int) -> Buffer:
        return Buffer(self.gpu.allocate(size))

    def upload(self, array: NDArray[Any]) -> Buffer:
        return Buffer(self.gpu.upload(array))

    def batch_size(self, tokens: int) -> tuple[BufferId, NDArray[Any]]:
        """The write with which every job begins."""
        return self._batch.id, np.array([tokens, 0], np.uint32)

    def elementwise(
        self,
        tokens: int,
        out: Columns,
        x: Columns,
        width: int,
        norm: NormBuffers = NormBuffers(),
        unary_ops: UnaryOps = (),
        residual: Buffer | None = None,
        *,
        multiplies: bool = False,
        norm_width: int | None = None,
        shares_weight: bool = True,
    ) -> Iterator[Dispatch]:
        """As the CPU's `elementwise`. `residual` is laid out as `out`."""
        head_dim = norm_width or width
        yield self._launch(
            "elementwise",
            (width // head_dim, tokens),
            **_row_constants(head_dim, norm.spec),
            x=x.buffer,
            x_stride=x.stride,
            x_start=x.start,
            out=out.buffer,
            out_stride=out.stride,
            out_start=out.start,
            weight=norm.weight,
            bias=norm.bias,
            shares_weight=shares_weight,
            unary_ops=unary_ops,
            residual=residual,
            multiplies=multiplies,
        )

    def quantize(
        self, tokens: int, out: QuantizedRows, x: Buffer, width: int, norm: NormBuffers, channels: Buffer
    ) -> Iterator[Dispatch]:
        padded_width = round_up(width, WIDTH_MULTIPLE)
        yield self._launch(
            "quantize",
            (tokens,),
            **_row_constants(width, norm.spec, rotation_block(padded_width)),
            **out._asdict(),
            x=x,
            weight=norm.weight,
            bias=norm.bias,
            channels=channels,
            padded_width=padded_width,
        )

    def matmul(
        self,
        tokens: int,
        out: Columns,
        x: QuantizedRows,
        matrix: MatrixBuffers,
        epilogue: Epilogue = Epilogue(),
        residual: Buffer | None = None,
    ) -> Iterator[Dispatch]:
        """An epilogue that `multiplies` does so by what `out` holds."""
        tiling = Tiling.of(tokens, epilogue)
        yield self._launch(
            "matmul",
            (-(-tokens // tiling.tokens), matrix.panels // tiling.panels),
            **{
                name: getattr(matrix, name)
                for name in ("bits", "outputs", "codes", "scales", "grids", "bias")
            },
            x=x.codes,
            x_scales=x.scales,
            groups=-(-matrix.width // WIDTH_MULTIPLE),
            out=out.buffer,
            out_stride=out.stride,
            out_start=out.start,
            tiling=tiling,
            epilogue=epilogue,
            residual=residual,
            steps=tuple(tuple(planes.fields(step, matrix.bits)) for step in range(8)),
        )

    def attention(
        self,
        tokens: int,
        segments: int,
        out: Buffer,
        qkv: Buffer,
        layer: AttentionBuffers,
        workspace: AttentionWorkspace,
    ) -> Iterator[Dispatch]:
        """Writes the step's keys and values, and attends. No token may see more than so many `segments`."""
        heads, params, given = layer.heads, layer.params, layer._asdict() | workspace._asdict()
        given["float_queries"] = layer.bias_pages and workspace.float_queries
        del given["state_floats"]
        weighted = {"query": layer.query_norm, "key": layer.key_norm, "value": None}
        yield self._launch(
            "encode_heads",
            (heads.num_heads + 2 * heads.num_kv_heads, tokens),
            **_row_constants(heads.head_dim, NormSpec(params.norm_eps), rotation_block(heads.padded_dim)),
            **given,
            x=qkv,
            normed=tuple(
                kind for kind, weight in weighted.items() if weight or kind in params.weightless_norms
            ),
        )
        slices = -(-heads.group // min(8, max(1, 1024 // heads.padded_dim)))
        at_once = min(segments, workspace.state_floats // (tokens * softmax_state_floats(heads)))
        for first in range(0, segments, at_once):
            given["segments"] = self._segments(first, at_once)
            grid = at_once, heads.num_kv_heads * slices, tokens
            yield self._launch("attention", grid, **given, rows=-(-heads.group // slices))
            threads = min(256, round_up(16 + heads.padded_dim, 32))
            yield self._launch("merge_segments", (heads.num_heads, tokens), **given, out=out, threads=threads)

    def copy_pages(self, cache: Buffer, page_bytes: int, copies: Buffer) -> Iterator[Dispatch]:
        yield self._launch(
            "copy_pages", (-(-page_bytes // 4096),), cache=cache, page_bytes=page_bytes, copies=copies
        )

    def _launch(self, name: str, workgroups: tuple[int, ...], /, **values: Any) -> Dispatch:
        values |= {"batch": self._batch, "has_fma": self.has_fma}
        constants = tuple((key, True if isinstance(each, Buffer) else each) for key, each in values.items())
        source, variables = _specialized(name, constants)
        return Dispatch(
            name, source, tuple((values[key].id, access) for key, access in variables), workgroups
        )

    def _fma_rounds_once(self) -> bool:
        numbers = self.upload(np.array([1 + 2**-12, 1 + 2**-12, -1], np.float32))
        program = self.gpu.compile([self._launch("probe_fma", (1,), numbers=numbers)])
        (result,) = self.gpu.run([Job([self.batch_size(1)], program, numbers.id, 4)])
        return bool(result.view(np.float32)[0] == 2**-11 + 2**-24)


def _row_constants(width: int, norm_spec: NormSpec, block: int | None = None) -> Mapping[str, Any]:
    """For `rows.wgsl`."""
    tile_floats = min(4096, round_up(width, 128))
    threads = 64 if tile_floats <= 512 else 256
    return {
        "width": width,
        "tile_floats": tile_floats,
        "threads": threads,
        "norm_spec": norm_spec,
        "block": block,
    }


@cache
def _specialized(name: str, constants: tuple[tuple[str, Any], ...]) -> tuple[str, list[tuple[str, Access]]]:
    """A kernel's WGSL, and the variables that it binds, in order."""
    values = dict(constants)
    variables: list[tuple[str, Access]] = []

    def bound(declaration: re.Match[str]) -> str:
        if not values[declaration[2]]:
            return ""
        variables.append((declaration[2], _ACCESS[declaration[1]]))
        return f"@group(0) @binding({len(variables) - 1}) {declaration[0]}"

    parts = (_templates().get_template(f"{each}.wgsl").render(values) for each in ("floats", name))
    return _DECLARATION.sub(bound, "\n".join(parts)), variables


def _literal(value: object) -> object:
    """A float as WGSL spells exactly the nearest `f32`."""
    return f"{float(np.float32(value)).hex()}f" if isinstance(value, float) else value


def _horner(x: str, coefficients: Sequence[float]) -> object:
    """The constant term comes first."""
    return reduce(lambda total, each: f"mad({total}, {x}, {each})", map(_literal, reversed(coefficients)))


def _lane_sum(lanes: str, first: int = 0, step: int = 1) -> str:
    """Of sixteen floats, in the order of `jit.reduce_sum`."""
    if step == 16:
        return f"{lanes}[{first}]"
    return f"add({_lane_sum(lanes, first, 2 * step)}, {_lane_sum(lanes, first + step, 2 * step)})"


def _unary(unary_ops: UnaryOps, x: str) -> str:
    for name, number in unary_ops:
        numbers = [] if number is None else [number, 1 / number] if name == "soft_cap" else [number]
        x = f"{name}({', '.join([x, *(str(_literal(float(each))) for each in numbers)])})"
    return x


@jinja2.pass_context
def _strided(context: jinja2.runtime.Context, count: int) -> list[str]:
    """A thread's share of so many items, unrolled so that their loads overlap. The last may be too great."""
    return [f"(thread + {first}u)" for first in range(0, count, context["threads"])]


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "wgsl"),
        line_statement_prefix="%",
        undefined=jinja2.StrictUndefined,
        finalize=_literal,
        keep_trailing_newline=True,
    )
    environment.globals |= {"horner": _horner, "lane_sum": _lane_sum, "unary": _unary, "strided": _strided}
    environment.globals |= {"PI": math.pi, "TINY": TINY, "OFFSET_BASE": OFFSET_BASE}
    environment.globals |= {"ERFC_RATE": ERFC_RATE, "ERFC_POLYNOMIAL": ERFC_POLYNOMIAL}
    environment.globals |= {
        name: getattr(vectors, name)
        for name in ("LOG2_E", "LN2_HIGH", "LN2_LOW", "EXP_SERIES", "ROUGH_EXP_SERIES")
    }
    return environment
