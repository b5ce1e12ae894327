"""Embeddings and reranking: accuracy against sentence-transformers, speed against peers, and a large file.

The texts are docstrings of Python's standard library, of one word to a few hundred. `accuracy` adds the
built-in held-out passages, and translated messages from /usr/share/locale where there are any.

`speed` times each engine from strings to vectors, on one thread a core, in alternating rounds. Each peer
first tries several batch sizes, on texts sorted by length, and keeps its best. llama.cpp has no MPNet.
"""

import argparse
import ast
import ctypes
import gettext
import json
import random
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks import baseline
from benchmarks.baseline import HOME, THREADS
from benchmarks.report import print_machine, spread
from corewise import Embedder, Reranker
from corewise._models.convert.calibration_data import built_in_passages

MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
EMBEDDERS = [
    MINILM,
    MPNET,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How do I read a file line by line?"


def docstrings_by_module():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[::2]:
        nodes = ast.walk(ast.parse(path.read_bytes()))
        found = (
            ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)
        )
        yield list(dict.fromkeys(filter(None, found)))


def docstrings(count):
    return random.Random(0).sample([text for module in docstrings_by_module() for text in module], count)


def translations(count):
    texts = []
    for path in sorted(Path("/usr/share/locale").glob("*/LC_MESSAGES/coreutils.mo")):
        with path.open("rb") as file:
            texts += [text for key, text in gettext.GNUTranslations(file)._catalog.items() if key]
    return random.Random(0).sample(texts, min(count, len(texts)))


def cosines(a, b):
    a, b = (np.asarray(each, np.float64) for each in (a, b))
    return np.vecdot(a, b) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def accuracy(arguments):
    from sentence_transformers import SentenceTransformer

    texts = docstrings(arguments.texts) + translations(arguments.texts // 4) + built_in_passages("held_out")
    texts += [" ".join(text.split()[: 1 + index % 4]) for index, text in enumerate(texts[::10])]
    for model in arguments.models or EMBEDDERS:
        expected = SentenceTransformer(model, device="cpu").encode(texts, batch_size=8)
        for weights in arguments.weights:
            found = cosines(Embedder(model, weights=weights, truncate=True).embed(texts), expected)
            print(f"{model} {weights}, {len(texts)} texts: mean {found.mean():.7f}, least {found.min():.7f}")


def reranking(arguments):
    """A query is a docstring's first line. Its documents are the rest of that one, and of nine neighbours."""
    from sentence_transformers import CrossEncoder

    cases = []
    for module in docstrings_by_module():
        parts = [(head, rest[:400]) for head, _, rest in (text.partition("\n\n") for text in module) if rest]
        for index in range(len(parts) if len(parts) >= 10 else 0):
            cases.append(
                (parts[index][0][:200], [parts[(index + step) % len(parts)][1] for step in range(10)])
            )
    cases = random.Random(0).sample(cases, arguments.texts)
    pairs = [(query, document) for query, documents in cases for document in documents]
    expected = CrossEncoder(CROSS_ENCODER, device="cpu").predict(pairs, batch_size=16).reshape(-1, 10)
    for weights in arguments.weights:
        reranker = Reranker(CROSS_ENCODER, weights=weights, truncate=True)
        found = np.array([reranker.score(*case) for case in cases])
        same, harder = (np.mean(found[:, at:].argmax(1) == expected[:, at:].argmax(1)) for at in (0, 1))
        print(
            f"{weights}, {len(cases)} queries: the same best for {same:.1%}, and without a query's own "
            f"document {harder:.1%}. Logits differ by {abs(found - expected).mean():.4f} on average."
        )


def sentence_transformers_peers(model, dtypes):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    for name in dtypes:
        loaded = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": getattr(torch, name)})
        yield (
            f"sentence-transformers {name}",
            [partial(loaded.encode, batch_size=size) for size in (8, 16, 32)],
        )


def onnx_files(model):
    """Exported, fused by ONNX Runtime's optimizer for transformers, and then quantized by channel."""
    exported, fused, quantized = (
        HOME / f"{Path(model).name}-{step}.onnx" for step in ("plain", "fp32", "int8")
    )
    if not quantized.exists():
        import onnx
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        export_onnx(model, exported)
        optimize_model(str(exported), "bert", opt_level=1).save_model_to_file(str(fused))
        floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(fused, quantized, ["MatMul", "Attention"], per_channel=True, extra_options=floats)
    return {"fp32": fused, "INT8": quantized}


def export_onnx(model, path):
    if model == MINILM:  # a published export, in whose older graph the optimizer can fuse attention
        from huggingface_hub import hf_hub_download

        path.write_bytes(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes())
        return
    import torch
    from transformers import AutoModel

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModel.from_pretrained(model).eval()

        def forward(self, ids, mask):
            return self.model(input_ids=ids, attention_mask=mask).last_hidden_state

    names, sample = ["input_ids", "attention_mask"], (torch.full((2, 8), 7), torch.ones(2, 8).long().tril(6))
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    torch.onnx.export(Hidden().eval(), sample, path, input_names=names, dynamic_axes=axes, dynamo=False)


def onnx_runtime_peers(model):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer, options = (
        Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")),
        onnxruntime.SessionOptions(),
    )
    padding, options.intra_op_num_threads = tokenizer.padding["pad_id"], THREADS
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(session, size, texts):
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort(list(map(len, ids))), {}
        for batch in np.split(order, range(size, len(order), size)):
            longest = len(ids[batch[-1]])
            padded = np.array([ids[index] + [padding] * (longest - len(ids[index])) for index in batch])
            mask = (padded != padding).astype(np.int64)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": mask * 0}
            hidden = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})[0]
            vectors |= zip(batch, (mask[:, None].astype(np.float32) @ hidden)[:, 0], strict=True)
        return np.array([vectors[index] for index in range(len(texts))])

    for name, path in onnx_files(model).items():
        session = onnxruntime.InferenceSession(path, options)
        yield f"ONNX Runtime {name}", [partial(embed, session, size) for size in (1, 4, 8)]


def llama_cpp_peers(model, source):
    from huggingface_hub import snapshot_download

    if source is None:
        source = baseline.tool("llama-bench").parents[2]
    binaries, wrapper = source / "build" / "bin", HOME / "llama_embed.so"
    includes = (f"-I{source / folder}" for folder in ("include", "ggml/include"))
    linking = f"-L{binaries}", f"-Wl,-rpath,{binaries}", "-lllama"
    baseline.run(
        "cc",
        "-O2",
        "-shared",
        "-fPIC",
        *includes,
        Path(__file__).with_name("llama_embed.c"),
        *linking,
        "-o",
        wrapper,
    )
    library = ctypes.CDLL(str(wrapper))
    library.open_model.restype = ctypes.c_void_p

    def embed(context, batch_tokens, texts):
        out, strings = (
            np.empty((len(texts), 384), np.float32),
            (ctypes.c_char_p * len(texts))(*map(str.encode, texts)),
        )
        library.embed(
            ctypes.c_void_p(context), strings, len(texts), batch_tokens, ctypes.c_void_p(out.ctypes.data)
        )
        return out

    for kind in ("f16", "q8_0"):
        if not (path := HOME / f"{Path(model).name}-{kind}.gguf").exists():
            folder = snapshot_download(model, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
            converter = source / "convert_hf_to_gguf.py"
            baseline.run(sys.executable, converter, folder, "--outtype", kind, "--outfile", path)
        contexts = [library.open_model(bytes(path), THREADS, flash) for flash in (0, 1)]
        yield (
            f"llama.cpp {kind.upper()}",
            [partial(embed, each, size) for each in contexts for size in (128, 256)],
        )


def timed(embed, texts):
    start = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, vectors


def speed(arguments):
    HOME.mkdir(parents=True, exist_ok=True)
    for model in arguments.models or (MINILM, MPNET):
        texts = [text[:500] for text in docstrings(arguments.texts)]  # so that no engine has to cut one
        ours = {f"corewise {each}": [Embedder(model, weights=each).embed] for each in arguments.weights}
        settings = dict(sentence_transformers_peers(model, arguments.dtypes))
        settings |= dict(onnx_runtime_peers(model)) | ours
        settings |= dict(llama_cpp_peers(model, arguments.llama_cpp) if model == MINILM else ())
        if not arguments.rounds:
            continue
        engines = {}
        for name, choices in settings.items():
            choices[0](texts[:8])
            engines[name] = min(choices, key=lambda each: timed(each, texts[: len(texts) // 2])[0])
        rates, latencies, vectors = ({name: [] for name in engines} for _ in range(3))
        for _ in range(arguments.rounds):
            for name, embed in engines.items():
                time.sleep(0.1)  # until the last engine's threads have stopped spinning
                seconds, vectors[name] = timed(embed, texts)
                rates[name].append(len(texts) / seconds)
                latencies[name].append(1000 * median(timed(embed, [QUERY])[0] for _ in range(11)))
        print(f"{model}: texts a second; ms for one query; mean and least cosine")
        for name in engines:
            found = cosines(vectors[name], vectors["sentence-transformers float32"])
            timings = f"{spread(rates[name], 0):20} {spread(latencies[name]):22}"
            print(f"  {name:31} {timings} {found.mean():.5f} {found.min():.5f}", flush=True)


def large_file(arguments):
    """Kills `corewise embed` twice, and checks each row's place and a sample of the vectors' bits."""
    words = " ".join(docstrings(1000)).split()
    texts = [f"{index} {' '.join(words[index % len(words) :][:3])}" for index in range(arguments.texts)]
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "texts.txt"), Path(folder, "vectors.jsonl")
        given.write_text("\n".join(texts), encoding="utf-8")
        for share in (0.15, 0.3, None):
            child = psutil.Popen([sys.executable, "-m", "corewise", "embed", MINILM, "-i", given, "-o", out])
            resident, first = [], sum(each.stat().st_size for each in Path(folder).glob("*.partial"))
            while child.poll() is None:
                written = sum(each.stat().st_size for each in Path(folder).glob("*.partial"))
                resident += [child.memory_info().rss / 1e6] * (written > first + 2e6)
                if share and written > share * 5300 * len(texts):
                    child.kill()
                time.sleep(0.05)
            resident = list(filter(None, resident))
            print(f"Exit {child.returncode}: {resident[0]:.0f} MB at first, at most {max(resident):.0f}")
        expected = iter(Embedder(MINILM).embed(texts[::50]))
        with out.open() as rows:
            for count, row in enumerate(rows, 1):
                assert row.startswith(f'{{"line": {count},')
                assert count % 50 != 1 or np.array_equal(
                    np.float32(json.loads(row)["embedding"]), next(expected)
                )
        assert count == len(texts)
        print(f"All {count:,} rows are there once, in order.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = {"accuracy": (accuracy, 200), "reranking": (reranking, 200), "speed": (speed, 200)}
    jobs["file"] = large_file, 100_000
    parser.add_argument("job", choices=jobs)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--texts", type=int)
    parser.add_argument("--weights", nargs="+", default=["fp32", "auto"])
    parser.add_argument(
        "--dtypes", nargs="+", default=["float32", "bfloat16"], help="For sentence-transformers."
    )
    parser.add_argument("--rounds", type=int, default=3, help="With 0, it only prepares the peers' files.")
    parser.add_argument("--llama-cpp", type=Path, help="A source tree with shared libraries in build/bin.")
    arguments = parser.parse_args()
    job, texts = jobs[arguments.job]
    arguments.texts = arguments.texts or texts
    print_machine()
    job(arguments)


if __name__ == "__main__":
    main()
