"""Closed-loop and Poisson load, and a streaming client for OpenAI-compatible servers."""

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
"""Makes one request, given when it was meant to be sent. It raises `CorewiseError` if that fails."""


async def generate_load(ask: SendRequest, workload: Workload, effort: RunLength) -> Timing:
    """Throughput is over the time from the start to the last answer, whether that was a failure or not."""
    start, in_flight = perf_counter(), 0
    samples: list[RequestTiming] = []
    failures: list[str] = []

    async def attempt(sent: float) -> bool:
        nonlocal in_flight
        in_flight += 1
        try:
            if in_flight > MAX_IN_FLIGHT:
                raise CorewiseError(f"Not sent, since {MAX_IN_FLIGHT:,} requests were waiting already.")
            samples.append(await ask(sent))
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
            # The same draws every time, so that two runs differ only in what is being compared.
            gaps, due, done = random.Random(0), start, 0
            while effort.allows(done, due - start):
                await asyncio.sleep(due - perf_counter())
                tasks.create_task(attempt(min(due, perf_counter())))  # a coarse timer may wake early
                due, done = due + gaps.expovariate(workload.rate), done + 1
    return Timing.of(samples, failures, perf_counter() - start)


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


_ROUTES = ("/chat/completions", "/completions")
_MAX_LISTING_BYTES = 1 << 22
_MESSAGE_CHARACTERS = 200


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
        """Less the query, where some services want their key."""
        return self._url._replace(query="").geturl()

    async def first_model(self) -> str:
        base = self._url.path.removesuffix(_ROUTES[not self.is_chat])
        listing = b""
        with self._translate_errors():
            async with aclosing(request(self._url._replace(path=f"{base}/models"), None, self._key)) as body:
                async for part in body:
                    if len(listing := listing + part) > _MAX_LISTING_BYTES:
                        break
            return str(json.loads(listing)["data"][0]["id"])

    async def ask(self, prompt: str | list[int], output_tokens: int, sent: float) -> RequestTiming:
        fields = {"model": self.model, "max_tokens": output_tokens, "temperature": 0, "stream": True}
        given = {"messages": [{"role": "user", "content": prompt}]} if self.is_chat else {"prompt": prompt}
        body, answer = json.dumps(fields | given | self.extras).encode(), _StreamedResponse(output_tokens)
        with self._translate_errors():
            async with (
                aclosing(request(self._url, body, self._key)) as parts,
                aclosing(server_sent_events(parts)) as events,
            ):
                async for data in events:
                    if data == b"[DONE]":
                        answer.is_complete = True
                        break
                    answer.take(json.loads(data), perf_counter())
            # Ids go only to our own server, which sends a first token without waiting for more.
            return answer.sample(sent, first_tokens=1 if isinstance(prompt, list) else None)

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
        """A server may repeat a key in its complaint, and complaints are kept in the results."""
        values = [value for _, value in parse_qsl(self._url.query) if len(value) > 3]
        for secret in filter(None, (self._key, self._url.query, *values)):
            message = message.replace(json.dumps(secret)[1:-1], "…").replace(secret, "…")
        return " ".join(message.split())[:_MESSAGE_CHARACTERS]


@dataclass
class _StreamedResponse:
    """A stream so far. A chunk may hold any number of tokens, so chunks are never counted as tokens."""

    asked_tokens: int
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """Each chunk's time, and the length of its text."""
    finished: float | None = None
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    is_complete: bool = False

    def take(self, chunk: dict[str, Any], now: float) -> None:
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
        elif choice.get("text") == "":  # a token that has no text, where a chat's empty chunk is its role
            self.arrivals.append((now, 0))
        if len(self.arrivals) > 4 * self.asked_tokens + 1000:
            raise CorewiseError("The server went far past max_tokens.")

    def sample(self, sent: float, first_tokens: int | None) -> RequestTiming:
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
        """One if every chunk has one. If not, no server tells, so it goes by the share of the text."""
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
    """No message repeats it, as it may hold a secret."""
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
