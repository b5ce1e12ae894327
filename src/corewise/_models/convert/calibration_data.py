"""Calibration data as token sequences: the built-in passages, or a user's file of text or JSON records."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from corewise._checkpoints import Checkpoint
from corewise._errors import CorewiseError
from corewise._files import read_text, reject_duplicate_keys
from corewise._text import ChatTemplate, Tokenizer
from corewise._text.messages import clean_messages

_log = logging.getLogger("corewise")

MIN_TOKENS, DEFAULT_TOKENS, MAX_TOKENS = 256, 8192, 1 << 20
MAX_FILE_BYTES = 100_000_000

_MAX_PASSAGE_TOKENS = 256
_SEQUENCE_TOKENS = 512
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LOOKS_LIKE_RECORDS = re.compile(r'[\[\s]*\{\s*"(messages|text|role)"\s*:')
_WHITESPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have several byte-order marks
_BLOCK = re.compile(r".{1,100000}\Z|.{1,100000}(?=\s)|.{1,100000}", re.DOTALL)
"""Long text is tokenized a block at a time, so that what lies past the limit costs nothing."""

_TEMPLATE_DATE = datetime(2025, 1, 15)
"""For chat templates that write the date, or each day's conversion would give other bits."""

BuiltIn: TypeAlias = Literal["calibration", "supplement", "held_out"]

Sequences: TypeAlias = Sequence[Sequence[int]]


def built_in_sequences(
    checkpoint: Checkpoint, tokenizer: Tokenizer, text: BuiltIn = "calibration"
) -> list[list[int]]:
    """Uses the model's own chat template, whichever the user chose: the cached weights serve them all."""
    template = None
    with suppress(CorewiseError):
        template = ChatTemplate.load(checkpoint.text)
    return calibration_sequences(tokenizer, template, checkpoint.config.max_positions, text)


def built_in_passages(text: BuiltIn = "calibration") -> list[str]:
    """Chats among them are lists of messages, in JSON."""
    return files(__package__).joinpath(f"{text}.txt").read_text("utf-8").split("\n%%\n")


def calibration_sequences(
    tokenizer: Tokenizer, template: ChatTemplate | None, limit: int, text: BuiltIn = "calibration"
) -> list[list[int]]:
    """Each passage is a sequence of its own, because first tokens have activations that no others do."""
    encoded = (_encode(passage, tokenizer, template) for passage in built_in_passages(text))
    # A tokenizer with no byte fallback drops what it cannot spell, which may be a whole passage.
    return [ids[: min(limit, _MAX_PASSAGE_TOKENS)] for ids in encoded if ids]


def _encode(passage: str, tokenizer: Tokenizer, template: ChatTemplate | None) -> list[int]:
    if passage.startswith("[{"):
        messages = json.loads(passage)
        if template:
            with suppress(CorewiseError):  # some templates refuse a system message; plain text will do
                return template.encode(
                    tokenizer, messages, variables={"strftime_now": _TEMPLATE_DATE.strftime}
                )
        passage = "\n\n".join(message["content"] for message in messages)
    return tokenizer.encode(passage, add_special_tokens=True)


def check_ids(checkpoint: Checkpoint, sequences: Sequences) -> None:
    if (largest := max(map(max, sequences), default=0)) >= checkpoint.config.vocab_size:
        raise CorewiseError(
            f"{checkpoint.name} is inconsistent: its tokenizer gives the id {largest:,}, but the model has "
            f"only {checkpoint.config.vocab_size:,} tokens. Check that all of its files come from one model."
        )


class _Sample(NamedTuple):
    location: str
    text: str
    """For a chat, its messages' contents."""
    messages: list[dict[str, Any]] | None = None
    tools: Any = None


def read_calibration(
    path: Path,
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
    *,
    context: int,
    limit: int = DEFAULT_TOKENS,
) -> list[list[int]]:
    """The first `limit` tokens, with a warning if there are more. Long samples become several sequences."""
    samples = _samples(read_text(path, MAX_FILE_BYTES), path)
    if template is None and any(sample.messages for sample in samples):
        _log.warning(f"The model has no chat template, so the chats in {path} are used as plain text.")
    sequences, room = [], limit
    for sequence in _sequences(samples, tokenizer, template, min(context, _SEQUENCE_TOKENS)):
        sequences += [sequence[:room]] if room else []
        if len(sequence) > room:
            _log.warning(
                f"Only the first {limit:,} tokens of {path} are used. --calibration-tokens sets that."
            )
            return sequences
        room -= len(sequence)
    if limit - room < MIN_TOKENS:
        raise CorewiseError(
            f"{path} has {limit - room:,} tokens, and calibration needs at least {MIN_TOKENS:,}. "
            "Give more text, or leave out --calibration to use the built-in text."
        )
    return sequences


def _sequences(
    samples: list[_Sample], tokenizer: Tokenizer, template: ChatTemplate | None, length: int
) -> Iterator[list[int]]:
    """Of at most `length` tokens. Each begins as a prompt would, with any BOS."""
    prefix = tokenizer.prefix_ids[: length - 1]
    for sample in samples:
        with _error_location(sample.location):
            text = sample.text
            if sample.messages and template:
                variables = {"strftime_now": _TEMPLATE_DATE.strftime}
                text = template.render(sample.messages, tools=sample.tools, variables=variables)
            for block in _BLOCK.finditer(text):
                ids = tokenizer.encode(block[0], add_special_tokens=False)
                ids = ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids
                step = length - len(prefix)
                yield from (prefix + ids[start : start + step] for start in range(0, len(ids), step))


def _samples(text: str, path: Path) -> list[_Sample]:
    text = text.rstrip()
    if path.suffix.lower() not in _JSON_SUFFIXES and not _begins_with_record(text.lstrip()):
        return [_Sample(str(path), text.lstrip("\n"))]
    samples = []
    for line, value in _values(text, path):
        location = f"{path}, line {line:,}"
        if isinstance(value, list) and not _is_chat(value):
            samples += [_sample(f"{location}, item {count:,}", item) for count, item in enumerate(value, 1)]
        else:
            samples.append(_sample(location, value))
    return samples


def _begins_with_record(text: str) -> bool:
    """Prose and code may begin with a bracket too."""
    with suppress(ValueError, RecursionError):
        match json.JSONDecoder().raw_decode(text)[0]:
            case {"messages": _} | {"text": _} | [{"messages": _} | {"text": _} | {"role": _}, *_]:
                return True
    return _LOOKS_LIKE_RECORDS.match(text) is not None


def _values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """One JSON value or many, each with the line that it begins on."""
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys), 1, 0, 0
    while (gap := _WHITESPACE.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise CorewiseError(
                f"{path}, line {line:,}: the record is not valid JSON ({error}). Correct or remove it."
            ) from None
        yield line, value


def _sample(location: str, record: object) -> _Sample:
    with _error_location(location):
        match {"messages": record} if _is_chat(record) else record:
            case {"messages": messages, **others} if messages is not None:
                chat = clean_messages(messages)
                return _Sample(
                    location, "\n\n".join(turn["content"] for turn in chat), chat, others.get("tools")
                )
            case {"text": str(text)} | str(text):
                return _Sample(location, text)
        raise CorewiseError('A record must be {"text": "..."}, {"messages": [...]} or a string.')


def _is_chat(value: object) -> bool:
    match value:
        case [{"role": _}, *_]:
            return True
    return False


@contextmanager
def _error_location(location: str) -> Iterator[None]:
    try:
        yield
    except CorewiseError as error:
        raise CorewiseError(f"{location}: {error}") from None
