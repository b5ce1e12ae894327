"""`corewise vision run`, `quantize` and `serve`. Each checks its flags before it opens the model."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, option, with_flag_groups
from corewise._cli.serve import ServerFlags
from corewise._cli.vision.flags import CnnEngineFlags, CnnModelFlags
from corewise._errors import CorewiseError, format_bytes
from corewise._files import json_line
from corewise._stats import parse_duration

if TYPE_CHECKING:
    from corewise._cnn.classifier import Result
    from corewise._cnn.model import Array
    from corewise._measure.reports import Table
    from corewise._server.http import Access
    from corewise._server.http.listening import HttpServer

SOME_FAILED = 1
MAX_WINDOW_S = 10

_CAUSES = {"float_ops": "float", "conversions": "conversion", "layout_changes": "layout"}

ForceFlag = Annotated[bool, option("Output", None, "Replace the file if it exists.", "--force")]


@with_flag_groups
def run(
    *,
    model: CnnModelFlags,
    images: Annotated[
        list[str],
        typer.Argument(metavar="IMAGE...", help="Images, .npy arrays or folders.", show_default=False),
    ],
    top_k: Annotated[int, typer.Option("--top-k", "-k", metavar="N", help="How many labels to give.")] = 5,
    output: Annotated[
        Path | None,
        option("Output", "FILE", "Run on a .npy for each input, and save a .npz.", "--output", "-o"),
    ] = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    engine: CnnEngineFlags,
) -> None:
    """Give the likeliest labels of images, or any CNN's outputs for arrays."""
    from corewise._cnn.classifier import classify_files
    from corewise._cnn.engines import RawSession, read_inputs
    from corewise._cnn.images import find_images, write_npz

    check.integer("--top-k", top_k, 1)
    engine.check()
    files = find_images(images)
    opened = model.open_for_output(output, files, replace=force) if output else model.open()
    chosen, settings, goal = configured = engine.configure(opened)
    if goal:
        terminal.note(f"Tuned for {goal}: {settings}")
    summary = {"settings": configured.settings_dict()} if as_json else None
    if output:
        inputs = read_inputs(chosen, files)
        outputs = RawSession(chosen, settings).run(inputs)
        write_npz(outputs, output)
        _print_shapes(outputs, output, summary)
        return
    with closing(classify_files(chosen, settings, files, top_k)) as results:
        if _print_results(results, summary):
            raise typer.Exit(SOME_FAILED)


def _print_results(results: "Iterable[Result]", summary: dict[str, Any] | None) -> int:
    """Prints text, or JSON that includes `summary` if there is one. Returns how many images failed."""
    records, failures = [], 0
    for result in results:
        if result.error:
            failures += 1
            is_named = str(result.file) in result.error
            terminal.note(f"error: {result.error}" if is_named else f"error: {result.file}: {result.error}")
        if summary:
            records.append(result._as_dict())
        elif not result.error:
            terminal.write(_result_text(result))
    if summary:
        terminal.write(json_line({"results": records, **summary}))
    return failures


def _result_text(result: "Result") -> str:
    lines = [str(result.file), *(f"  {score:.4f}  {label}" for label, score, _ in result.top)]
    return "".join(f"{' '.join(line.splitlines())}\n" for line in lines)


def _print_shapes(outputs: "dict[str, Array]", path: Path, summary: dict[str, Any] | None) -> None:
    shapes = {name: list(array.shape) for name, array in outputs.items()}
    if summary:
        terminal.write(json_line({"path": str(path), "outputs": shapes, **summary}))
    else:
        terminal.write_table([(name, str(shape)) for name, shape in shapes.items()])


@with_flag_groups
def quantize(
    *,
    model: CnnModelFlags,
    calibration: Annotated[
        Path, option("Calibration", "FOLDER", "Images like those that it will see. Half are held out.")
    ],
    min_agreement: Annotated[
        float, option("Calibration", "SHARE", "How often top-1 must equal FP32's. By default 0.98.")
    ] = 0.98,
    output: Annotated[Path, option("Output", "FILE", "The ONNX file to write.", "--output", "-o")],
    force: ForceFlag = False,
    threads: Annotated[int | None, option("Engine", "N", "By default, one per physical core.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Quantize a classifier to INT8, keeping in float the layers that would cost too much accuracy."""
    from corewise._cnn import int8
    from corewise._cnn.images import find_calibration_images
    from corewise._cnn.settings import CnnOverrides

    check.number("--min-agreement", min_agreement, 0, 1)
    CnnOverrides(threads=threads).checked()
    images = find_calibration_images(calibration)
    opened = model.open_for_output(output, images, replace=force)
    result = int8.quantize(opened, images, output.resolve(), min_agreement=min_agreement, threads=threads)
    report = int8.quantization_report(result, output, threads)
    terminal.write(json_line(report) if as_json else _report_text(report, len(result.kinds)))


def _report_text(report: dict[str, Any], layers: int) -> str:
    from corewise._measure.reports import Column, Table

    (low, high), kept = report["agreement_interval"], report["float_layers"]
    parts = [
        f"Wrote {report['path']}: {format_bytes(report['bytes'])}, {layers - len(kept)} of {layers} layers "
        f"in INT8, calibrated on {report['calibration_images']:,} images.\n"
        f"Top-1 equals FP32's on {report['agreement']:.1%} of {report['held_out_images']:,} held-out images "
        f"(95% interval: {low:.1%} to {high:.1%}).\n"
    ]
    if kept:
        title = f"Kept in float, worst first. With none kept, it was {report['unguarded_agreement']:.1%}"
        columns = [Column(name, is_number=False) for name in ("Kind", "Layer")]
        parts.append(Table(title, columns, [(each["kind"], each["name"]) for each in kept]).as_text())
    parts += [_non_int8_table(engine, found).as_text() for engine, found in report["engines"].items()]
    return "\n".join(parts)


def _non_int8_table(engine: str, found: dict[str, Any]) -> "Table":
    from corewise._measure.reports import Column, Table

    ops = sorted(
        ((op["share"], cause, op["op"], op["name"]) for key, cause in _CAUSES.items() for op in found[key])
    )
    title = f"{engine} spends {sum(op[0] for op in ops):.1%} of its time outside INT8"
    columns = [Column("Time"), *(Column(name, is_number=False) for name in ("Cause", "Op", "Name"))]
    return Table(title, columns, [(f"{share:.1%}", *rest) for share, *rest in reversed(ops)])


@with_flag_groups
def serve(
    *,
    model: CnnModelFlags,
    server: ServerFlags,
    engine: CnnEngineFlags,
    window: Annotated[
        str, option("Engine", "TIME", "How long an image waits for its batch to fill. By default 2ms.")
    ] = "2ms",
) -> None:
    """Classify uploaded images over HTTP, in batches."""
    engine.check()
    window_s = _parse_window(window)

    def start(name: str, access: "Access") -> AbstractContextManager["HttpServer"]:
        from corewise._server.cnn.app import open_server

        return open_server(
            engine.configure(model.open()),
            name,
            access,
            is_batch_given=engine.batch is not None,
            window_s=window_s,
            max_queue=server.max_queue,
            log=terminal.note,
        )

    server.run(model.model, start)


def _parse_window(text: str) -> float:
    if re.fullmatch(r"0+(\.0*)?\s*(us|µs|ms|s|min)?", text.strip().lower()):
        return 0.0
    with suppress(CorewiseError):
        if (seconds := parse_duration("--window", text)) <= MAX_WINDOW_S:
            return seconds
    raise check.invalid("--window", text, f"0, or a time of up to {MAX_WINDOW_S}s with its unit, such as 2ms")
