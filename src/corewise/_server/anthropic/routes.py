"""Anthropic's routes. Its clients also read `/v1/models`, which is among OpenAI's."""

from fastapi import FastAPI, Request, Response

from corewise._server.anthropic.message import MessageFormatter, error_body, error_event
from corewise._server.anthropic.request import MessageRequest, PromptRequest
from corewise._server.dialect import Dialect
from corewise._server.generation import GenerationResponse
from corewise._server.pool import ModelPool
from corewise._server.responses import ModelResponse, ThreadedResponse
from corewise._server.service import GenerationService


def add_routes(api: FastAPI, models: ModelPool) -> None:
    @api.post("/v1/messages")
    async def create_message(request: MessageRequest) -> Response:
        lease = models.lease(request.model, GenerationService)
        return ModelResponse(lease, lambda service: GenerationResponse(MessageFormatter(service, request)))

    @api.post("/v1/messages/count_tokens")
    async def count_tokens(request: PromptRequest, http: Request) -> Response:
        def counting(service: GenerationService) -> Response:
            ignored = http.state.entry.ignored
            return ThreadedResponse(
                service, lambda: {"input_tokens": len(request.encode(service, ignored).tokens)}
            )

        return ModelResponse(models.lease(request.model, GenerationService), counting)


ANTHROPIC = Dialect(add_routes, "/v1/messages", error_body, error_event)
