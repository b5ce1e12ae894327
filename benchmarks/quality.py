"""KL divergence from the unquantized model: `python -m benchmarks.quality TEXT`.

The first 8 × 512 tokens of the text are run as eight sequences, and the second half of each is scored, as
llama-perplexity does.
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks import report
from benchmarks.baseline import THREADS, gguf, run, tool
from benchmarks.report import SMOL
from corewise import LLM
from corewise._api.assembly import Model

_CHUNKS, _LENGTH = 8, 512


def log_probabilities(
    model: str, tokens: list[int], weights: str, kv: str
) -> tuple[NDArray[np.float32], int]:
    with LLM(model, weights=weights, kv=kv) as llm:
        chunks = (tokens[start : start + _LENGTH] for start in range(0, _CHUNKS * _LENGTH, _LENGTH))
        logits = np.concatenate([llm.logits(chunk)[_LENGTH // 2 : -1] for chunk in chunks])
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64)), llm.weight_bytes


def ours(model: str, text: Path, settings: list[str], formats: list[str]) -> dict[str, tuple[float, int]]:
    tokens = Model.open(model).tokenizer.encode(text.read_text("utf-8")[:100_000], add_special_tokens=False)
    if len(tokens) < _CHUNKS * _LENGTH:
        raise SystemExit(f"{text} has {len(tokens)} tokens, and {_CHUNKS * _LENGTH} are needed.")
    exact, _ = log_probabilities(model, tokens, "fp32", "fp32")
    runs = {setting: (model, *setting.split("/")) for setting in settings}
    runs |= {f"our {format}": (str(gguf(model, format)), "auto", "int8") for format in formats}
    results = {}
    for name, (source, weights, kv) in runs.items():
        found, size = log_probabilities(source, tokens, weights, kv)
        results[name] = float((np.exp(exact) * (exact - found)).sum(axis=1).mean()), size
    return results


def llama(model: str, text: Path, formats: list[str]) -> dict[str, tuple[float, int]]:
    """Against llama.cpp's own run of the BF16 weights."""
    with tempfile.TemporaryDirectory() as folder:
        command = [tool("llama-perplexity"), "-f", text, "-c", _LENGTH, "--chunks", _CHUNKS, "-t", THREADS]
        command += ["--kl-divergence-base", Path(folder, "base")]
        run(*command, "-m", gguf(model, "BF16"))
        printed = {format: run(*command, "-m", gguf(model, format), "--kl-divergence") for format in formats}
    return {
        format: (
            float(re.search(r"Mean\s+KLD:\s+([\d.]+)", text).group(1)),
            gguf(model, format).stat().st_size,
        )
        for format, text in printed.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default=SMOL["1.7B"])
    parser.add_argument(
        "--ours", nargs="*", default=["int4/int8", "int8/int8", "fp32/int8"], metavar="WEIGHTS/KV"
    )
    parser.add_argument("--llama", nargs="*", default=[], metavar="FORMAT")
    parser.add_argument(
        "--gguf", nargs="*", default=[], metavar="FORMAT", help="run llama.cpp's files ourselves"
    )
    options = parser.parse_args()
    wanted = options.ours, options.gguf
    results = ours(options.model, options.text, *wanted) if any(wanted) else {}
    results |= llama(options.model, options.text, options.llama) if options.llama else {}
    for name, (kl, size) in results.items():
        print(f"{name:<12} KL {kl:.5f} in {size / 1e6:,.0f} MB")
    report.save(f"quality-{Path(options.model).name}", results)


if __name__ == "__main__":
    main()
