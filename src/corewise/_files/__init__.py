"""Reading files that other people wrote, and the paths that they give."""

from corewise._files.json_lines import JsonLine, read_json_lines
from corewise._files.paths import check_output, unwritable, user_path
from corewise._files.text import (
    MAX_JSON_BYTES,
    MAX_JSON_DEPTH,
    decode_text,
    detect_encoding,
    is_file,
    open_regular,
    parse_json,
    read_json,
    read_text,
    reject_duplicate_keys,
)

__all__ = [
    "MAX_JSON_BYTES",
    "MAX_JSON_DEPTH",
    "JsonLine",
    "check_output",
    "decode_text",
    "detect_encoding",
    "is_file",
    "open_regular",
    "parse_json",
    "read_json",
    "read_json_lines",
    "read_text",
    "reject_duplicate_keys",
    "unwritable",
    "user_path",
]  # fmt: skip
