"""Incremental decoding with stop strings."""

import codecs
from collections.abc import Sequence

from corewise._errors import CorewiseError
from corewise._text.tokenizer import Tokenizer


class IncrementalDetokenizer:
    """Turns one sequence's tokens into pieces of text that never have to be taken back.

    It keeps only an unfinished character and the text that may yet become a stop string, so a token costs
    the same however long the output is.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), prompt: Sequence[int] = ()) -> None:
        """`prompt` is what the output continues. Leave it empty for an answer that stands alone."""
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stop):
            raise CorewiseError("Each stop must be a string of at least one character.")
        self._initials = {string[0] for string in self._stop}
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        starts_afresh = len(prompt) == 0 or prompt[-1] in tokenizer.special_token_ids
        self._drop_space = starts_afresh and tokenizer.drops_leading_space
        self.stopped = False

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show. After a stop string there is no more."""
        if self.stopped or token_id in self._tokenizer.eos_token_ids:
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
        """An end token has no text, even under `ignore_eos`, but a stop string may name it."""
        if self._tokenizer.token_bytes(token_id).decode(errors="replace") not in self._stop:
            return ""
        text, self.stopped = self.flush(), True
        return text

    def _release(self, text: str) -> str:
        text = self._held + text
        if matches := [start for string in self._stop if (start := text.find(string)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        safe = self._start_of_partial_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _start_of_partial_stop(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials and any(string.startswith(text[start:]) for string in self._stop):
                return start
        return len(text)
