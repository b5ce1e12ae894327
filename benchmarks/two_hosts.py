"""Bytes per token between two hosts: `python -m benchmarks.two_hosts`.

The hosts are network namespaces joined by a veth pair, whose counters see every byte, headers included.
Needs Linux, root and iproute2.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil

from benchmarks.report import SMOL
from corewise import LLM

ADDRESSES = "10.213.0.1", "10.213.0.2"
LINK = "link0"
HEADER_BYTES = 14 + 20 + 32
"""Ethernet, IP, and TCP with timestamps."""

SSH = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
shift
exec ip netns exec NAMESPACE sh -c "$*"
"""
"""Stands in for ssh: it drops the options and the host, and runs the command."""


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def namespaces() -> Iterator[list[str]]:
    """They reach each other, and nothing else."""
    names = [f"corewise-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as undo:
        for name in names:
            ip("netns", "add", name)
            undo.callback(ip, "netns", "delete", name)
        ip("link", "add", LINK, "netns", names[0], "type", "veth", "peer", LINK, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            for device in ("lo", LINK):
                ip("-n", name, "link", "set", device, "up")
        yield names


def link_bytes() -> np.ndarray:
    """Both ways: in all, and without the packets' headers, whose number varies with acknowledgements."""
    counters = psutil.net_io_counters(pernic=True)[LINK]
    whole = counters.bytes_sent + counters.bytes_recv
    return np.array([whole, whole - HEADER_BYTES * (counters.packets_sent + counters.packets_recv)])


def measure(model: str, tokens: int) -> None:
    """Runs on the first host. A request that stops at its first token gives what is not decoding's."""
    settings = {"threads": 1, "speculate": "off", "prefix_cache": False, "max_context": 256}
    prompt = [{"role": "user", "content": "Why is the sky blue?"}]

    def answer(llm: LLM, count: int) -> list[int]:
        return llm.chat(prompt, max_tokens=count, seed=0, ignore_eos=True).token_ids

    with LLM(model, ranks=2, **settings) as llm:
        expected = answer(llm, tokens + 1)
    with LLM(model, nodes=ADDRESSES, **settings) as llm:
        answer(llm, 2)  # connections are made as they are first used
        marks = [link_bytes()]
        for count in (1, tokens + 1):
            answered = answer(llm, count)
            marks.append(link_bytes())
    whole, payload = (marks[2] - 2 * marks[1] + marks[0]) / tokens
    print(f"{whole:,.0f} bytes a token, {payload:,.0f} of them payload")
    print(f"The same answer as on one host: {answered == expected}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL["135M"])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        measure(options.model, options.tokens)
        return
    LLM(options.model, threads=1).close()  # fetches it, while there is a network
    with namespaces() as (first, second), tempfile.TemporaryDirectory() as folder:
        ssh = Path(folder, "ssh")
        ssh.write_text(SSH.replace("NAMESPACE", second))
        ssh.chmod(0o755)
        # Left to itself, UCX might find that the two share memory.
        settings = {
            "HYDRA_LAUNCHER_EXEC": str(ssh),
            "HYDRA_LAUNCHER": "ssh",
            "UCX_TLS": "tcp,self",
            "HF_HUB_OFFLINE": "1",
        }
        inside = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--inside"]
        subprocess.run(["ip", "netns", "exec", first, *inside], env=os.environ | settings, check=True)


if __name__ == "__main__":
    main()
