"""A model's tokenizer, and incremental detokenization with stop strings."""

import codecs
import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import filterfalse, pairwise, takewhile
from typing import Self

from corewise._errors import ContextError, CorewiseError
from corewise._text.backend import ByteDecoder, named_tokens, open_backend
from corewise._text.taint import ControlTokenGuard, is_marker, plain, shadow_of
from corewise._text.vocabularies import TokenizerSource, TokenizerSpec, read_spec

# Before 1.0, `tokenizers` releases the GIL only for a batch. Text this long would hold it for a millisecond.
_LONG_TEXT_CHARACTERS = 2000
_SLICE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 256
"""An upper bound on the tokens that splitting a text in two adds to its count."""


class Tokenizer:
    """A model's tokenizer. Whatever walks the whole vocabulary is lazy, to keep start-up short."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self._name, config = spec.name, spec.config
        with reporting_errors("load", self._name):
            backend = open_backend(spec.definition, config)
            self._decoder = ByteDecoder.of(backend.decoder)
            bare, wrapped = (backend.encoder.encode("a", add_special_tokens=add).ids for add in (False, True))
            ids = {role: backend.encoder.token_to_id(text) for role, text in named_tokens(config).items()}
        self._encoder = backend.encoder
        self._rewrite = spec.rewrite
        self._added = {token_id: token.content for token_id, token in backend.added_tokens.items()}
        self._bytes: dict[int, bytes] = {}

        named = {role: token_id for role, token_id in ids.items() if token_id is not None}
        flagged = (token_id for token_id, token in backend.added_tokens.items() if token.special)
        ends = [named.get("eos_token"), *map(self._encoder.token_to_id, spec.ends)]
        self.eos_token_ids: frozenset[int] = frozenset(token for token in ends if token is not None)
        self.special_token_ids: frozenset[int] = self.eos_token_ids.union(flagged, named.values())
        markers = [*filter(is_marker, self._added.values()), *spec.markers]
        marked = (token for token in map(self._encoder.token_to_id, markers) if token is not None)
        self.control_ids: frozenset[int] = self.special_token_ids.union(marked)
        """The tokens that only a chat template may write."""
        # Many configs name a BOS that their model never sees. What counts is whether encoding adds one.
        self.prefix_ids: list[int] = list(takewhile(lambda token: token not in bare, wrapped))
        self.bos_token_id: int | None = self.prefix_ids[0] if self.prefix_ids else None
        self.drops_leading_space = self._decoder.drops_leading_space
        self.infill_tokens = spec.infill_tokens

    @classmethod
    def load(cls, source: TokenizerSource) -> Self:
        """From a model's folder, or what was read from its file."""
        return cls(read_spec(source))

    def encode(self, text: str, *, add_special_tokens: bool, limit: int | None = None) -> list[int]:
        """The ids of `text`, in which the names of special tokens stand for those tokens.

        A text whose length or whose start shows that it needs more than `limit` tokens is refused early.
        Any other is encoded whole, and the caller has its exact count to check.
        """
        self._check(text, limit)
        ids = self._encode(text, add_special_tokens=add_special_tokens)
        count = len(self.prefix_ids)
        return ids[count:] if add_special_tokens and ids[: 2 * count] == 2 * self.prefix_ids else ids

    def encode_chat(self, prompt: str, *, limit: int | None = None) -> list[int]:
        """A rendered chat's ids, with one BOS if the template writes it, the tokenizer adds it, or both."""
        ids = self.encode_traced(prompt, limit=limit)
        return ids if ids[:1] == self.prefix_ids[:1] else self.prefix_ids + ids

    def encode_traced(self, prompt: str, *, limit: int | None = None, continues: bool = False) -> list[int]:
        """The ids of a text in which only trusted characters can spell a control token.

        One that `continues` another gets no prefix space.
        """
        text, shadow = plain(prompt), shadow_of(prompt)
        self._check(text, limit)
        for cuts in self._control_guard.cuts(text, shadow):
            first, *others = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
            ids = self._encode_continuation(first) if continues else self._encode(first)
            for piece in others:
                ids += self._encode_continuation(piece)
            forged = self._control_guard.first_forged(ids, self._rewrite(shadow) if self._rewrite else shadow)
            if forged is None:
                return ids
        raise CorewiseError(
            f"The chat holds text that {self._name} can only encode as the control token {forged!r:.100}. "
            "Remove it."
        )

    def ids_of(self, tokens: Iterable[str]) -> list[int]:
        """Of those that the vocabulary has, as it spells them."""
        return [token_id for token_id in map(self._encoder.token_to_id, tokens) if token_id is not None]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens, and with U+FFFD for bytes that are not UTF-8."""
        data = b"".join(self.token_bytes(token) for token in ids if token not in self.special_token_ids)
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.drops_leading_space else text

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes: its name if it is special, and none for the ids that pad a model's vocabulary."""
        data = self._bytes.get(token_id)
        if data is None:
            token = self._encoder.id_to_token(token_id) if 0 <= token_id < 2**32 else None
            data = self._bytes[token_id] = self._decoder.to_bytes(token or "", added=token_id in self._added)
        return data

    def all_bytes(self, vocab_size: int) -> list[bytes]:
        """`token_bytes` of every id below `vocab_size`, without keeping them."""
        to_bytes, tokens = self._decoder.to_bytes, map(self._encoder.id_to_token, range(vocab_size))
        return [to_bytes(token or "", added=index in self._added) for index, token in enumerate(tokens)]

    def missing_ids(self, vocab_size: int) -> list[int]:
        """The ids below `vocab_size` that have no token: padding rows of a model's head, and holes."""
        return list(filterfalse(self._encoder.id_to_token, range(vocab_size)))

    @cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return int(max(self._encoder.get_vocab().values(), default=-1)) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers exactly when every id has the same bytes in both."""
        ids: Sequence[int] = range(self._encoder.get_vocab_size())
        if not all(tokens := self.all_bytes(len(ids))):  # there are holes, and so larger ids
            ids = sorted(self._encoder.get_vocab().values())
            tokens = list(map(self.token_bytes, ids))
        return hashlib.sha256(array("I", [*ids, *map(len, tokens)]).tobytes() + b"".join(tokens)).hexdigest()

    def _check(self, text: str, limit: int | None) -> None:
        if limit is not None and len(text) > limit and (fewest := len(text) // self._longest_token) > limit:
            raise _too_long(fewest, text, limit)
        check_unicode(text, "The prompt")
        if limit is not None and len(text) > max(limit, 2 * _SLICE_CHARACTERS):
            self._count_in_slices(text, limit)

    def _count_in_slices(self, text: str, limit: int) -> None:
        """The library takes 400 bytes for each token, so a text far past the limit is never encoded whole."""
        fewest = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            fewest += len(self._encode(text[start : start + _SLICE_CHARACTERS])) - _TOKENS_PER_CUT
            if fewest > limit:
                raise _too_long(fewest, text, limit)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        if self._rewrite:
            text = self._rewrite(text)
        with reporting_errors("encode the prompt with", self._name):
            if len(text) < _LONG_TEXT_CHARACTERS:
                encoding = self._encoder.encode(text, add_special_tokens=add_special_tokens)
            else:
                [encoding] = self._encoder.encode_batch([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def _encode_continuation(self, text: str) -> list[int]:
        """Encodes without the prefix space that many tokenizers add, which an anchor character absorbs."""
        for anchor, head in self._anchors.items():
            ids = self._encode(anchor + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self._encode(text)

    @cached_property
    def _anchors(self) -> dict[str, list[int]]:
        """Characters that seldom merge with what follows them, and their ids."""
        return {anchor: self._encode(anchor) for anchor in "0\n"}

    @cached_property
    def _control_guard(self) -> ControlTokenGuard:
        """Leaves out one-byte tokens: text needs them, even where a config makes one the padding token."""
        ids = (token_id for token_id in self.control_ids if len(self.token_bytes(token_id)) > 1)
        names = {token: self._added.get(token) or self._encoder.id_to_token(token) for token in ids}
        unknown_ids = self._encode("\U0010ffff")
        with reporting_errors("load", self._name):
            return ControlTokenGuard(names, unknown_ids)

    @cached_property
    def _longest_token(self) -> int:
        """An upper bound on the characters of text that one token covers."""
        return max(map(len, self._encoder.get_vocab()), default=1)


def _too_long(fewest: int, text: str, limit: int) -> ContextError:
    return ContextError(
        f"The prompt has at least {fewest:,} tokens ({len(text):,} characters), "
        f"and the context holds {limit:,}. Shorten it."
    )


@contextmanager
def reporting_errors(action: str, name: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # some damage makes the library panic, which is not an Exception
        raise CorewiseError(
            f"Cannot {action} {name}: {error}. If it or its config is damaged, fetch them again."
        ) from None


def check_unicode(text: str, subject: str) -> None:
    """Refuses lone surrogates, which Python makes of undecodable arguments and JSON of stray escapes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CorewiseError(
            f"{subject} is not valid Unicode: character {error.start:,} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}. Pass it as UTF-8 text."
        ) from None


class IncrementalDetokenizer:
    """Turns one sequence's tokens into text deltas, holding back partial characters and stop strings.

    It keeps no other text, so a token costs the same however long the output is.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        prompt: Sequence[int] = (),
        *,
        skip_special_tokens: bool = False,
        continues: bool = False,
    ) -> None:
        """`prompt` is what the output follows. Leave it empty for an answer that stands alone.

        An output that `continues` a text keeps its first space, whatever the prompt ends with.
        """
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stop):
            raise CorewiseError("Each stop must be a string of at least one character.")
        self._initials = {string[0] for string in self._stop}
        self._tokenizer = tokenizer
        self._hidden = tokenizer.eos_token_ids
        if skip_special_tokens:
            self._hidden = self._hidden | tokenizer.special_token_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        starts_afresh = not continues and (len(prompt) == 0 or prompt[-1] in tokenizer.special_token_ids)
        self._drop_space = starts_afresh and tokenizer.drops_leading_space
        self.stop_string: str | None = None
        """The one that has ended the text."""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show. After a stop string there is no more."""
        if self.stopped or token_id in self._hidden:
            return self._push_hidden(token_id)
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if text and self._drop_space:
            text, self._drop_space = text.removeprefix(" "), False
        return self._release(text) if self._stop else text

    def flush(self) -> str:
        """What is still held when the output ends. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _push_hidden(self, token_id: int) -> str:
        """A skipped token has no text, nor has an end token under `ignore_eos`. A stop may still name it."""
        if (name := self._tokenizer.token_bytes(token_id).decode(errors="replace")) not in self._stop:
            return ""
        text = self.flush()
        self.stop_string = self.stop_string or name
        return text

    def _release(self, text: str) -> str:
        text = self._held + text
        if matches := [(start, string) for string in self._stop if (start := text.find(string)) >= 0]:
            (start, self.stop_string), self._held = min(matches), ""
            return text[:start]
        safe = self._start_of_partial_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _start_of_partial_stop(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials and any(string.startswith(text[start:]) for string in self._stop):
                return start
        return len(text)
