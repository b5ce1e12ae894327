"""How a vocabulary writes bytes.

The library decodes only to text, where half a character is lost. Streams and grammars need the bytes.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

# Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
BYTE_LEVEL_ALPHABET = [chr(code) for code in (*range(256), *_TO_LATIN_1) if code not in _UNPRINTABLE]
_FROM_LATIN_1 = {byte: code for code, byte in _TO_LATIN_1.items()}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


def bytes_to_unicode(data: bytes) -> str:
    """As byte-level BPE writes them."""
    return data.decode("latin-1").translate(_FROM_LATIN_1)


@dataclass
class Spelling:
    byte_level: bool = False  # one character per byte, as in GPT-2
    byte_fallback: bool = False  # `<0xE6>` is one byte, as in SentencePiece
    space: str = " "  # the mark that stands for a space
    drops_leading_space: bool = False  # encoding puts a space before the text, and decoding removes it

    @classmethod
    def of(cls, decoder: Mapping[str, Any]) -> Self:
        """Reads the `decoder` of a tokenizer.json."""
        spelling = cls()
        for step in decoder.get("decoders", [decoder]):
            match step:
                case {"type": "ByteLevel"}:
                    spelling.byte_level = True
                case {"type": "ByteFallback"}:
                    spelling.byte_fallback = True
                case {"type": "Replace", "pattern": {"String": mark}, "content": " "}:
                    spelling.space = mark
                case {"type": "Metaspace", "replacement": mark}:
                    spelling.space = mark
                    spelling.drops_leading_space = step.get("prepend_scheme") != "never"
                case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                    spelling.drops_leading_space = count == 1
                case {"type": "Fuse"}:
                    pass
                case _:
                    raise ValueError(
                        f"its decoder is {step.get('type', 'missing')}, "
                        "and only byte-level BPE and SentencePiece decoders are supported"
                    )
        return spelling

    def to_bytes(self, token: str, *, added: bool) -> bytes:
        """Added tokens are matched in the raw text, so they are not written byte by byte."""
        if self.byte_level and not added:
            characters = token.translate(_TO_LATIN_1)
            if max(characters, default="") <= "\xff":
                return characters.encode("latin-1")
        if self.byte_fallback and (fallback := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(fallback[1])
        return token.replace(self.space, " ").encode()
