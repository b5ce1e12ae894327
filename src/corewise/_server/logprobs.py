"""Log-probabilities, in the shape of chats and in the older one of completions."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from corewise._engine import Logprob
from corewise._text import Tokenizer


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """Parts of characters are spelled as OpenAI spells them. As U+FFFD they would all be one key."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(tokenizer: Tokenizer, logprobs: Iterable[Logprob]) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(tokenizer.token_bytes(token))
        return {"token": token_name(tokenizer, token), "logprob": logprob, "bytes": data}

    return [
        entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top.items()]}
        for each in logprobs
    ]


def completion_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], logprobs: Sequence[Logprob | None], offsets: list[int]
) -> dict[str, Any]:
    def top(each: Logprob) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in (*each.top.items(), (each.token_id, each.logprob)):
            named.setdefault(
                token_name(tokenizer, token), logprob
            )  # of two that are spelled alike, the likelier
        return named

    return {
        "tokens": [token_name(tokenizer, token) for token in tokens],
        "token_logprobs": [each and each.logprob for each in logprobs],
        "top_logprobs": [each and top(each) for each in logprobs],
        "text_offset": offsets,
    }


class TextOffsets:
    """Tells where in a text each of its tokens begins, in characters."""

    def __init__(self, tokenizer: Tokenizer, start: int, *, drops_space: bool) -> None:
        self._tokenizer, self._offset, self._drops_space = tokenizer, start, drops_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def offsets(self, tokens: Iterable[int], *, shows_ends: bool) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if shows_ends or token not in self._tokenizer.eos_token_ids:
                text = self._utf8.decode(self._tokenizer.token_bytes(token))
                self._offset += len(text.removeprefix(" ") if self._drops_space else text)
                self._drops_space &= not text
        return offsets
