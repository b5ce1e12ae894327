"""What chats and completions share: an envelope around a list of choices, and `usage`."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from corewise._api import Piece
from corewise._server.encoding import DONE, event
from corewise._server.fields import MAX_SAMPLES, GenerationFields, ResponseFormat, Whole
from corewise._server.reply import ResponseFormatter
from corewise._server.service import GenerationService
from corewise._server.usage import TokenUsage
from corewise._web.asgi import dumps
from corewise._web.errors import ApiError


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
