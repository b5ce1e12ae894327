"""Closed-loop and Poisson load, and a streaming client for OpenAI-compatible servers.

The client is h11 on asyncio's streams, and not httpx. It often shares cores with the server, and its own CPU
time shows up as TTFT: httpx2 2.18 took 1.4 to 2.2 times as much of it for each request.
"""

import asyncio
import json
import random
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from time import perf_counter
from typing import Any, TypeAlias
from urllib.parse import SplitResult, parse_qsl, urlsplit

import h11

from corewise._errors import CorewiseError
from corewise._measure.bench.llm.results import RequestTiming, Timing
from corewise._measure.bench.llm.workloads import MAX_IN_FLIGHT, RunLength, Workload

_RETRY_S = 0.1
"""A client's pause after a failure. Without it, a server that refuses at once would be flooded."""

SendRequest: TypeAlias = Callable[[float], Awaitable[RequestTiming]]
"""Sends one request, given its scheduled time. Raises `CorewiseError` if it fails."""

_READ_TIMEOUT_S = 600
_MAX_LINE_BYTES = 1 << 20
_MAX_ERROR_BYTES = 1 << 16
_LINE_END = re.compile(rb"\r\n|\r(?!\Z)|\n")
_ROUTES = ("/chat/completions", "/completions")
_MAX_LISTING_BYTES = 1 << 22
_MESSAGE_CHARACTERS = 200


async def generate_load(send: SendRequest, workload: Workload, effort: RunLength) -> Timing:
    """Closed-loop clients or Poisson arrivals. Throughput runs to the last response, failures included."""
    start, in_flight = perf_counter(), 0
    samples: list[RequestTiming] = []
    failures: list[str] = []

    async def attempt(sent: float) -> bool:
        nonlocal in_flight
        in_flight += 1
        try:
            if in_flight > MAX_IN_FLIGHT:
                raise CorewiseError(f"Not sent, since {MAX_IN_FLIGHT:,} requests were waiting already.")
            samples.append(await send(sent))
        except CorewiseError as error:
            failures.append(str(error))
            return False
        finally:
            in_flight -= 1
        return True

    async def client() -> None:
        for done in count(1):
            was_answered = await attempt(perf_counter())
            if not effort.allows(done, perf_counter() - start):
                return
            if not was_answered:
                await asyncio.sleep(_RETRY_S)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(workload.concurrency or 0):
            tasks.create_task(client())
        if workload.rate:
            # Seeded, so that every row of a sweep gets the same arrival times.
            gaps, due, done = random.Random(0), start, 0
            while effort.allows(done, due - start):
                await asyncio.sleep(due - perf_counter())
                tasks.create_task(attempt(min(due, perf_counter())))  # a coarse timer may wake early
                due, done = due + gaps.expovariate(workload.rate), done + 1
    return Timing.of(samples, failures, perf_counter() - start)


class OpenAIEndpoint:
    def __init__(self, url: str, key: str | None) -> None:
        """`url` is a server's root, its base such as `/v1`, or one of the two routes."""
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise CorewiseError("The API key must be printable ASCII with no spaces.")
        self._url, self._key = _parse_url(url), key
        self.is_chat = self._url.path.endswith(_ROUTES[0])
        self.model = ""
        self.extras: dict[str, Any] = {"ignore_eos": True, "stream_options": {"include_usage": True}}
        """Fields that not every server takes."""

    @property
    def address(self) -> str:
        """The URL without its query, where some services take their key."""
        return self._url._replace(query="").geturl()

    async def first_model(self) -> str:
        base = self._url.path.removesuffix(_ROUTES[not self.is_chat])
        listing = b""
        with self._translate_errors():
            async with aclosing(_request(self._url._replace(path=f"{base}/models"), None, self._key)) as body:
                async for part in body:
                    if len(listing := listing + part) > _MAX_LISTING_BYTES:
                        break
            return str(json.loads(listing)["data"][0]["id"])

    async def complete(self, prompt: str | list[int], output_tokens: int, sent: float) -> RequestTiming:
        """Streams one greedy completion. `sent` is the time that its latency counts from."""
        fields = {"model": self.model, "max_tokens": output_tokens, "temperature": 0, "stream": True}
        given = {"messages": [{"role": "user", "content": prompt}]} if self.is_chat else {"prompt": prompt}
        body, answer = json.dumps(fields | given | self.extras).encode(), _StreamedResponse(output_tokens)
        with self._translate_errors():
            async with (
                aclosing(_request(self._url, body, self._key)) as parts,
                aclosing(_server_sent_events(parts)) as events,
            ):
                async for data in events:
                    if data == b"[DONE]":
                        answer.is_complete = True
                        break
                    answer.add(json.loads(data), perf_counter())
            # Token ids are sent only to our own server, whose first chunk is always one token.
            return answer.timing(sent, first_tokens=1 if isinstance(prompt, list) else None)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except HttpStatusError as error:
            error.args = (self._redacted(f"{error}: {_error_message(error.body)}"),)
            raise
        except CorewiseError as error:
            raise CorewiseError(self._redacted(str(error))) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CorewiseError("The server's answer is not in OpenAI's format.") from None

    def _redacted(self, message: str) -> str:
        """Removes secrets: a server may echo the key in an error, and errors are saved with the results."""
        values = [value for _, value in parse_qsl(self._url.query) if len(value) > 3]
        for secret in filter(None, (self._key, self._url.query, *values)):
            message = message.replace(json.dumps(secret)[1:-1], "…").replace(secret, "…")
        return " ".join(message.split())[:_MESSAGE_CHARACTERS]


@dataclass
class _StreamedResponse:
    """The chunks received so far. A chunk may hold any number of tokens, so counts come from `usage`."""

    asked_tokens: int
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """Each chunk's time, and the length of its text."""
    finished: float | None = None
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    is_complete: bool = False

    def add(self, chunk: dict[str, Any], now: float) -> None:
        if chunk.get("error"):
            raise CorewiseError(f"The stream ended in an error: {_error_message(json.dumps(chunk).encode())}")
        self.usage = chunk.get("usage") or self.usage
        if not chunk.get("choices") or self.finished is not None:
            return
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {}
        texts = choice.get("text"), *map(delta.get, ("content", "reasoning_content", "reasoning"))
        if length := sum(map(len, filter(None, texts))):
            self.arrivals.append((now, length))
        if reason := choice.get("finish_reason"):
            self.finished, self.finish_reason, self.is_complete = now, reason, True
        elif choice.get("text") == "":  # a token with no text; in a chat, an empty delta is only the role
            self.arrivals.append((now, 0))
        if len(self.arrivals) > 4 * self.asked_tokens + 1000:
            raise CorewiseError("The server went far past max_tokens.")

    def timing(self, sent: float, first_tokens: int | None) -> RequestTiming:
        if not self.is_complete:
            raise CorewiseError("The answer was cut short, or was not a stream.")
        if self.finish_reason in ("error", "abort", "cancelled"):
            raise CorewiseError(f"The answer's finish_reason was {self.finish_reason}.")
        times = [time for time, _ in self.arrivals] + ([] if self.finished is None else [self.finished])
        if not times:
            raise CorewiseError("The answer was empty.")
        tokens = _count(self.usage, "completion_tokens")
        if tokens is None and self.finish_reason == "length":
            tokens = self.asked_tokens
        later = None
        if tokens and len(self.arrivals) > 1:
            later = tokens - (first_tokens or self._first_tokens(tokens))
        cached = _count(self.usage.get("prompt_tokens_details") or {}, "cached_tokens") or 0
        return RequestTiming(
            sent, times[0], times[-1], _count(self.usage, "prompt_tokens"), tokens, later, cached
        )

    def _first_tokens(self, tokens: int) -> int:
        """Estimates the tokens in the first chunk, which no server reports, from its share of the text."""
        lengths = [length for _, length in self.arrivals]
        return max(1, min(round(tokens * lengths[0] / (sum(lengths) or 1)), tokens - len(lengths) + 1))


def _count(usage: dict[str, Any], name: str) -> int | None:
    value = usage.get(name)
    return value if type(value) is int and 0 <= value < 1 << 31 else None


def _error_message(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError, RecursionError):
        return body.decode(errors="replace")


def _parse_url(text: str) -> SplitResult:
    """The URL of the route. Errors never quote the text, which may hold a secret."""
    try:
        url = urlsplit(text.strip())
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url.geturl()):
        raise CorewiseError("--url must be an address in ASCII, such as http://localhost:8000/v1.")
    if "@" in url.netloc:
        raise CorewiseError("--url cannot hold a name or password. Give the key with --api-key.")
    path = url.path.rstrip("/") or "/v1"
    return url._replace(path=path if path.endswith(_ROUTES) else path + _ROUTES[1], fragment="")


class HttpStatusError(CorewiseError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"HTTP {status}")
        self.status, self.body = status, body


async def _request(url: SplitResult, body: bytes | None, key: str | None) -> AsyncGenerator[bytes, None]:
    """Streams the response body. A GET if `body` is None. One connection a request, no proxy, no redirect."""
    headers = [("host", url.netloc), ("connection", "close"), ("accept-encoding", "identity")]
    if body is not None:
        headers += [("content-type", "application/json"), ("content-length", str(len(body)))]
    if key:
        headers.append(("authorization", f"Bearer {key}"))
    target = f"{url.path}?{url.query}" if url.query else url.path
    head = h11.Request(method="GET" if body is None else "POST", target=target, headers=headers)
    status, error_body = 200, b""
    try:
        async with asyncio.timeout(_READ_TIMEOUT_S):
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
                    and len(error_body := error_body + event.data) > _MAX_ERROR_BYTES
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
        raise HttpStatusError(status, error_body)


async def _next_event(protocol: h11.Connection, reader: asyncio.StreamReader) -> object:
    while (event := protocol.next_event()) is h11.NEED_DATA:
        async with asyncio.timeout(_READ_TIMEOUT_S):
            protocol.receive_data(await reader.read(1 << 16))
    return event


async def _server_sent_events(body: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Yields each event's data, and skips comments and other fields."""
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
