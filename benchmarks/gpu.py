"""Layers on a GPU: `python -m benchmarks.gpu [speed] [kernels] [bits]`.

speed    Prefill and decode with none, a quarter, half and all of an 8B's layers there, beside `plan`'s
         figures. The models are loaded together and take turns.
kernels  Each kind of kernel alone, over all layers so that no cache holds its data, against a plain read.
bits     The KL divergence of a real model from its run on the CPU alone, in prefill and in decode.
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat
from statistics import median

import numpy as np

from benchmarks import report
from benchmarks.contenders import Work
from benchmarks.report import SMOL, spread
from corewise import LLM
from corewise._engine.api.llm import model_of
from corewise._engine.api.prompts import EncodedPrompt
from corewise._engine.api.streams import Stream
from corewise._engine.config import EngineConfig
from corewise._gpu.kernels import SEGMENT_KEYS, Kernels
from corewise._gpu.lowering import StepShape
from corewise._gpu.protocol import Dispatch
from corewise._measure.bench.llm.subjects import random_weights_folder
from corewise._measure.plan.cost import ModelCost
from corewise._measure.plan.host import measure_host, with_gpu
from corewise._measure.plan.planner import plan_hardware
from corewise._measure.plan.schedule import BurstWorkload
from corewise._measure.plan.shapes import open_shape
from corewise._models.families.decoder import MAX_LAYERS
from corewise._models.graph.ops import PagedAttention
from corewise._models.graph.ops.linear import FusedLinear

_WORK = Work(512, 32)
_PLAIN = {"prefix_cache": False, "speculate": "off"}

_READ = """
@group(0) @binding(0) var<storage> data: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> sink: array<vec4<u32>>;
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = id.x * 1024u + thread;
    let all = data[first] | data[first + 256u] | data[first + 512u] | data[first + 768u];
    if any(all == vec4(7u)) { sink[0] = all; }
}
"""


def speed(options: argparse.Namespace) -> None:
    shape = open_shape(options.shape)
    layers = shape.config.integer("num_hidden_layers", high=MAX_LAYERS)
    counts, runs = [0, layers // 4, layers // 2, layers], defaultdict(list)
    with random_weights_folder(shape.config) as folder, ExitStack() as loaded:
        llms = [
            loaded.enter_context(LLM(folder, gpu_layers=each, max_context=4096, **_PLAIN)) for each in counts
        ]
        for _ in range(1 + options.rounds):
            for count, llm in zip(counts, llms, strict=True):
                (output,) = llm.generate(_WORK.prompts(), max_tokens=_WORK.new + 1, ignore_eos=True)
                runs[count].append((_WORK.prompt / output.stats.ttft_s, output.stats.tokens_per_s))
    hardware, config = with_gpu(measure_host()), EngineConfig(options.shape)
    print(hardware.gpu)
    print("| Layers on the GPU | Prefill, tokens/s | Over none | Planned | Decode | Over none | Planned |")
    for count in counts:
        own = replace(config, gpu_layers=count)
        planned = plan_hardware(ModelCost.of(shape, own), BurstWorkload(1, *_WORK[:2]), own, hardware, {})
        plan = planned.options[-1 if count else 0]
        rates, cells = np.array(runs[count][1:]), [str(count)]
        for index, predicted in enumerate((_WORK.prompt / plan.ttft.p50, 1 / plan.tpot.p50)):
            ratios = rates[:, index] / np.array(runs[0][1:])[:, index]
            cells += [f"{median(rates[:, index]):,.0f}", spread(ratios), f"{predicted:,.0f}"]
        print(f"| {' | '.join(cells)} |")


def read_bytes_per_s(kernels: Kernels) -> float:
    size = min(512 << 20, kernels.gpu.adapter.binding_bytes) // 16_384 * 16_384
    data, sink = (
        kernels.upload(np.random.default_rng(0).integers(8, 256, size, np.uint8)),
        kernels.allocate(16),
    )
    launch = Dispatch(
        "read", _READ, ((data.id, "read-only-storage"), (sink.id, "storage")), (size // 16_384,)
    )
    return 8 * size / kernels.gpu.time([], kernels.gpu.compile([launch] * 8))


def kernels(options: argparse.Namespace) -> None:
    with (
        random_weights_folder(open_shape(options.shape).config) as folder,
        LLM(folder, gpu_layers=1000, max_context=options.context + 256, **_PLAIN) as llm,
    ):
        runner = model_of(llm).engine.runner
        layers, gpu = runner.layers, runner.layers._kernels
        limit = read_bytes_per_s(gpu)
        print(f"{gpu.gpu.adapter.name} reads {limit / 1e9:,.0f} GB/s.")
        for tokens, context in zip((1, 16, 128), repeat(options.context)):
            # The last step, which leaves its positions on the GPU, has the prompt's last `tokens` tokens.
            (prompt,) = Work(context + tokens, 0).prompts()
            llm.generate(prompt, max_tokens=1)
            print(f"\n{tokens} tokens after {context:,}\n| Kernel | µs | Share of bandwidth | TOP/s |")
            shape, kinds = StepShape(tokens, context // SEGMENT_KEYS + 1), defaultdict(list)
            for op, launcher in layers.launchers:
                for launch in launcher(shape):
                    name, size, operations = launch.name, 0, 0
                    if isinstance(op, FusedLinear):
                        name += f" {op.matrix.rows}×{op.matrix.width}"
                        if launch.name == "matmul":
                            (piece,) = runner._weights.pieces((op.matrix,))
                            size = sum(array.nbytes for array in piece.arrays.values())
                            operations = 2 * tokens * op.matrix.rows * op.matrix.width
                    elif isinstance(op, PagedAttention) and launch.name == "attention":
                        size = context * op.heads.num_kv_heads * (2 * op.heads.head_dim + 8)
                        operations = 4 * tokens * context * op.heads.num_heads * op.heads.head_dim
                    kinds[name].append((launch, size, operations))
            for name, each in kinds.items():
                launches, sizes, operations = zip(*each, strict=True)
                seconds = gpu.gpu.time([gpu.batch_size(tokens)], gpu.gpu.compile(launches))
                share = f"{sum(sizes) / seconds / limit:.0%} | {sum(operations) / seconds / 1e12:.1f}"
                print(f"| {name} | {1e6 * seconds / len(launches):.1f} | {share if sizes[0] else ' | '} |")


def bits(options: argparse.Namespace) -> None:
    def logits(layers: int) -> tuple[np.ndarray, np.ndarray, str]:
        with LLM(options.model, gpu_layers=layers, **_PLAIN) as llm:
            prompt, rows = llm.tokenize(__doc__ * 9)[: options.tokens], []
            keywords = {"max_tokens": options.tokens // 8, "ignore_eos": True, "temperature": 0}
            watched = {"started": 0, "on_logits": lambda _, row: rows.append(row.copy())}
            (output,) = Stream(model_of(llm).prepare([EncodedPrompt(prompt)], keywords, **watched))._outputs()
            batched = llm.generate([prompt[:7], prompt, prompt[3:40]], **keywords)[1]
            assert batched.text == output.text
            return llm.logits(prompt), np.array(rows), output.text

    def describe(expected: np.ndarray, actual: np.ndarray) -> str:
        p, q = (
            x - np.logaddexp.reduce(x.astype(np.float64), axis=1, keepdims=True) for x in (expected, actual)
        )
        divergence = (np.exp(p) * (p - q)).sum(axis=1).mean()
        return f"KL {divergence:.2g}, and {(expected != actual).sum():,} logits differ"

    layers, alone = open_shape(options.model).config.integer("num_hidden_layers", high=MAX_LAYERS), logits(0)
    for count in (1, layers // 2, layers):
        prefill, decode, text = logits(count)
        print(
            f"{count} layers. Prefill: {describe(alone[0], prefill)}. Decode: {describe(alone[1], decode)}. "
            f"The text, alone and in a batch, is {'the same' if text == alone[2] else 'different'}.",
            flush=True,
        )


def main() -> None:
    cases = {case.__name__: case for case in (speed, kernels, bits)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument(
        "--shape", default="llama3-8b", help="a preset or a config.json, for speed and kernels"
    )
    parser.add_argument("--context", type=int, default=4096, help="for kernels: a multiple of 512")
    parser.add_argument("--model", default=SMOL["135M"], help="for bits")
    parser.add_argument("--tokens", type=int, default=300, help="for bits")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    report.print_machine()
    for name in options.cases:
        cases[name](options)


if __name__ == "__main__":
    main()
