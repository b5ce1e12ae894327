"""How much of an adapter's effect survives quantization: `python -m benchmarks.lora TEXT`.

A LoRA is trained briefly with peft on the start of the text. Its effect is the change in log-probabilities on
the end of the text. A design's effect is regressed on the exact one, weighted by probability, so the slope is
1 if all survives. KL is from the exact sum of that base and the adapter. First, the `fp32` engine is
compared with peft itself.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch
from gguf import GGMLQuantizationType, dequantize, quantize
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.baseline import gguf
from benchmarks.report import SMOL
from corewise import LLM
from corewise._engine.api.loading import ModelSource
from corewise._kernels.formats import INT4, INT6, INT8
from corewise._models.convert import lora
from corewise._models.convert.conversion import checked_tensors
from corewise._models.graph import NumpyReference

CHUNK, SCORED, STEPS, RANK, ALPHA, RATE = 192, 384, 16, 16, 32, 2e-4


def train(model: str, tokens: list[int], folder: Path) -> np.ndarray:
    """Returns peft's own log-probabilities on the end of the text."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    )
    optimizer = torch.optim.AdamW((each for each in adapted.parameters() if each.requires_grad), RATE)
    for chunk in torch.tensor(tokens[: STEPS * CHUNK]).reshape(STEPS, 1, CHUNK):
        adapted(chunk, labels=chunk).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    adapted.save_pretrained(folder)
    with torch.no_grad():
        return adapted.eval()(torch.tensor([tokens[-SCORED:]])).logits[0].log_softmax(-1).numpy()


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return torch.tensor(logits).log_softmax(-1).numpy()


def exact(model: str | Path, adapter: Path | None, tokens: list[int], *, on_q4_0: bool = False) -> np.ndarray:
    """In floats. With `on_q4_0`, each merged matrix is rounded back to the base's own format."""
    source = ModelSource.open(model, lora=adapter)
    tensors, kind = checked_tensors(source.checkpoint, source.graph), GGMLQuantizationType.Q4_0

    def read(name: str, rows: slice = slice(None)) -> np.ndarray:
        values = tensors.read(name, rows)
        return dequantize(quantize(values, kind), kind) if on_q4_0 and name in tensors.changes else values

    return log_softmax(NumpyReference(read, [tokens]).run(source.graph.logits))


def ours(
    model: str | Path, adapter: Path | None, tokens: list[int], weights: str = "auto"
) -> tuple[np.ndarray, int]:
    with LLM(
        model, lora=adapter, weights=weights, kv="fp32", max_context=len(tokens), speculate="off"
    ) as llm:
        return log_softmax(llm.logits(tokens)), llm.weight_bytes


def kl(reference: np.ndarray, other: np.ndarray) -> float:
    return float((np.exp(reference) * (reference - other)).sum(axis=1).mean())


def rows(model: str, q4_0: Path, adapter: Path, tokens: list[int], grids: list) -> Iterator[tuple]:
    """A name, the exact and the actual log-probabilities without and with the adapter, and bytes."""
    wanted = [exact(model, each, tokens) for each in (None, adapter)]
    (plain, _), (merged, size) = (ours(model, each, tokens) for each in (None, adapter))
    yield "bf16, merged and then `int4`", wanted, [plain, merged], size
    wanted, (plain, size) = [exact(q4_0, each, tokens) for each in (None, adapter)], ours(q4_0, None, tokens)
    yield "Q4_0, rounded to Q4_0 again", wanted, [wanted[0], exact(q4_0, adapter, tokens, on_q4_0=True)], size
    for grid in grids:
        with mock.patch.object(lora, "INT6", grid):  # a cache entry in another format counts as a miss
            merged, size = ours(q4_0, adapter, tokens)
        yield f"Q4_0, to `{grid.name}`", wanted, [plain, merged], size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMOL["135M"])
    parser.add_argument("--grids", nargs="*", default=["int4", "int6", "int8"])
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8")).input_ids
    if len(tokens) < STEPS * CHUNK + SCORED:
        raise SystemExit(f"The text needs at least {STEPS * CHUNK + SCORED:,} tokens.")
    grids = [each for each in (INT4, INT6, INT8) if each.name in options.grids]
    with tempfile.TemporaryDirectory() as folder:
        pefts = train(options.model, tokens, adapter := Path(folder))
        found, _ = ours(options.model, adapter, tokens[-SCORED:], "fp32")
        print(f"`fp32` differs from peft by at most {abs(found - pefts).max():.1e} in a log-probability.\n")
        print(
            "| Base and design | Effect (KL) | Share kept | KL | KL with no adapter | MB |\n"
            + "|---" * 6
            + "|"
        )
        for name, wanted, found, size in rows(
            options.model, gguf(options.model, "Q4_0"), adapter, tokens[-SCORED:], grids
        ):
            weights = np.exp(wanted[1])
            effect, kept = (after - before for before, after in (wanted, found))
            effect -= (weights * effect).sum(axis=1, keepdims=True)
            share = (weights * effect * kept).sum() / (weights * effect**2).sum()
            figures = kl(wanted[1], wanted[0]), share, kl(wanted[1], found[1]), kl(wanted[0], found[0])
            print(
                f"| {name} | {' | '.join(f'{each:.4f}' for each in figures)} | {size / 1e6:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
