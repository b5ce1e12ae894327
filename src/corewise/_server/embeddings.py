"""OpenAI's `/v1/embeddings`, and reranking as Cohere's and Jina's clients ask for it."""

import base64
import threading
import uuid
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Response
from pydantic import Field, SkipValidation

from corewise import _checks as check
from corewise._engine.embedding.inputs import EncodedText, TextInputs
from corewise._engine.embedding.vector_files import json_vector
from corewise._errors import CorewiseError
from corewise._models.graph.ops.base import Floats
from corewise._server.encoder_service import (
    MAX_DOCUMENTS,
    MAX_INPUTS,
    EmbeddingService,
    EncoderResponse,
    RerankService,
    Work,
    count_tokens,
)
from corewise._server.fields import Integer, Object, RequestFields
from corewise._server.http.asgi import ApiError, dumps, dumps_yielding
from corewise._server.pool import ModelPool
from corewise._server.responses import ModelResponse
from corewise._text.vocabularies import cl100k

_PROMPT_NAMES = {"search_query": "query", "search_document": "document", "passage": "document"}
"""Other services' values of `input_type`."""


class _EncoderRequest(RequestFields):
    model: str | None = None
    truncate: bool | None = Field(
        None, description="Cuts a text that is too long, which is otherwise an error."
    )
    truncate_prompt_tokens: Literal[-1] | None = Field(None, description="vLLM's spelling of truncate.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query.")

    @property
    def truncates(self) -> bool | None:
        return True if self.truncate_prompt_tokens else self.truncate


class EmbeddingRequest(_EncoderRequest):
    input: Annotated[str | list[str] | list[int] | list[list[int]], SkipValidation]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = None
    normalize: bool = Field(False, description="Gives unit length also where the model itself does not.")
    input_type: str | None = Field(None, description="Cohere's and Voyage's spelling of prompt_name.")
    tokenizer: Literal["model", "cl100k_base"] | None = Field(None, description="Whose ids the input holds.")
    user: str | None = None


class RerankRequest(_EncoderRequest):
    query: str
    documents: Annotated[list[str | Object], SkipValidation]
    top_n: Integer | None = Field(None, ge=0)
    return_documents: bool | None = None
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64)
    max_tokens_per_doc: Integer | None = Field(
        None, ge=1, description="Cuts each document, and implies truncate."
    )
    max_chunks_per_doc: Integer | None = Field(
        None, ge=1, description="Only 1 has an effect: it implies truncate."
    )
    truncation: bool = Field(False, description="Jina's and Voyage's spelling of truncate.")
    instruction: str | None = Field(None, description="A prompt in place of the model's.")


def add_embedding_routes(api: FastAPI, models: ModelPool) -> None:
    def reranking(request: RerankRequest, *, returns_documents: bool) -> Response:
        return ModelResponse(
            models.lease(request.model, RerankService),
            lambda service: EncoderResponse(service, partial(_rerank, service, request, returns_documents)),
        )

    @api.post("/v1/embeddings")
    async def embed(request: EmbeddingRequest) -> Response:
        return ModelResponse(
            models.lease(request.model, EmbeddingService),
            lambda service: EncoderResponse(service, partial(_embed, service, request)),
        )

    @api.post("/v1/rerank")
    async def rerank(request: RerankRequest) -> Response:
        return reranking(request, returns_documents=request.return_documents is not False)  # as Jina does

    @api.post("/v2/rerank")
    async def rerank_v2(request: RerankRequest) -> Response:
        return reranking(request, returns_documents=bool(request.return_documents))


def _embed(service: EmbeddingService, request: EmbeddingRequest) -> Work:
    texts = _encode(service.inputs, request, truncate=service.truncates(request.truncates))
    spell = json_vector if request.encoding_format == "float" else _base64_vector

    def answer(cancelled: threading.Event) -> str:
        vectors = service.model.embed(
            texts, dimensions=request.dimensions, normalize=request.normalize, cancelled=cancelled
        )
        data = ",".join(
            f'{{"object":"embedding","index":{index},"embedding":{spell(vector)}}}'
            for index, vector in enumerate(vectors)
        )
        model, usage = dumps(service.name), dumps(_usage(texts))
        return f'{{"object":"list","data":[{data}],"model":{model},"usage":{usage}}}'

    return Work(texts, answer)


def _encode(inputs: TextInputs, request: EmbeddingRequest, *, truncate: bool) -> list[EncodedText]:
    given: Any = request.input
    is_single = not isinstance(given, list) or (bool(given) and type(given[0]) is int)
    items = [given] if is_single else given
    if not 0 < len(items) <= MAX_INPUTS:
        raise ApiError(f"input has {len(items):,} items, and must have 1 to {MAX_INPUTS:,}.", param="input")
    kind = request.input_type and _PROMPT_NAMES.get(request.input_type, request.input_type)
    asked = request.prompt_name or kind or None
    prompt = inputs.choose_prompt(prompt_name=asked)

    def name(index: int) -> str:
        return "input" if is_single else f"input[{index}]"

    if isinstance(items[0], list):
        for index, ids in enumerate(items):
            if not isinstance(ids, list) or not all(type(each) is int for each in ids):
                raise check.invalid(name(index), ids, "a list of token ids")
        if (decoded := _as_openai_texts(inputs, items, request.tokenizer)) is None:
            if asked and prompt:
                raise ApiError(
                    "A prompt cannot go before the model's own ids. Send text.", param="prompt_name"
                )
            return [inputs.adopt_ids(ids, name(at), truncate=truncate) for at, ids in enumerate(items)]
        items = decoded
    return inputs.encode(items, name, truncate=truncate, prompt=prompt)


def _as_openai_texts(inputs: TextInputs, lists: list[list[int]], tokenizer: str | None) -> list[str] | None:
    """The texts for which OpenAI's ids stand, or None for the model's own ids. What may be either is refused.

    The model's ids are known by its special tokens around them, and OpenAI's by being a text's encoding.
    """
    before, after = inputs.tokenizer.before, inputs.tokenizer.after
    is_framed = all(ids[: len(before)] == before and ids[len(ids) - len(after) :] == after for ids in lists)
    is_own = tokenizer is None and is_framed
    # RoBERTa's 0 and 2 are OpenAI's `!` and `#`, with which a text can begin and end. BERT's frame is none's.
    if tokenizer == "model" or (is_own and not set(before + after) <= set(cl100k.ASCII_IDS)):
        return None
    texts = [text for ids in lists if (text := cl100k.decode(ids)) is not None]
    is_openai = len(texts) == len(lists)
    if is_openai != is_own:
        return texts if is_openai else None
    readings = (
        "could be either the model's own or"
        if is_own
        else "are neither the model's, with its special tokens, nor"
    )
    raise ApiError(
        f"The ids in input {readings} those of OpenAI's cl100k_base. Send text, which LangChain does with "
        'check_embedding_ctx_length=False, or say whose they are, as in "tokenizer": "model".',
        code="invalid_value",
        param="input",
    )


def _base64_vector(vector: Floats) -> str:
    return f'"{base64.b64encode(vector.astype("<f4").tobytes()).decode()}"'


def _rerank(service: RerankService, request: RerankRequest, returns_documents: bool) -> Work:
    documents: Any = request.documents
    if not isinstance(documents, list) or len(documents) > MAX_DOCUMENTS:
        raise check.invalid("documents", documents, f"a list of at most {MAX_DOCUMENTS:,}")
    texts = [_document_text(each, index, request.rank_fields) for index, each in enumerate(documents)]
    is_cut = request.truncation or request.max_tokens_per_doc is not None or request.max_chunks_per_doc == 1
    pairs = service.inputs.encode(
        request.query,
        texts,
        "documents[{}]".format,
        truncate=is_cut or service.truncates(request.truncates),
        prompt=service.inputs.choose_prompt(request.instruction, request.prompt_name),
        document_tokens=request.max_tokens_per_doc,
    )

    def answer(cancelled: threading.Event) -> str:
        scores, order = service.relevance(pairs, cancelled)
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": texts[index]}} if returns_documents else {})
            for index in order[: request.top_n or None]
        ]
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": service.name, "object": "list"}
        return dumps_yielding(head | {"results": results, "usage": _usage(pairs)})

    return Work(pairs, answer)


def _document_text(document: object, index: int, fields: list[str]) -> object:
    """Several fields are joined as `name: value` lines."""
    if not isinstance(document, dict):
        return document
    if missing := [name for name in fields if not isinstance(document.get(name), str)]:
        raise CorewiseError(
            f"documents[{index}] has no string {missing[0]!r:.80}. Add it, or set rank_fields."
        )
    return "\n".join(f"{name}: {document[name]}" for name in fields) if fields[1:] else document[fields[0]]


def _usage(texts: list[EncodedText]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), count_tokens(texts))
