"""Parses a classification request: its uploaded files, which stay in memory, and `top_k`."""

import logging
import math
from typing import NamedTuple
from urllib.parse import parse_qsl

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from corewise._server.http.asgi import ApiError

MAX_IMAGES = 256
MAX_TOP_K = 1000
_DEFAULT_TOP_K = 5

_USAGE = "Send files as multipart/form-data, or one image as the body."

logging.getLogger("python_multipart").addHandler(logging.NullHandler())  # it logs what it also raises


class Upload(NamedTuple):
    file: str | None
    """The client's name for it, which is only ever sent back. A raw body has none."""
    data: bytes


def read_top_k(query: bytes) -> int:
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    if unknown := [name for name, _ in pairs if name != "top_k"]:
        message = f"{unknown[0]!r:.100} is not supported. The only parameter is top_k."
        raise ApiError(message, code="unsupported_parameter", param=unknown[0][:100])
    match [value for _, value in pairs]:
        case []:
            return _DEFAULT_TOP_K
        case [value] if value.isdecimal() and len(value) < 10 and 1 <= int(value) <= MAX_TOP_K:
            return int(value)
    message = f"top_k must be given once, as a whole number from 1 to {MAX_TOP_K:,}."
    raise ApiError(message, code="invalid_value", param="top_k")


def read_uploads(content_type: str, body: bytes) -> list[Upload]:
    """A multipart form's files. Any other body is one image, whatever its type: curl says URL-encoded."""
    kind, options = parse_options_header(content_type)
    if kind == b"multipart/form-data":
        uploads = _read_form(body, options.get(b"boundary"))
    elif kind == b"application/json" and body.lstrip().startswith((b"{", b"[")):
        raise ApiError(
            f"JSON is not read, nor are URLs or base64. {_USAGE}", status=415, code="unsupported_body"
        )
    else:
        uploads = [Upload(None, body)] if body else []
    if not uploads:
        raise ApiError(f"The request has no image. {_USAGE}", code="no_image")
    return uploads


def _read_form(body: bytes, boundary: bytes | None) -> list[Upload]:
    if not boundary:
        raise _malformed("Its Content-Type names no boundary. Let the HTTP library set that header.")
    form = _FormReader()
    try:
        form.parse(body, boundary)
    except FormParserError as error:
        raise _malformed(f"{str(error).rstrip('.'):.200}.") from None
    if not form.has_ended:
        raise _malformed("It ends before its closing boundary.")
    return form.uploads


class _FormReader:
    """Collects a form's files by python-multipart's callbacks. One that raises stops the parser."""

    def __init__(self) -> None:
        self.uploads: list[Upload] = []
        self.has_ended = False
        self._parts = 0

    def parse(self, body: bytes, boundary: bytes) -> None:
        config = {"MAX_MEMORY_FILE_SIZE": math.inf, "UPLOAD_ERROR_ON_BAD_CTE": True}
        parser = FormParser("multipart/form-data", self._field, self._file, self._end, boundary, None, config)
        try:
            parser.write(body)
        finally:
            parser.parser = None  # breaks a reference cycle, which would keep the files until a GC

    def _file(self, file: File) -> None:
        self._parts += 1
        if self._parts > MAX_IMAGES:
            message = f"A request may have up to {MAX_IMAGES} files. Send the rest in another."
            raise ApiError(message, status=413, code="too_many_images")
        if file.file_name or file.size:  # browsers send a part with neither for an input that was left empty
            file.file_object.seek(0)
            self.uploads.append(Upload(_text(file.file_name), file.file_object.read()))

    def _field(self, field: Field) -> None:
        name = _text(field.field_name)[:100]
        message = (
            f"The form's field {name!r} is not a file. Give each image a file name, as `curl -F image=@FILE` "
            "does, and put top_k in the query."
        )
        raise ApiError(message, code="unsupported_parameter", param=name)

    def _end(self) -> None:
        self.has_ended = True


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _malformed(cause: str) -> ApiError:
    return ApiError(f"The body is not valid multipart/form-data. {cause}", code="invalid_form")
