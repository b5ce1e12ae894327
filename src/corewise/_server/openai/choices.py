"""What chats and completions share: an envelope around a list of choices, and `usage`."""

import codecs
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from corewise._engine.api import Piece
from corewise._engine.outputs import Logprob
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.openai.generation import ResponseFormatter
from corewise._server.openai.protocol import (
    DONE,
    MAX_SAMPLES,
    GenerationFields,
    ResponseFormat,
    TokenUsage,
    Whole,
    event,
)
from corewise._server.service import GenerationService
from corewise._text import Tokenizer


class ChoicesRequest(GenerationFields):
    n: Annotated[Whole, Field(ge=1, le=MAX_SAMPLES)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    best_of: Whole | None = None
    use_beam_search: Literal[False] = False

    def keywords(self) -> dict[str, Any]:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported. Ask for n samples with logprobs.", param="best_of")
        return super().keywords() | {"json_schema": self.response_format.output_schema()}


class ChoicesWriter(ResponseFormatter):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: GenerationService, request: ChoicesRequest, prompts: int = 1) -> None:
        super().__init__(service, samples=prompts * request.n, streams=request.stream)
        self._includes_usage = request.stream_options.include_usage
        self._envelope = {"id": self.id, "created": int(time.time()), "model": service.name}
        constant = (
            self._envelope | {"object": self.chunk_object} | ({"usage": None} if self._includes_usage else {})
        )
        self._chunk_start = f'data: {dumps(constant)[:-1]},"choices":['

    @abstractmethod
    def choice(self, place: int, output: Piece) -> dict[str, Any]: ...

    def chunk(self, choice: str) -> str:
        """An event around a choice's JSON. All the rest was serialised once, since this runs per token."""
        return f"{self._chunk_start}{choice}]}}\n\n"

    def whole(self, outputs: list[Piece]) -> dict[str, Any]:
        choices = [self.choice(place, output) for place, output in enumerate(outputs)]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": _usage(outputs)}

    def closing(self, ends: list[Piece]) -> str:
        if not self._includes_usage:
            return DONE
        return (
            event(self._envelope | {"object": self.chunk_object, "choices": [], "usage": _usage(ends)}) + DONE
        )


def _usage(ends: Sequence[Piece]) -> dict[str, Any]:
    usage = TokenUsage.of(ends)
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """Parts of characters are spelled as OpenAI spells them. As U+FFFD they would all be one key."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(tokenizer: Tokenizer, logprobs: Iterable[Logprob]) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(tokenizer.token_bytes(token))
        return {"token": token_name(tokenizer, token), "logprob": logprob, "bytes": data}

    return [
        entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top.items()]}
        for each in logprobs
    ]


def completion_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], logprobs: Sequence[Logprob | None], offsets: list[int]
) -> dict[str, Any]:
    def top(each: Logprob) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in (*each.top.items(), (each.token_id, each.logprob)):
            named.setdefault(
                token_name(tokenizer, token), logprob
            )  # of two that are spelled alike, the likelier
        return named

    return {
        "tokens": [token_name(tokenizer, token) for token in tokens],
        "token_logprobs": [each and each.logprob for each in logprobs],
        "top_logprobs": [each and top(each) for each in logprobs],
        "text_offset": offsets,
    }


class TextOffsets:
    """Tells where in a text each of its tokens begins, in characters."""

    def __init__(self, tokenizer: Tokenizer, start: int, *, drops_space: bool) -> None:
        self._tokenizer, self._offset, self._drops_space = tokenizer, start, drops_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def offsets(self, tokens: Iterable[int], *, shows_ends: bool) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if shows_ends or token not in self._tokenizer.eos_token_ids:
                text = self._utf8.decode(self._tokenizer.token_bytes(token))
                self._offset += len(text.removeprefix(" ") if self._drops_space else text)
                self._drops_space &= not text
        return offsets
