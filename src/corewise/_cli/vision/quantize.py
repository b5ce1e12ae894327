"""`corewise vision quantize`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, option, with_flag_groups
from corewise._cli.vision.flags import CnnModelFlags, ForceFlag
from corewise._errors import CorewiseError, format_bytes

if TYPE_CHECKING:
    from corewise._cnn.int8 import Int8Result
    from corewise._measure.reports import Table

_CAUSES = {"float_ops": "float", "conversions": "conversion", "layout_changes": "layout"}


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
    from corewise._cnn.images import find_images
    from corewise._cnn.settings import CnnOverrides

    check.number("--min-agreement", min_agreement, 0, 1)
    CnnOverrides(threads=threads).checked()
    if not os.path.isdir(calibration):  # noqa: PTH112  (pathlib's raises on a long name)
        raise CorewiseError(f"There is no folder {calibration}. --calibration names one that holds images.")
    images, opened = find_images([calibration]), model.open()
    model.check_output(output, [opened.path, *images], replace=force)
    outcome = int8.quantize(opened, images, output.resolve(), min_agreement=min_agreement, threads=threads)
    record = _record(output, outcome, threads)
    terminal.write(terminal.json_line(record) if as_json else _as_text(record, len(outcome.kinds)))


def _record(path: Path, outcome: "Int8Result", threads: int | None) -> dict[str, Any]:
    from corewise._cnn.int8.accuracy import wilson_interval
    from corewise._cnn.loading import open_onnx_model
    from corewise._cnn.profile import non_int8_ops, profile
    from corewise._cnn.settings import CnnOverrides, resolve_settings

    model = open_onnx_model(path)
    return {
        "path": str(path),
        "bytes": path.stat().st_size,
        "calibration_images": outcome.calibration_images,
        "held_out_images": len(outcome.held_out),
        "agreement": outcome.agreement,
        "agreement_interval": wilson_interval(outcome.agreement, len(outcome.held_out)),
        "unguarded_agreement": outcome.unguarded_agreement,
        "float_layers": [{"name": name, "kind": outcome.kinds[name]} for name in outcome.float_layers],
        "engines": {
            engine: {
                "agreement": share,
                **non_int8_ops(profile(model, resolve_settings(model, CnnOverrides(engine, None, threads)))),
            }
            for engine, share in outcome.agreements.items()
        },
    }


def _as_text(record: dict[str, Any], layers: int) -> str:
    from corewise._measure.reports import Column, Table

    (low, high), kept = record["agreement_interval"], record["float_layers"]
    parts = [
        f"Wrote {record['path']}: {format_bytes(record['bytes'])}, {layers - len(kept)} of {layers} layers "
        f"in INT8, calibrated on {record['calibration_images']:,} images.\n"
        f"Top-1 equals FP32's on {record['agreement']:.1%} of {record['held_out_images']:,} held-out images "
        f"(95% interval: {low:.1%} to {high:.1%}).\n"
    ]
    if kept:
        title = f"Kept in float, worst first. With none kept, it was {record['unguarded_agreement']:.1%}"
        columns = [Column(name, is_number=False) for name in ("Kind", "Layer")]
        parts.append(Table(title, columns, [(each["kind"], each["name"]) for each in kept]).as_text())
    parts += [_leftovers_table(engine, found).as_text() for engine, found in record["engines"].items()]
    return "\n".join(parts)


def _leftovers_table(engine: str, found: dict[str, Any]) -> "Table":
    from corewise._measure.reports import Column, Table

    ops = sorted(
        ((op["share"], cause, op["op"], op["name"]) for key, cause in _CAUSES.items() for op in found[key])
    )
    title = f"{engine} spends {sum(op[0] for op in ops):.1%} of its time outside INT8"
    columns = [Column("Time"), *(Column(name, is_number=False) for name in ("Cause", "Op", "Name"))]
    return Table(title, columns, [(f"{share:.1%}", *rest) for share, *rest in reversed(ops)])
