"""Reading files that other people wrote, and the paths that they give."""

from corewise._files.json_lines import Line, read_lines
from corewise._files.paths import check_output, given_path, unwritable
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
    without_repeats,
)

__all__ = [
    "MAX_JSON_BYTES", "MAX_JSON_DEPTH", "Line", "check_output", "decode_text", "detect_encoding",
    "given_path", "is_file", "open_regular", "parse_json", "read_json", "read_lines", "read_text",
    "unwritable", "without_repeats",
]  # fmt: skip
