"""A tokenizer in the form that llguidance searches."""

import weakref

import numpy as np
from numpy.typing import NDArray

from corewise._text.tokenizer import Tokenizer


class TokenTrie:
    """llguidance's index of a model's `size` tokens, with masks of the end tokens and of the rest."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: frozenset[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.size = size
        self.end_ids = end_ids
        is_end = np.isin(np.arange(size), list(end_ids))
        self.end_mask, self.text_mask = _pack(is_end), _pack(~is_end)
        self.native = LLTokenizer(TokenizerWrapper(_Adapter(tokenizer, size, end_ids)))


_tries: weakref.WeakKeyDictionary[Tokenizer, dict[object, TokenTrie]] = weakref.WeakKeyDictionary()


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
        self.tokens = [b"" if token in textless else tokenizer.token_bytes(token) for token in range(size)]
        self._single_bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        self._tokenizer = weakref.proxy(tokenizer)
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
    return np.packbits(np.pad(bits, (0, -bits.size % 32)), bitorder="little").view(np.int32)
