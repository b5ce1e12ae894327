"""Which instance gets a request: the one that has its model and its prompt's start, unless it is too busy.

A caller can tell which instance answered, by `cached_tokens` or by the time taken. So hashes end only where a
sentence, a line, a message or a page of token ids does. One that ended inside a secret would confirm a guess
of its first characters.

The router only guesses what an instance has cached, and a wrong guess costs a prefill, never a wrong answer.
"""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from corewise._kernels import PAGE_TOKENS
from corewise._server.affinity import tagged_instance
from corewise._server.http.body import loads_yielding

Prefix: TypeAlias = Sequence[int]
"""For each whole block of a prompt, a hash of the cache namespace and the text up to a later boundary."""

BLOCK_BYTES = 256
"""About a page of tokens."""
_MAX_PROMPT_BYTES = 2048 * BLOCK_BYTES
_MAX_NAME = 400

_NAMESPACE_FIELDS = ("user", "safety_identifier", "cache_salt")
"""Each separates prefix caches, as a key does."""
_PROMPT_FIELDS = (
    "tools",
    "functions",
    "instructions",
    "system",
    "messages",
    "input",
    "input_prefix",
    "prompt",
)
"""Of every dialect, with what stays the same through a conversation first."""
_BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code begins its system prompt with it and a nonce, which the model is not shown."""
_BOUNDARY = re.compile(r"\n|\\n|[.!?] |。|！|？".encode())
"""In JSON, where a real newline can only be the one that `_prompt_text` puts after each part."""

_encoder = json.JSONEncoder(ensure_ascii=False, sort_keys=True)


class Hints(NamedTuple):
    prefix: Prefix = ()
    instance: int | None = None
    """The one that holds a stored response which the request names."""
    model: str | None = None
    """As the request spells it, where instances load models on demand."""


def hints_of(body: bytes, path: str, tenant: str | None, *, by_prefix: bool, by_model: bool) -> Hints:
    """`by_model` is for instances that load models on demand."""
    request = _parsed(body)
    stored = path.split("/")[3] if path.startswith("/v1/responses/") else _stored_id(request)
    prefix, model = _prefix(request, tenant) if by_prefix else [], request.get("model")
    if by_model and isinstance(model, str):
        model = model[:_MAX_NAME]
        return Hints([hash((model, block)) for block in prefix], tagged_instance(stored), model)
    return Hints(prefix, tagged_instance(stored))


def _stored_id(request: dict[str, Any]) -> object:
    items = given if isinstance(given := request.get("input"), list) else []
    references = (item for item in items if isinstance(item, dict) and item.get("type") == "item_reference")
    return request.get("previous_response_id") or next(references, {}).get("id")


def _parsed(body: bytes) -> dict[str, Any]:
    try:
        request = loads_yielding(body)
    except ValueError:
        return {}
    return request if isinstance(request, dict) else {}


def _prefix(request: dict[str, Any], tenant: str | None) -> Prefix:
    """Empty for a request that has no valid namespace, which the instance will refuse."""
    namespace = [request.get(name) for name in _NAMESPACE_FIELDS]
    if not all(isinstance(each, str | None) for each in namespace):
        return []
    text = _prompt_text([request[name] for name in _PROMPT_FIELDS if request.get(name)])
    # Cryptographic, or a caller could make up a text that collides with a guess in another namespace.
    running = hashlib.blake2b(json.dumps([tenant, *namespace]).encode(), digest_size=8)
    hashes: list[int] = []
    start = 0
    while boundary := _BOUNDARY.search(text, start + BLOCK_BYTES):
        running.update(text[start : boundary.end()])
        start, digest = boundary.end(), int.from_bytes(running.digest())
        hashes += [digest + block for block in range(len(hashes), start // BLOCK_BYTES)]
    return hashes


def _prompt_text(fields: list[object]) -> bytearray:
    text = bytearray()
    for part in _parts(fields):
        for piece in _encoder.iterencode(part):
            text += piece[:_MAX_PROMPT_BYTES].encode(errors="replace")
            if len(text) >= _MAX_PROMPT_BYTES:
                return text[:_MAX_PROMPT_BYTES]
        text += b"\n"
    return text


def _parts(value: object) -> Iterator[object]:
    """Each tool, message, prompt, or page of token ids."""
    match value:
        case list([int(), *_]):
            for start in range(0, len(value), PAGE_TOKENS):
                yield value[start : start + PAGE_TOKENS]
        case list():
            for each in value:
                yield from _parts(each)
        case {"text": str(text)} if text.startswith(_BILLING_LINE):
            pass
        case _:
            yield value


T = TypeVar("T")

BLOCKS_PER_REQUEST = 4
"""An instance may have one more request than another for each so many blocks that only it has seen."""
MAX_LEAD = 4
"""In requests. Past it a popular prefix spreads to another instance, and then both have it."""
LOAD_COST = 4
"""In requests. A load takes seconds and may unload another model, so only a busy model gets a second copy."""
_REMEMBERED_BLOCKS = 32_768


@dataclass
class _InstanceLoad:
    requests: int = 0
    last_turn: int = 0
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the least recently sent first

    def shared_blocks(self, prefix: Prefix) -> int:
        return sum(1 for _ in takewhile(self.blocks.__contains__, prefix))

    def remember(self, prefix: Prefix) -> None:
        for block in reversed(prefix):  # so that a prompt is forgotten from its end
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > _REMEMBERED_BLOCKS:
            self.blocks.popitem(last=False)


class Router(Generic[T]):
    """An instance that has been restarted is a new object, of which nothing is known."""

    def __init__(self) -> None:
        self._records: WeakKeyDictionary[T, _InstanceLoad] = WeakKeyDictionary()
        self._turns = count(1)

    @contextmanager
    def route(self, prefix: Prefix, among: Sequence[T], cold: Collection[T] = ()) -> Iterator[T]:
        """Chooses an instance, which counts as having one more request until the block ends.

        Those that are `cold` would have to load the model, and have lost whatever they had cached for it.
        """
        records = [self._records.setdefault(instance, _InstanceLoad()) for instance in among]
        shared = [0 if each in cold else self._records[each].shared_blocks(prefix) for each in among]

        def cost(index: int) -> tuple[float, int]:
            lead = min((shared[index] - min(shared)) / BLOCKS_PER_REQUEST, MAX_LEAD)
            load = LOAD_COST if among[index] in cold else 0
            return records[index].requests - lead + load, records[index].last_turn

        chosen = min(range(len(among)), key=cost)
        record = records[chosen]
        record.remember(prefix)
        record.last_turn = next(self._turns)
        record.requests += 1
        try:
            yield among[chosen]
        finally:
            record.requests -= 1
