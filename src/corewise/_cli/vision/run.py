"""`corewise vision run`."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, option, with_flag_groups
from corewise._cli.vision.flags import CnnEngineFlags, CnnModelFlags, ForceFlag
from corewise._errors import CorewiseError
from corewise._files import unwritable
from corewise._runtime.atomic import write_atomically

if TYPE_CHECKING:
    from corewise._cnn.classifier import Result
    from corewise._cnn.model import Array, OnnxModel
    from corewise._cnn.settings import CnnSettings

SOME_FAILED = 1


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
    from corewise._cnn.batcher import DynamicBatcher
    from corewise._cnn.classifier import classify_stream
    from corewise._cnn.images import find_images

    check.integer("--top-k", top_k, 1)
    engine.check()
    files, opened = find_images(images), model.open()
    chosen, settings, goal = engine.choose(opened)
    if goal:
        terminal.note(f"Tuned for {goal}: {settings}")
    summary = {"settings": settings._asdict() | {"tuned": goal}} if as_json else None
    if output:
        model.check_output(output, [opened.path, *files], replace=force)
        _save_outputs(_run_whole(chosen, settings, files), output, summary)
        return
    chosen.check_classifies()
    with DynamicBatcher(chosen, settings) as pool:
        if _show_labels(classify_stream(pool, files, top_k), summary):
            raise typer.Exit(SOME_FAILED)


def _show_labels(results: "Iterable[Result]", summary: dict[str, Any] | None) -> int:
    """As JSON if there is a `summary` to go with them. Returns how many images failed."""
    records, failures = [], 0
    for result in results:
        if result.error:
            failures += 1
            is_named = str(result.file) in result.error
            terminal.note(f"error: {result.error}" if is_named else f"error: {result.file}: {result.error}")
        if summary:
            records.append(result._as_dict())
        elif not result.error:
            terminal.write(_as_text(result))
    if summary:
        terminal.write(terminal.json_line({"results": records, **summary}))
    return failures


def _as_text(result: "Result") -> str:
    lines = [str(result.file), *(f"  {score:.4f}  {label}" for label, score, _ in result.top)]
    return "".join(f"{' '.join(line.splitlines())}\n" for line in lines)


def _run_whole(model: "OnnxModel", settings: "CnnSettings", files: list[Path]) -> "dict[str, Array]":
    import numpy as np

    from corewise._cnn.engines import RawSession
    from corewise._cnn.images import read

    names = [port.name for port in model.inputs]
    arrays = [each for each in map(read, files[: len(names)]) if isinstance(each, np.ndarray)]
    if not len(files) == len(arrays) == len(names):
        raise CorewiseError(f"With --output, give a .npy file for each input, in order: {', '.join(names)}.")
    return RawSession(model, settings).run(dict(zip(names, arrays, strict=True)))


def _save_outputs(outputs: "dict[str, Array]", path: Path, summary: dict[str, Any] | None) -> None:
    import numpy as np

    try:
        with write_atomically(path.resolve()) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():  # np.savez would take some names for its own keywords
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise unwritable(path, error) from None
    shapes = {name: list(array.shape) for name, array in outputs.items()}
    if summary:
        terminal.write(terminal.json_line({"path": str(path), "outputs": shapes, **summary}))
    else:
        terminal.write_table([(name, str(shape)) for name, shape in shapes.items()])
