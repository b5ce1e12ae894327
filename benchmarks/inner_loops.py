"""Reads the matmul's inner loops with llvm-mca, for processors that cannot be timed here.

`python -m benchmarks.inner_loops [--mca PATH]` needs llvm-mca 18 or later. A loop's *limit* is the time of
its dot products alone, so the share says how much else competes for their ports. Memory is not modelled.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._kernels import MatmulInput, PackedInput, matmul, packed_input_layout
from corewise._kernels.formats import INT4, INT8, WeightFormat, lossless_format
from corewise._runtime.jit import ISAS, Isa, compiler
from corewise._runtime.memory import allocate

_NEON = replace(ISAS["neon"], triple="aarch64-unknown-linux-gnu", l1_bytes=64 << 10)
TARGETS = {
    "neoverse-v2": _NEON.with_extras(frozenset({"i8mm"})),
    "apple-m1": _NEON,
    "sapphirerapids": replace(ISAS["amx"], triple="x86_64-unknown-linux-gnu", l1_bytes=48 << 10),
}
_DOT = re.compile(r"\s(u?s?dot|[su]+dot|usmmla|vpdpbusd|tdpbsud)\s")
_WIDTH, _ITERATIONS = 2048, 100


def assembly(isa: Isa, format: WeightFormat) -> list[str]:
    x, format = np.zeros((1, _WIDTH), np.float32), format.on(isa)
    source = MatmulInput(x, channels=x[0] if format.is_rotated else None)
    packed = PackedInput(**allocate(packed_input_layout(format, _WIDTH, tokens=1, threads=1)))
    arguments = x, source, packed, np.zeros(1, np.int64), allocate(format.layout(4, _WIDTH)), None, None
    trace = compiler.trace(matmul.entry, isa, *arguments, format=format, width=_WIDTH)
    return compiler.assembly(trace).splitlines()


def inner_loops(lines: list[str]) -> Iterator[list[str]]:
    """The blocks that jump back to their own start and hold a dot product."""
    label, block = None, []
    for line in lines:
        if line.endswith(":"):
            label, block = line[:-1], []
        elif not line.lstrip().startswith((".", "#", "//")):
            block.append(line)
            if line.split()[-1:] == [label] and any(map(_DOT.search, block)):
                yield block[:-1]


def cycles(mca: str, cpu: str, isa: Isa, lines: list[str]) -> float:
    command = [mca, f"-mtriple={isa.triple}", f"-mcpu={cpu}", f"-iterations={_ITERATIONS}"]
    report = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / _ITERATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca")
    parser.add_argument("cpus", nargs="*", default=list(TARGETS))
    options = parser.parse_args()
    print("| CPU | Format | Dot products | Instructions | Spills | Cycles | Share of the limit |")
    for cpu in options.cpus:
        isa = TARGETS[cpu]
        for format in (INT4, INT8, lossless_format(SCHEMES["Q4_K"])):
            for loop in inner_loops(assembly(isa, format)):
                dots = list(filter(_DOT.search, loop))
                spills = sum(bool(re.search(r"\[sp|\(%rsp\)", line)) for line in loop)
                whole, least = (cycles(options.mca, cpu, isa, each) for each in (loop, dots))
                kind = f"{len(dots)} {dots[0].split()[0]}"
                print(
                    "",
                    cpu,
                    format.name,
                    kind,
                    len(loop),
                    spills,
                    round(whole),
                    f"{least / whole:.0%}",
                    "",
                    sep=" | ",
                )


if __name__ == "__main__":
    main()
