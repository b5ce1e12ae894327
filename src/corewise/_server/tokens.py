"""`/tokenize` and `/detokenize`."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from corewise import _checks as check
from corewise._server.chat import Message, TurnFields
from corewise._server.fields import RequestFields
from corewise._server.service import GenerationService
from corewise._text import Tokenizer
from corewise._web.errors import ApiError

MAX_TOKENS = 1_000_000
MAX_CHARACTERS = 1_000_000


class TokenizeRequest(TurnFields):
    model: str | None = None
    prompt: Annotated[str, Field(max_length=MAX_CHARACTERS)] | None = None
    add_special_tokens: bool | None = None
    messages: SkipValidation[list[Message] | None] = None


class DetokenizeRequest(RequestFields):
    model: str | None = None
    tokens: Annotated[
        list[Any], Field(max_length=MAX_TOKENS, json_schema_extra={"items": {"type": "integer"}})
    ]


def tokenize(service: GenerationService, request: TokenizeRequest) -> dict[str, Any]:
    """Clients count tokens to learn what to cut, so text beyond the context is counted too."""
    if (request.prompt is None) == (request.messages is None):
        raise ApiError("Give either prompt or messages, and not both.", param="prompt")
    if request.prompt is None:
        if request.add_special_tokens is not None:
            raise ApiError("The template decides the special tokens of messages.", param="add_special_tokens")
        tokens = service.encoder.chat(
            request.messages, request.tools, MAX_TOKENS, request.turn_keywords()
        ).tokens
    elif name := next((name for name in TurnFields.model_fields if getattr(request, name)), None):
        raise ApiError(f"{name} goes with the chat template, so it needs messages.", param=name)
    else:
        tokens = service.tokenizer.encode(
            request.prompt, add_special_tokens=request.add_special_tokens is not False
        )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.context}


def detokenize(service: GenerationService, request: DetokenizeRequest) -> dict[str, Any]:
    high = service.vocab_size - 1
    tokens = [check.integer(f"tokens[{place}]", token, 0, high) for place, token in enumerate(request.tokens)]
    return {"prompt": spell(service.tokenizer, tokens)}


def spell(tokenizer: Tokenizer, tokens: Iterable[int]) -> str:
    """The text of tokens, with the names of special ones."""
    text = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")
    return text.removeprefix(" ") if tokenizer.drops_leading_space else text
