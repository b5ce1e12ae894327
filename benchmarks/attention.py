"""SlimAttention against tiled online softmax, by context length: `python -m benchmarks.attention`.

Both are the one kernel. With a segment as long as the context it is SlimAttention, and with shorter ones an
online softmax over tiles of that many keys. The layer has Llama-3-8B's heads and an int8 cache.
"""

from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks import report
from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._kernels import KV_FORMATS, PAGE_TOKENS, Heads, attention
from corewise._models.graph import BatchCapacity, SequenceChunk
from corewise._models.graph.batch import BatchArrays
from corewise._models.graph.rope import rope_angles
from corewise._runtime import jit
from corewise._runtime.cpu import choose_isa
from corewise._runtime.memory import allocate, carve, packed_size, reserve
from corewise._runtime.team import Program, Team
from corewise._runtime.topology import detect_topology

LENGTHS = [256 << doubling for doubling in range(8)]
_HEADS, _FORMAT = Heads(32, 8, 128), KV_FORMATS["int8"]
_PAGES = LENGTHS[-1] // PAGE_TOKENS
_SEGMENT_PAGES = {
    "SlimAttention": _PAGES,
    **{f"tiles of {pages * PAGE_TOKENS}": pages for pages in (1, 4, 16)},
}
_STEPS = {"prefill": 256, "decode": 1}
"""The last chunk of a prompt of each length, or one token at its end."""


def segmented_attention(*arguments, segment_pages, **constants):
    """Traces `paged_attention` with another segment length, which as an argument is in the cache's key."""
    with patch.object(attention, "SEGMENT_PAGES", segment_pages):
        attention.paged_attention.entry(*arguments, **constants)


def main() -> None:
    report.print_machine()
    team, random = Team(choose_isa(), detect_topology()), np.random.default_rng(0)
    team.pin_leader()
    specs = _FORMAT.layout(_HEADS.padded_dim)
    memory = reserve(_PAGES * 9 * packed_size(specs)).reshape(_PAGES, 9, -1)
    cache = carve(memory[:, :8], specs)
    for array in cache.values():
        array[:] = 0.01 if array.dtype == np.float32 else random.integers(0, 127, array.shape, np.int8)
    qkv, out = random.standard_normal((256, 48 * 128), np.float32), np.zeros((256, 32 * 128), np.float32)
    batch = BatchArrays(
        BatchCapacity(256, 1, LENGTHS[-1]),
        vocab_size=1,
        pages=_PAGES,
    )
    angles, workspace = (
        rope_angles(Rope(), 128, range(LENGTHS[-1]))[:, None],
        kernels.SplitKVWorkspace(**allocate(kernels.split_kv_layout(team.size))),
    )
    arguments = (
        out,
        qkv,
        batch.rows.count,
        cache,
        batch.rows.metadata[0],
        kernels.AttentionWeights(angles),
        batch.rows.query_blocks(kernels.block_tokens(_HEADS)),
        workspace,
    )
    program = Program(
        jit.bind(
            segmented_attention,
            team.isa,
            *arguments,
            heads=_HEADS,
            format=_FORMAT,
            params=kernels.AttentionParams(0.1),
            segment_pages=pages,
        )
        for pages in _SEGMENT_PAGES.values()
    )

    results: dict[str, dict[str, list[float]]] = {
        step: {name: [] for name in _SEGMENT_PAGES} for step in _STEPS
    }
    for step, tokens in _STEPS.items():
        for length in LENGTHS:
            batch.fill([SequenceChunk([0] * tokens, length - tokens, range(_PAGES), 0)])
            seconds = np.array([team.run_timed(program)[0] for _ in range(9 if tokens > 1 else 99)])
            for name, column in zip(_SEGMENT_PAGES, seconds.T, strict=True):
                results[step][name].append(median(seconds[:, 0] / column))
            speeds = ", ".join(
                f"{name} {ratios[-1]:.2f}×" for name, ratios in list(results[step].items())[1:]
            )
            print(
                f"{step} at {length:>6,}: SlimAttention {1e3 * median(seconds[:, 0]):8.3f} ms; {speeds}",
                flush=True,
            )
    report.save("attention", results)


if __name__ == "__main__":
    main()
