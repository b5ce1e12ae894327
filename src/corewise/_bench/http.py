"""An HTTP client that is light enough to share a server's cores. It follows no redirect and uses no proxy."""

import asyncio
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from functools import cache
from urllib.parse import SplitResult

import h11

from corewise._errors import CorewiseError

SILENCE_S = 600
_MAX_LINE_BYTES = 1 << 20
_MAX_ERROR_BYTES = 1 << 16
_LINE_END = re.compile(rb"\r\n|\r(?!\Z)|\n")


class HttpStatusError(CorewiseError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"HTTP {status}")
        self.status, self.body = status, body


async def request(url: SplitResult, body: bytes | None, key: str | None) -> AsyncGenerator[bytes, None]:
    """The answer's body as it arrives, on a connection of its own. Without a `body`, this is a GET."""
    headers = [("host", url.netloc), ("connection", "close"), ("accept-encoding", "identity")]
    if body is not None:
        headers += [("content-type", "application/json"), ("content-length", str(len(body)))]
    if key:
        headers.append(("authorization", f"Bearer {key}"))
    target = f"{url.path}?{url.query}" if url.query else url.path
    head = h11.Request(method="GET" if body is None else "POST", target=target, headers=headers)
    status, complaint = 200, b""
    try:
        async with asyncio.timeout(SILENCE_S):
            port, tls = (443, _tls()) if url.scheme == "https" else (80, None)
            reader, writer = await asyncio.open_connection(url.hostname, url.port or port, ssl=tls)
        try:
            protocol = h11.Connection(h11.CLIENT)
            writer.write(protocol.send(head) + (protocol.send(h11.Data(body or b"")) or b""))
            while not isinstance(event := await _next_event(protocol, reader), h11.EndOfMessage):
                if isinstance(event, h11.Response):
                    status = event.status_code
                elif isinstance(event, h11.Data) and status == 200:
                    yield bytes(event.data)
                elif (
                    isinstance(event, h11.Data)
                    and len(complaint := complaint + event.data) > _MAX_ERROR_BYTES
                ):
                    break
        finally:
            writer.close()
    except TimeoutError:
        raise CorewiseError("The server fell silent.") from None
    except h11.RemoteProtocolError:
        raise CorewiseError("The server hung up early, or did not speak HTTP.") from None
    except (OSError, UnicodeError) as error:
        raise CorewiseError(f"The connection failed: {error}.") from None
    if status != 200:
        raise HttpStatusError(status, complaint)


async def _next_event(protocol: h11.Connection, reader: asyncio.StreamReader) -> object:
    while (event := protocol.next_event()) is h11.NEED_DATA:
        async with asyncio.timeout(SILENCE_S):
            protocol.receive_data(await reader.read(1 << 16))
    return event


async def server_sent_events(body: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """The data of each event. Comments and other fields are passed over."""
    rest, data = b"", []
    async for part in body:
        *lines, rest = _LINE_END.split(rest + part)
        for line in lines:
            field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if field == b"data":
                data.append(value.strip())
            elif not line and data:
                yield b"\n".join(data)
                data = []
        if len(rest) + sum(map(len, data)) > _MAX_LINE_BYTES:
            raise CorewiseError("The server sent an event of over a megabyte.")
    if rest.startswith(b"data:"):
        data.append(rest.removeprefix(b"data:").strip())
    if data:
        yield b"\n".join(data)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
