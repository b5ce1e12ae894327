"""`corewise vision run`."""

import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise import _checks as check
from corewise._cache import write_atomically
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, with_flag_groups
from corewise._cli.vision.flags import EngineFlags, ModelFlags
from corewise._errors import CorewiseError

if TYPE_CHECKING:
    from corewise._vision.classifier import Classifier, Result

SOME_FAILED = 1


@with_flag_groups
def run(
    *,
    model: ModelFlags,
    images: Annotated[
        list[str],
        typer.Argument(metavar="IMAGE...", help="Images, .npy arrays or folders.", show_default=False),
    ],
    top_k: Annotated[int, typer.Option("--top-k", "-k", metavar="N", help="How many labels to give.")] = 5,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Run on one .npy for each input, and save a .npz."
        ),
    ] = None,
    as_json: JsonFlag = False,
    engine: EngineFlags,
) -> None:
    """Give the likeliest labels of images, or any CNN's outputs for arrays."""
    from corewise._vision.classifier import Classifier
    from corewise._vision.images import find_images

    check.integer("--top-k", top_k, 1)
    if output and output.exists():
        raise CorewiseError(f"{output} exists already. Choose another name.")
    files = find_images(images)
    with Classifier(**asdict(model), **asdict(engine)) as classifier:
        if goal := classifier.settings["tuned"]:
            terminal.note(f"Tuned for {goal}: {classifier._settings}")
        if output:
            _save_outputs(classifier, files, output, as_json=as_json)
        elif _show_labels(classifier, files, top_k, as_json=as_json):
            raise typer.Exit(SOME_FAILED)


def _show_labels(classifier: "Classifier", files: list[Path], top_k: int, *, as_json: bool) -> int:
    """Returns how many images failed."""
    records, failures = [], 0
    for result in classifier.classify_all(files, top_k=top_k):
        if result.error:
            failures += 1
            terminal.note(f"error: {result.error}")
        if as_json:
            records.append(result._record())
        elif not result.error:
            terminal.write(_as_text(result))
    if as_json:
        terminal.write(terminal.json_line({"results": records, "settings": classifier.settings}))
    return failures


def _as_text(result: "Result") -> str:
    lines = [str(result.file), *(f"  {score:.4f}  {label}" for label, score, _ in result.top)]
    return "".join(f"{' '.join(line.splitlines())}\n" for line in lines)


def _save_outputs(classifier: "Classifier", files: list[Path], path: Path, *, as_json: bool) -> None:
    import numpy as np

    from corewise._vision.images import read

    names, arrays = [port.name for port in classifier._model.inputs], [read(file) for file in files]
    if len(arrays) != len(names) or not all(isinstance(array, np.ndarray) for array in arrays):
        raise CorewiseError(
            f"With --output, give one .npy file for each input, in order: {', '.join(names)}."
        )
    outputs = classifier.run(dict(zip(names, map(np.asarray, arrays), strict=True)))
    try:
        with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():  # np.savez would take some names for its own keywords
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise CorewiseError(f"Cannot write {path}: {error.strerror}.") from None
    shapes: dict[str, Any] = {name: list(array.shape) for name, array in outputs.items()}
    if as_json:
        terminal.write(
            terminal.json_line({"path": str(path), "outputs": shapes, "settings": classifier.settings})
        )
    else:
        terminal.write_table([(name, str(shape)) for name, shape in shapes.items()])
