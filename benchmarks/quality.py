"""KL divergence from the unquantized model: `python -m benchmarks.quality TEXT...`.

It is `corewise eval --text TEXT --limit 8`, but keeps the reference's logits and the results between runs,
and also makes and runs llama.cpp's files.
"""

import argparse
import hashlib
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.baseline import HOME, THREADS, gguf, run, tool
from benchmarks.report import SMOL
from corewise._engine.api.loading import ModelSource
from corewise._engine.api.model import LoadedModel
from corewise._engine.config import EngineConfig
from corewise._measure.evaluate.perplexity import (
    Chunks,
    ReferenceLogits,
    cut_chunks,
    measure,
    record_reference,
    scored_positions,
)

Result = tuple[str, Path, float, float | None, int]
"""A name, the text, the KL divergence and its standard error, and bytes."""


def _load(model: str, weights: str, kv: str, options: argparse.Namespace) -> LoadedModel:
    shared = {"threads": options.threads, "max_context": options.context, "speculate": "off"}
    return LoadedModel(EngineConfig(model, weights=weights, kv=kv, **shared))


def reference(model: ModelSource, chunks: Chunks, options: argparse.Namespace) -> ReferenceLogits:
    stem = HOME / "logits" / hashlib.sha256(repr((options.model, chunks)).encode()).hexdigest()[:16]
    logits, losses = stem.with_suffix(".logits.npy"), stem.with_suffix(".losses.npy")
    if not losses.exists():
        stem.parent.mkdir(parents=True, exist_ok=True)
        shape = len(chunks) * len(scored_positions(options.context)), model.graph.vocab_size
        rows = np.lib.format.open_memmap(logits, "w+", np.float32, shape)
        with _load(options.model, "fp32", "fp32", options) as loaded:
            np.save(losses, record_reference(loaded, chunks, rows, "Running the reference").losses)
    return ReferenceLogits(np.load(logits, mmap_mode="r"), np.load(losses))


def ours(options: argparse.Namespace) -> Iterator[Result]:
    model, texts = ModelSource.open(options.model), {}
    for path in options.texts:
        chunks = cut_chunks(
            model.tokenizer, path.read_text("utf-8"), path.name, options.context, options.limit
        )
        texts[path] = chunks, reference(model, chunks, options)
    runs = {setting: (options.model, *setting.split("/")) for setting in options.ours}
    runs |= {Path(file).name: (file, "auto", "int8") for file in options.files}
    for format in options.gguf:
        runs[f"our {format}"] = str(gguf(options.model, format, options.imatrix)), "auto", "fp16"
    for name, run_with in runs.items():
        with _load(*run_with, options) as loaded:
            size = Path(run_with[0]).stat().st_size if name.startswith("our ") else loaded.weight_bytes
            for path, (chunks, exact) in texts.items():
                yield name, path, *measure(loaded, chunks, exact, name).kl, size


def llama(text: Path, options: argparse.Namespace) -> Iterator[Result]:
    """Against llama.cpp's own run of the BF16 weights."""
    with tempfile.TemporaryDirectory() as folder:
        command = [tool("llama-perplexity"), "-f", text, "-c", options.context, "--chunks", options.limit]
        command += ["-t", options.threads, "--kl-divergence-base", Path(folder, "base")]
        run(*command, "-m", gguf(options.model, "BF16"))
        for format in options.llama:
            file = gguf(options.model, format, options.imatrix)
            found = re.search(r"Mean\s+KLD:\s+([\d.]+)", run(*command, "-m", file, "--kl-divergence"))
            yield format, text, float(found.group(1)), None, file.stat().st_size


def keep(result: Result, options: argparse.Namespace) -> None:
    name, text, kl, error, size = result
    print(
        f"{name:<20} {text.name:<16} KL {kl:.5f} ± {error or np.nan:.5f} in {size / 1e6:,.1f} MB", flush=True
    )
    stem, results = f"kl-{Path(options.model).name}-{text.stem}-{options.limit}x{options.context}", {}
    with suppress(FileNotFoundError):
        results = report.load(stem)
    report.save(stem, results | {name: (kl, error, size)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="such as WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default=SMOL["1.7B"])
    parser.add_argument("--ours", nargs="*", default=["int4/int8", "int8/int8"], metavar="WEIGHTS/KV")
    parser.add_argument("--files", nargs="*", default=[], help="made from the model by corewise quantize")
    parser.add_argument("--llama", nargs="*", default=[], metavar="FORMAT", help="Q4_0, Q4_K_M+imatrix...")
    parser.add_argument("--gguf", nargs="*", default=[], metavar="FORMAT", help="run its files ourselves")
    parser.add_argument("--imatrix", type=Path, metavar="TEXT", help="to make an importance matrix from")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--limit", type=int, default=8, help="chunks")
    parser.add_argument("--threads", type=int, default=THREADS)
    options = parser.parse_args()
    sources = [ours(options)] if options.ours or options.files or options.gguf else []
    for source in sources + [llama(text, options) for text in options.texts if options.llama]:
        for result in source:
            keep(result, options)


if __name__ == "__main__":
    main()
