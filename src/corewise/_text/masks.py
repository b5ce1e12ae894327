"""Token masks: llguidance's index of a vocabulary, and the ban on repeated JSON keys.

A JSON parser keeps only the last value of a repeated key, so a repeat loses data and can undo minProperties.
"""

import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np
from numpy.typing import NDArray

from corewise._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


class TokenTrie:
    """llguidance's index of a model's `size` tokens, with masks of the end tokens and of the rest."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: frozenset[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.size = size
        self.end_ids = end_ids
        is_end = np.isin(np.arange(size), list(end_ids))
        self.end_mask, self.text_mask = _pack(is_end), _pack(~is_end)
        self.native = LLTokenizer(TokenizerWrapper(_Adapter(tokenizer, size, end_ids)))


_tries: WeakKeyDictionary[Tokenizer, dict[object, TokenTrie]] = WeakKeyDictionary()


def token_trie(tokenizer: Tokenizer, size: int, end_ids: frozenset[int]) -> TokenTrie:
    """Building one reads the whole vocabulary, so it is kept for as long as its tokenizer lives."""
    tries = _tries.setdefault(tokenizer, {})
    if (size, end_ids) not in tries:
        tries[size, end_ids] = TokenTrie(tokenizer, size, end_ids)
    return tries[size, end_ids]


class _Adapter:
    """What `TokenizerWrapper` reads. Taking the bytes from `Tokenizer` makes masks agree with streams."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: frozenset[int]) -> None:
        textless = tokenizer.special_token_ids | end_ids
        self.tokens = [b"" if id in textless else data for id, data in enumerate(tokenizer.all_bytes(size))]
        self._single_bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        self._tokenizer = proxy(tokenizer)
        # llguidance needs an end token even where a model has none, so it gets one that no mask shows.
        self.tokens.append(b"<end>")
        self.bos_token_id, self.eos_token_id, self.special_token_ids = None, size, [size]

    def __call__(self, data: bytes) -> list[int]:
        """Tokens with exactly these bytes: the usual ones if possible, else one for each byte."""
        for context in ("", "\n"):  # SentencePiece puts a space first, so that has to come before the context
            ids = self._tokenizer.encode(context + data.decode(), add_special_tokens=False)
            if max(ids, default=0) < self.eos_token_id:
                for start in range(3):
                    if b"".join(self.tokens[token] for token in ids[start:]) == data:
                        return list(ids[start:])
        return [self._single_bytes.get(byte, self.eos_token_id) for byte in data]


def _pack(bits: NDArray[np.bool_]) -> NDArray[np.int32]:
    """As a token mask: `int32[ceil(tokens / 32)]`, least significant bit first."""
    return np.packbits(np.pad(bits, (0, -bits.size % 32)), bitorder="little").view(np.int32)


_RECENT_POSITIONS = 64  # more than a run of draft tokens
_QUOTE, _BACKSLASH, _COMMA, _OPEN_BRACE, _OPEN_BRACKET = b'"\\,{['


class JsonPosition(NamedTuple):
    """The state of a scan through JSON text: enough to tell whether a key repeats."""

    outer: "JsonPosition | None" = None
    keys: tuple[bytes, ...] | None = None
    """The innermost container's keys so far, quoted and sorted. None unless it is an object."""
    key: bytes | None = None
    """The partial key being written: empty where a key must come next, None elsewhere."""
    quoted: bool = False
    escaped: bool = False

    def after(self, data: bytes) -> "JsonPosition | None":
        """The position after `data`, or None if that repeats a key."""
        outer, keys, key, quoted, escaped = self
        for byte in data:
            if key is not None and (quoted or byte == _QUOTE):
                key += bytes([byte])
            if escaped or (quoted and byte != _QUOTE):
                escaped = not escaped and byte == _BACKSLASH
            elif byte == _QUOTE:
                quoted = not quoted
                if not quoted and key is not None and keys is not None:
                    index = bisect_left(keys, key)
                    if keys[index : index + 1] == (key,):
                        return None
                    keys, key = (*keys[:index], key, *keys[index:]), None
            elif byte == _COMMA and keys is not None:
                key = b""
            elif byte in (_OPEN_BRACE, _OPEN_BRACKET):
                outer = JsonPosition(outer, keys)
                keys, key = ((), b"") if byte == _OPEN_BRACE else (None, None)
            elif byte in b"}]" and outer:
                keys, key = outer.keys, None
                outer = outer.outer
        return JsonPosition(outer, keys, key, quoted, escaped)

    def repeats(self) -> Iterator[bytes]:
        """Each suffix that would complete the partial key as a duplicate."""
        if self.keys and self.key is not None:
            for index in range(bisect_left(self.keys, self.key), len(self.keys)):
                if not self.keys[index].startswith(self.key):
                    return
                yield self.keys[index][len(self.key) :]

    @property
    def may_repeat(self) -> bool:
        return any(self.repeats())


class KeyGuard:
    """Removes from a grammar's mask the tokens that repeat a key. Sequences may share one."""

    def __init__(self, tokenizer: Tokenizer, trie: TokenTrie, *, lookahead: bool) -> None:
        if trie not in _indexes:
            _indexes[trie] = _TokenIndex([tokenizer.token_bytes(token) for token in range(trie.size)])
        self._index, self._lookahead = _indexes[trie], lookahead

    def advance(self, position: JsonPosition, token: int, in_free_text: bool) -> JsonPosition:
        data = self._index.tokens[token]
        if in_free_text:  # JSON can only begin at a brace in this very token
            position, data = JsonPosition(), b"".join(data.partition(b"{")[1:])
        return position.after(data) or JsonPosition()

    def restrict(self, mask: NDArray[np.int32], position: JsonPosition, parser: "LLMatcher") -> None:
        if position.outer is None or self.in_free_text(mask):
            return
        viable: dict[JsonPosition, bool] = {}
        for token, reached in self._tokens_near_repeats(position, mask).items():
            if reached is None or not self._has_new_key(parser, token, reached, viable):
                mask.view(np.uint32)[token // 32] &= ~np.uint32(1 << token % 32)

    def in_free_text(self, mask: NDArray[np.int32]) -> bool:
        """Reasoning and plain answers may hold control characters, and JSON may not."""
        return _allowed(self._index.control, mask).size > 0

    def _tokens_near_repeats(
        self, position: JsonPosition, mask: NDArray[np.int32]
    ) -> dict[int, JsonPosition | None]:
        """The allowed tokens that repeat a key or, with lookahead, may lead to that, and where each ends."""
        index = self._index
        if not self._lookahead:
            crossing = index.whole_keys
        else:
            crossing = index.quote_then_comma if position.quoted else index.separators
        candidates = set(_allowed(crossing, mask).tolist())
        endings = list(position.repeats())
        candidates.update(*map(index.starting_with, endings))
        if self._lookahead:
            candidates.update(index.prefixes_of(endings))
        allowed = _allowed(np.fromiter(candidates, np.int64), mask).tolist()
        reached = {token: position.after(index.tokens[token]) for token in allowed}
        return {t: end for t, end in reached.items() if end is None or (self._lookahead and end.may_repeat)}

    def _has_new_key(
        self, parser: "LLMatcher", token: int, start: JsonPosition, viable: dict[JsonPosition, bool]
    ) -> bool:
        """Searches the grammar, depth first, for a continuation of `token` that is no duplicate key."""
        twice = start.after(self._index.tokens[token])
        if twice and not twice.may_repeat and parser.validate_tokens([token, token]) == 2:
            return True  # a guess that is right for most patterns, and far cheaper than a mask
        pending, path, found = [(0, token, start)], list[JsonPosition](), False
        while pending and not found:
            depth, token, position = pending.pop()
            if len(path) > depth:
                parser.rollback(len(path) - depth)
                del path[depth:]
            if position in viable:
                found = viable[position]
                continue
            parser.consume_token(token)
            path.append(position)
            viable[position] = False
            if position.after(parser.compute_ff_bytes()) is None:
                continue
            mask = np.frombuffer(parser.compute_bitmask(), np.int32)
            near_repeats = self._tokens_near_repeats(position, mask)
            found = int(np.count_nonzero(np.unpackbits(mask.view(np.uint8)))) > len(near_repeats)
            pending += ((depth + 1, each, end) for each, end in near_repeats.items() if end)
        if path:
            parser.rollback(len(path))
        if found:
            viable |= dict.fromkeys(path, True)
        return found


class KeyTracker:
    """One sequence's `JsonPosition`, with rollback.

    A position holds a copy of the keys so far, so only the latest few are kept. Older ones are recomputed.
    """

    def __init__(self, guard: KeyGuard, start: JsonPosition) -> None:
        self._guard, self._start = guard, start
        self._steps: list[tuple[int, bool]] = []  # each token, and whether it came in free text
        self._recent = deque([start], _RECENT_POSITIONS)

    def restrict(self, mask: NDArray[np.int32], parser: "LLMatcher") -> None:
        self._guard.restrict(mask, self._recent[-1], parser)

    def advance(self, token: int, mask: NDArray[np.int32]) -> None:
        """`mask` is the one that allowed `token`."""
        self._steps.append((token, self._guard.in_free_text(mask)))
        self._recent.append(self._guard.advance(self._recent[-1], *self._steps[-1]))

    def rollback(self, count: int) -> None:
        del self._steps[len(self._steps) - count :]
        if count < len(self._recent):
            for _ in range(count):
                self._recent.pop()
            return
        self._recent = deque([self._start], _RECENT_POSITIONS)
        for step in self._steps:
            self._recent.append(self._guard.advance(self._recent[-1], *step))


class _TokenIndex:
    """Looks tokens up by prefix, and lists those that contain the punctuation around a JSON key."""

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = tokens
        self._ids = sorted(range(len(self.tokens)), key=self.tokens.__getitem__)
        self._sorted = [self.tokens[token] for token in self._ids]
        self._longest = max(map(len, self.tokens))
        self.control = self._matching(rb"^[\x01-\x08]$")
        self.whole_keys = self._matching(rb'(?s)".*"')
        self.quote_then_comma = self._matching(rb'(?s)".*,')
        self.separators = self._matching(rb'[",]|^\s+$')

    def starting_with(self, data: bytes) -> list[int]:
        return self._ids[bisect_left(self._sorted, data) : bisect_left(self._sorted, data + b"\xff")]

    def prefixes_of(self, texts: Iterable[bytes]) -> Iterator[int]:
        prefixes = {text[:end] for text in texts for end in range(1, min(len(text), self._longest) + 1)}
        for prefix in prefixes:
            yield from self._ids[bisect_left(self._sorted, prefix) : bisect_right(self._sorted, prefix)]

    def _matching(self, pattern: bytes) -> NDArray[np.int64]:
        return np.flatnonzero(list(map(bool, map(re.compile(pattern).search, self.tokens))))


_indexes: WeakKeyDictionary[TokenTrie, _TokenIndex] = WeakKeyDictionary()


def _allowed(tokens: NDArray[np.int64], mask: NDArray[np.int32]) -> NDArray[np.int64]:
    return np.compress(mask[tokens // 32] >> tokens % 32 & 1 == 1, tokens)
