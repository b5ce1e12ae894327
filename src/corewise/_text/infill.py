"""Fill in the middle: the prompt that has a code model write what goes between a prefix and a suffix."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from string import Formatter
from typing import NamedTuple, Self

from corewise import _checks as check
from corewise._errors import ContextError
from corewise._text.tokenizer import Tokenizer

_UNNAMED = "untitled"


class InfillFormat(NamedTuple):
    """A family's tokens, and its layouts. In those, a named field is text and a numbered one a token."""

    markers: tuple[str, ...]
    """Before the prefix, before the suffix, and before the middle if there is one."""
    others: tuple[str, ...] = ()
    """The further tokens that its layouts need. They are numbered after the markers."""
    file: str = "# {name}\n{text}\n"
    """One of the other files."""
    project: str = "{0}{files}# {name}\n{prefix}{1}{suffix}{2}"
    """The whole prompt, where there are other files or a name."""
    alone: str = "{0}{prefix}{1}{suffix}{2}"


_BARS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_PLAIN = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
_NAME_IN_PREFIX = ("{3}{name}\n{text}\n", "{0}{files}{3}{name}\n{prefix}{1}{suffix}{2}")

FORMATS = {
    "Qwen": InfillFormat(
        _BARS,
        ("<|file_sep|>", "<|repo_name|>"),
        "{3}{name}\n{text}\n",
        "{4}project\n{files}{3}{name}\n{0}{prefix}{1}{suffix}{2}",
    ),
    "CodeGemma": InfillFormat(
        _BARS, ("<|file_separator|>",), "{name}\n{text}{3}", "{files}{name}\n{0}{prefix}{1}{suffix}{2}"
    ),
    "Granite 4": InfillFormat(_BARS, ("<|filename|>",), *_NAME_IN_PREFIX),
    "StarCoder2": InfillFormat(
        _PLAIN,
        ("<file_sep>", "<repo_name>"),
        "{3}{name}\n{text}",
        "{4}project{files}{3}{0}{name}\n{prefix}{1}{suffix}{2}",
    ),
    "StarCoder": InfillFormat(_PLAIN, ("<filename>",), *_NAME_IN_PREFIX),  # Granite 3's too
    "SantaCoder": InfillFormat(("<fim-prefix>", "<fim-suffix>", "<fim-middle>")),
    "CodeLlama": InfillFormat(("▁<PRE>", "▁<SUF>", "▁<MID>")),
    "DeepSeek": InfillFormat(("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")),
    "GLM": InfillFormat(("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>")),
    "Codestral": InfillFormat(
        ("[PREFIX]", "[SUFFIX]"),
        (),
        "+++++ {name}\n{text}\n\n",
        "{1}{suffix}{0}{files}+++++ {name}\n{prefix}",
        "{1}{suffix}{0}{prefix}",
    ),
    "With bars": InfillFormat(_BARS),
    "Without bars": InfillFormat(_PLAIN),
}
"""A model has the first whose tokens are all in its vocabulary."""

# Besides a format's own tokens. An instruction-tuned model's config may name only the end of a chat's turn.
_STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<eos>", "▁<EOT>", "<|EOT|>"),
    *("<|im_start|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|reponame|>", "<reponame>", "[MIDDLE]"),
)


class Infiller:
    """Writes one model's prompts. The caller's text is never a control token."""

    def __init__(self, tokenizer: Tokenizer, infill_format: InfillFormat) -> None:
        self._tokenizer, self._format = tokenizer, infill_format
        self._ids = tokenizer.ids_of((*infill_format.markers, *infill_format.others))
        self.stop_token_ids = frozenset([*self._ids, *tokenizer.ids_of(_STOPS)])

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        """None if the model has no tokens for it. Those that a GGUF names go before any that we know."""
        named = tokenizer.infill_tokens
        known = (each for each in FORMATS.values() if each.markers[:2] == named[:2] or not named)
        for each in (*known, *[InfillFormat(named)] * bool(named)):
            if len(tokenizer.ids_of(tokens := (*each.markers, *each.others))) == len(tokens):
                return cls(tokenizer, each)
        return None

    def encode(
        self,
        prefix: object,
        *,
        limit: int,
        suffix: object,
        filename: object = None,
        context_files: object = None,
    ) -> list[int]:
        """`limit` is as for `Tokenizer.encode`."""
        name = "" if filename is None else check.text("filename", filename)
        files = [part for file in _files(context_files) for part in self._filled(self._format.file, file)]
        texts = {
            "prefix": check.text("A prompt with a suffix", prefix),
            "suffix": check.text("suffix", suffix),
        }
        fields = {key: [text] for key, text in (texts | {"name": name or _UNNAMED}).items()}
        layout = self._format.project if name or files else self._format.alone
        ids = list(self._tokenizer.prefix_ids)
        for is_text, run in groupby(
            self._filled(layout, fields | {"files": files}), lambda p: isinstance(p, str)
        ):
            if len(ids) > limit:
                raise ContextError(
                    f"The prompt has over {len(ids):,} tokens, and the context holds {limit:,}. Shorten it."
                )
            if not is_text:
                ids += map(int, run)
                continue
            # SentencePiece puts a space before a text. CodeLlama and Codestral have none before the suffix.
            continues = self._tokenizer.drops_leading_space and ids[-1:] == self._ids[1:2]
            ids += self._tokenizer.encode_traced("".join(map(str, run)), limit=limit, continues=continues)
        return ids

    def _filled(self, layout: str, fields: Mapping[str, Sequence[str | int]]) -> Iterator[str | int]:
        """Texts and token ids."""
        for text, field, _, _ in Formatter().parse(layout):
            yield from [text] * bool(text)
            if field:
                yield from [self._ids[int(field)]] if field.isdigit() else fields[field]


def _files(given: object) -> Iterator[dict[str, list[str]]]:
    example = '{"filename": "a.py", "text": "..."}'
    if not isinstance(given, list | tuple | None):
        raise check.invalid("context_files", given, f"a list like [{example}]")
    for index, file in enumerate(given or ()):
        if not isinstance(file, Mapping):
            raise check.invalid(f"context_files[{index}]", file, f"an object like {example}")
        name = check.text(f"context_files[{index}].filename", file.get("filename") or _UNNAMED)
        yield {"name": [name], "text": [check.text(f"context_files[{index}].text", file.get("text"))]}
