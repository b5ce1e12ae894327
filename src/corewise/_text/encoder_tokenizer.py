"""Texts, and pairs of them, as an encoder takes them: framed by its special tokens, within its context."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from corewise._errors import CorewiseError
from corewise._text.backend import open_backend
from corewise._text.tokenizer import reporting_errors
from corewise._text.vocabularies import TokenizerSpec

_BERT_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "MPNetTokenizer")
_BERT_SETTINGS = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
_BERT_SETTINGS |= {"tokenize_chinese_chars": "handle_chinese_chars"}

_CHARACTERS_PER_TOKEN = 16
"""A text longer than this many times the context is tokenized only as far as needed."""
_TOKENS_PER_CUT = 256
"""An upper bound on the tokens that cutting a text changes."""


class Body(NamedTuple):
    """A text's ids, without special tokens around them."""

    ids: list[int]
    is_whole: bool = True
    """If not, the text has more tokens than these, which are already too many."""


class PairFrame(NamedTuple):
    before: list[int]
    between: list[int]
    after: list[int]
    second_type_from: int | None
    """How many tokens after the first text still have its type. None if both texts have one type."""


class EncoderTokenizer:
    """As in sentence-transformers, the name of a special token in a text stands for that token."""

    def __init__(self, spec: TokenizerSpec, *, lowercases: bool = False) -> None:
        self._name, self._keeps_end = spec.name, spec.config.get("truncation_side") == "left"
        with reporting_errors("load", self._name):
            self._encoder = open_backend(_with_casing(spec, lowercases).definition, spec.config).encoder
            bare, framed = (self._encoder.encode("a", add_special_tokens=add).ids for add in (False, True))
        start = _find(bare, framed, 0)
        self.before: list[int] = framed[:start]
        self.after: list[int] = framed[start + len(bare) :]
        stated = spec.config.get("model_max_length")
        self.max_tokens = stated if type(stated) is int and stated > 0 else None

    def token_id(self, token: str) -> int:
        if (found := self._encoder.token_to_id(token)) is None:
            raise CorewiseError(f"{self._name} has no token {token!r}, which this model needs.")
        return int(found)

    def pair_frame(self) -> PairFrame:
        with reporting_errors("encode a pair with", self._name):
            (first, _), (second, _) = self.bodies(["a", "b"], 8)
            framed = self._encoder.encode_batch([("a", "b")], add_special_tokens=True)[0]
        ids, types = framed.ids, framed.type_ids
        end = _find(first, ids, 0) + len(first)
        start = _find(second, ids, end)
        frame = ids[: end - len(first)], ids[end:start], ids[start + len(second) :]
        return PairFrame(*frame, types.index(1) - end if 1 in types else None)

    def bodies(self, texts: Sequence[str], context: int) -> list[Body]:
        """The library takes 400 bytes for each token, so a far too long text is never encoded whole."""
        enough = context + _TOKENS_PER_CUT
        found = self._encode([self.kept(text, _CHARACTERS_PER_TOKEN * enough) for text in texts])
        return [self._extended(text, ids, enough) for text, ids in zip(texts, found, strict=True)]

    def kept(self, items: Any, count: int) -> Any:
        """What truncation leaves of a text or of its ids."""
        return items[max(len(items) - count, 0) :] if self._keeps_end else items[:count]

    def _extended(self, text: str, ids: list[int], enough: int) -> Body:
        characters = _CHARACTERS_PER_TOKEN * enough
        while characters < len(text):
            if len(ids) > enough:
                return Body(self.kept(ids, len(ids) - _TOKENS_PER_CUT), is_whole=False)
            characters *= 2
            (ids,) = self._encode([self.kept(text, characters)])
        return Body(ids)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encode = getattr(self._encoder, "encode_batch_fast", self._encoder.encode_batch)  # with no offsets
        with reporting_errors("encode a text with", self._name):
            return [each.ids for each in encode(texts, add_special_tokens=False)]


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps. The longer is cut until they are equal, and then both."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def _find(part: list[int], whole: list[int], start: int) -> int:
    return next((at for at in range(start, len(whole)) if whole[at : at + len(part)] == part), start)


def _with_casing(spec: TokenizerSpec, lowercases: bool) -> TokenizerSpec:
    """transformers builds BERT's normalizer from the config, where tokenizer.json may say otherwise."""
    is_bert = str(spec.config.get("tokenizer_class")).removesuffix("Fast") in _BERT_CLASSES
    if not (is_bert or lowercases):
        return spec
    definition = json.loads(spec.text)
    steps = [definition["normalizer"]] if definition.get("normalizer") else []
    if is_bert and steps and steps[0]["type"] == "BertNormalizer":
        steps[0] |= {own: spec.config[key] for key, own in _BERT_SETTINGS.items() if key in spec.config}
    steps = [{"type": "Lowercase"}] * lowercases + steps
    definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return replace(spec, definition=json.dumps(definition))
