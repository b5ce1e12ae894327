"""Finished responses, kept in memory for `previous_response_id`, `item_reference` and retrieval."""

import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

MAX_STORE_BYTES = 256 * 2**20
_OVERHEAD_BYTES = 500


class StoredResponse(NamedTuple):
    """One turn, so a conversation takes memory in step with its length. Its parts are JSON."""

    previous_id: str | None
    input: str
    """The messages and further tools that its request added."""
    output: str
    body: str

    @property
    def size_bytes(self) -> int:
        return _OVERHEAD_BYTES + sum(map(sys.getsizeof, self))


class ResponseStore:
    """Each API key is an `owner`, which sees only its own. Any thread may call.

    When it is full, the owner that holds most loses its least recently used response.
    """

    def __init__(self, limit_bytes: int = MAX_STORE_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._responses = defaultdict[Hashable, OrderedDict[str, StoredResponse]](OrderedDict)
        self._sizes_bytes = Counter[Hashable]()
        self._lock = threading.RLock()

    def put(self, owner: Hashable, id: str, response: StoredResponse) -> None:
        with self._lock:
            self._responses[owner][id] = response
            self._sizes_bytes[owner] += response.size_bytes
            self.conversation(owner, id)
            while self._sizes_bytes.total() > self._limit_bytes:
                [(largest, _)] = self._sizes_bytes.most_common(1)
                self.delete(largest, next(iter(self._responses[largest])))

    def get(self, owner: Hashable, id: str) -> StoredResponse | None:
        with self._lock:
            if response := self._responses[owner].get(id):
                self._responses[owner].move_to_end(id)
            return response

    def conversation(self, owner: Hashable, last_id: str) -> list[StoredResponse] | None:
        """The turns up to a response, or None if any is gone.

        They are used from last to first, so a conversation is evicted from its end and leaves no orphans.
        """
        turns: list[StoredResponse] = []
        id: str | None = last_id
        with self._lock:
            while id is not None:
                if (turn := self.get(owner, id)) is None:
                    return None
                turns.append(turn)
                id = turn.previous_id
        return turns[::-1]

    def delete(self, owner: Hashable, id: str) -> bool:
        with self._lock:
            if response := self._responses[owner].pop(id, None):
                self._sizes_bytes[owner] -= response.size_bytes
            return response is not None
