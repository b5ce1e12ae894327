"""SentencePiece's tokenizer.model. The field numbers are those of its sentencepiece_model.proto."""

import base64
import math
import re
import struct
from collections.abc import Iterator, Mapping
from typing import TypeVar

from corewise._text.taint import is_marker
from corewise._text.vocabularies import pieces
from corewise._text.vocabularies.vocabulary import Json, TokenType, Vocabulary, split

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_IS_SUFFIX, _BOS_PIECE, _EOS_PIECE = 3, 24, 46, 47
_CHARACTER_MAP, _DUMMY_PREFIX, _TRIMS_SPACES, _MARKS_SPACES = 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

_FieldValue = TypeVar("_FieldValue", int, bytes)


class SentencePiece:
    """A parsed model. Add to its `vocabulary`, and then take its `pipeline`."""

    def __init__(self, data: bytes) -> None:
        self.vocabulary = Vocabulary([], [])
        self._scores: dict[str, float] = {}  # of the pieces that ordinary text is cut into
        self._user_defined: list[str] = []  # user-defined pieces, which are never cut
        self._trainer: dict[int, int | bytes] = {}
        self._normalizer: dict[int, int | bytes] = {}
        for number, value in _fields(data):
            if number == _PIECE and isinstance(value, bytes):
                self._add_piece(dict(_fields(value)))
            elif number in (_TRAINER, _NORMALIZER) and isinstance(value, bytes):
                (self._trainer if number == _TRAINER else self._normalizer).update(_fields(value))
        # The pieces come first, so a file that is cut short can still parse.
        if not (self._scores and self._trainer and self._normalizer):
            raise ValueError("it is not a whole SentencePiece model")
        self._algorithm = _field(self._trainer, _ALGORITHM, _UNIGRAM)
        if self._algorithm not in (_UNIGRAM, _BPE):
            raise ValueError("it is a word or character model, and only BPE and unigram are supported")
        if _field(self._trainer, _SPACE_IS_SUFFIX, 0) or not _field(self._normalizer, _MARKS_SPACES, 1):
            raise ValueError(f"only models that put {pieces.SPACE} before each word are supported")
        self.adds_space: bool = bool(_field(self._normalizer, _DUMMY_PREFIX, 1))

    def named_tokens(self) -> dict[str, str]:
        names = {
            "bos_token": _field(self._trainer, _BOS_PIECE, b"<s>").decode(),
            "eos_token": _field(self._trainer, _EOS_PIECE, b"</s>").decode(),
        }
        return {role: token for role, token in names.items() if token in self.vocabulary.tokens}

    def markers(self) -> list[str]:
        """The user-defined pieces that are control tokens, such as Gemma's `<start_of_turn>`."""
        return [piece for piece in self._user_defined if is_marker(piece)]

    def pipeline(self, prefix: pieces.PrependScheme) -> Json:
        """User-defined pieces are not made added tokens, because the text after those would get a space."""
        if self._algorithm == _UNIGRAM:
            return pieces.spacing(prefix, self._normalizers()) | {"model": self._unigram()}
        model = pieces.bpe(self.vocabulary, self._scores) | {"ignore_merges": bool(self._user_defined)}
        return pieces.spacing(prefix, self._normalizers(), self._splits()) | {"model": model}

    def _add_piece(self, piece: Mapping[int, int | bytes]) -> None:
        text, token_type = _field(piece, _TEXT, b"").decode(), TokenType(_field(piece, _TYPE, 1))
        packed = _field(piece, _SCORE, bytes(4))
        score = struct.unpack("<f", packed)[0] if len(packed) == 4 else math.nan
        if not (text and math.isfinite(score)):
            raise ValueError(f"piece {len(self.vocabulary.tokens)} lacks its text or a finite score")
        if token_type == TokenType.NORMAL:
            self._scores[text] = score
        elif token_type == TokenType.USER_DEFINED:
            self._user_defined.append(text)
            token_type = TokenType.NORMAL
        self.vocabulary.put(len(self.vocabulary.tokens), text, token_type)

    def _normalizers(self) -> list[Json]:
        steps: list[Json] = []
        if table := _field(self._normalizer, _CHARACTER_MAP, b""):
            if not 0 < int.from_bytes(table[:4], "little") <= len(table) - 4:
                raise ValueError("its normalizer's table is cut short")
            steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
        if _field(self._normalizer, _TRIMS_SPACES, 1):
            steps += [pieces.replace(" {2,}", " ", "Regex"), pieces.replace(r"\A | \z", "", "Regex")]
        return steps

    def _splits(self) -> list[Json]:
        if not self._user_defined:
            return []
        longest_first = sorted(self._user_defined, key=len, reverse=True)
        literals = (re.sub(r"\W", lambda match: f"\\x{{{ord(match[0]):x}}}", text) for text in longest_first)
        return [split("|".join(literals))]

    def _unigram(self) -> Json:
        """The library may cut text into any piece that it has, so the others get a score that never wins."""
        vocabulary = self.vocabulary
        if TokenType.UNKNOWN not in vocabulary.types:
            raise ValueError("it has no piece for unknown text")
        ids, lowest = vocabulary.ids(), min(-1.0, *self._scores.values())
        scores = self._scores | {text: 0.1 * (len(text.encode()) - 1) for text in self._user_defined}
        names = (token or f"[PAD{index}]" for index, token in enumerate(vocabulary.tokens))
        return {
            "type": "Unigram",
            "vocab": [(name, scores.get(name, lowest * (len(name) + 1))) for name in names],
            "unk_id": vocabulary.types.index(TokenType.UNKNOWN),
            "byte_fallback": pieces.has_bytes(ids),
        }


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The numbers and values of a protobuf message's fields: a varint as an integer, others as bytes."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        number, wire_type = divmod(key, 8)
        if number == 0 or (wire_type not in (_VARINT, _SIZED) and wire_type not in _FIXED_BYTES):
            raise ValueError("it is not a Protocol Buffers message")
        if wire_type == _VARINT:
            value, at = _varint(message, at)
            yield number, value
            continue
        size, at = _varint(message, at) if wire_type == _SIZED else (_FIXED_BYTES[wire_type], at)
        if at + size > len(message):
            raise ValueError("it ends in the middle of a field")
        yield number, message[at : at + size]
        at += size


def _field(message: Mapping[int, int | bytes], number: int, default: _FieldValue) -> _FieldValue:
    """A field, which must have the type of its default."""
    value = message.get(number, default)
    if not isinstance(value, type(default)):
        raise ValueError(f"field {number} of one of its messages has the wrong type")
    return value


def _varint(message: bytes, at: int) -> tuple[int, int]:
    if at < len(message) and message[at] < 0x80:
        return message[at], at + 1
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("it holds a number that does not end")
