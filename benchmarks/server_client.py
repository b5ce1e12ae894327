"""`corewise serve` in a process of its own, and a client light enough to share its cores."""

import asyncio
import json
import re
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families


class Answer(NamedTuple):
    status: int
    body: bytes

    def events(self) -> list[Any]:
        """The JSON of a stream's events or lines, or the one object of a plain answer."""
        if self.body.lstrip().startswith(b"{"):
            return [json.loads(line) for line in self.body.splitlines()]
        return [json.loads(line[6:]) for line in self.body.split(b"\n") if line.startswith(b"data: {")]


class Server(NamedTuple):
    port: int
    pid: int

    async def ask(self, path: str, body: dict[str, Any] | bytes | None = None) -> Answer:
        """Reads a stream as it comes, and leaves parsing for later. Cancelling this hangs up."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n"
        )
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(head.encode() + data)
            headers, _, content = (await reader.read()).partition(b"\r\n\r\n")
        finally:
            writer.close()
        return Answer(int(headers.split()[1]), _unchunked(content) if b"chunked" in headers else content)

    async def metrics(self) -> dict[str, float]:
        """Each summed over its labels. One that has no series is 0."""
        sums = defaultdict[str, float](float)
        for family in text_string_to_metric_families((await self.ask("/metrics")).body.decode()):
            for sample in family.samples:
                sums[sample.name.removeprefix("corewise_")] += sample.value
        return sums


@contextmanager
def serving(model: str, *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "corewise", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if line.startswith("Serving "):
                    break
                sys.stderr.write(line)
            else:
                sys.exit("The server did not start.")
            unusual = (line for line in process.stderr if not re.search(" status=|^Loaded |^Unloaded ", line))
            threading.Thread(target=lambda: [sys.stderr.write(line) for line in unusual], daemon=True).start()
            yield Server(int(line.rpartition(":")[2]), process.pid)
        finally:
            process.terminate()
            process.wait()


def _unchunked(content: bytes) -> bytes:
    """Raises ValueError if the last chunk is missing."""
    chunks, start = [], 0
    while size := int(content[start : (end := content.index(b"\r\n", start))], 16):
        chunks.append(content[end + 2 : end + 2 + size])
        start = end + size + 4
    return b"".join(chunks)
