"""As much of the Protocol Buffers wire format as a SentencePiece model needs."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

Value = TypeVar("Value", int, bytes)


def fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Each field's number and value: a varint as an integer, and any other as its bytes."""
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


def get(message: Mapping[int, int | bytes], number: int, default: Value) -> Value:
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
