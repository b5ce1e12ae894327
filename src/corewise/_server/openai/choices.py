"""What chats and completions share: an envelope around a list of choices, and `usage`."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from corewise._engine.api import Piece
from corewise._server.generation import ResponseFormatter, TokenUsage
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.openai.protocol import DONE, ChoicesRequest, error_events, event
from corewise._server.service import GenerationService


class ChoicesFormatter(ResponseFormatter):
    body_object: ClassVar[str]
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
    def choice(self, index: int, output: Piece) -> dict[str, Any]: ...

    def chunk(self, choice: str) -> str:
        """An event around a choice's JSON. All the rest was serialised once, since this runs per token."""
        return f"{self._chunk_start}{choice}]}}\n\n"

    def body(self, outputs: list[Piece]) -> dict[str, Any]:
        choices = [self.choice(index, output) for index, output in enumerate(outputs)]
        return self._envelope | {"object": self.body_object, "choices": choices, "usage": _usage(outputs)}

    def closing_events(self, ends: list[Piece]) -> str:
        if not self._includes_usage:
            return DONE
        return (
            event(self._envelope | {"object": self.chunk_object, "choices": [], "usage": _usage(ends)}) + DONE
        )

    def error_events(self, error: ApiError) -> str:
        return error_events(error)


def _usage(ends: Sequence[Piece]) -> dict[str, Any]:
    usage = TokenUsage.of(ends)
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
