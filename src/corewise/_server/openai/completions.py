"""`/v1/completions`, `/tokenize` and `/detokenize`."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from corewise import _checks as check
from corewise._engine.api import Piece
from corewise._engine.api.prompts import is_batch
from corewise._engine.outputs import Logprob
from corewise._server.fields import RequestFields
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.http.ignored import IgnoredFields
from corewise._server.openai.choices import ChoicesFormatter
from corewise._server.openai.messages import Message, encode_messages
from corewise._server.openai.protocol import MAX_SAMPLES, ChoicesRequest, TopLogprobs, TurnFields, token_name
from corewise._server.openai.tools import Toolset
from corewise._server.service import GenerationRequest, GenerationService
from corewise._text import Tokenizer


class CompletionRequest(ChoicesRequest):
    default_max_tokens = 16

    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    suffix: str = ""
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    add_bos_token: bool = True  # text-generation-webui

    def keywords(self) -> dict[str, Any]:
        if self.suffix and self.echo:
            raise ApiError("echo does not go with a suffix. Leave one out.", param="echo")
        scores = {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}
        return super().keywords() | scores | {"suffix": self.suffix or None}


def prompts_of(given: Any) -> list[Any]:
    return list(given) if is_batch(given) else [given]


def count_samples(prompts: Sequence[object], n: int) -> int:
    if (samples := len(prompts) * n) > MAX_SAMPLES:
        message = f"The prompts ask for {samples:,} samples, and the limit is {MAX_SAMPLES}. Split them."
        raise ApiError(message, param="prompt")
    return samples


class CompletionFormatter(ChoicesFormatter):
    id_prefix, body_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: GenerationService, request: CompletionRequest) -> None:
        self._request, self._given = request, prompts_of(request.prompt)
        count_samples(self._given, request.n)
        super().__init__(service, request, len(self._given))
        self._prompts: list[list[int]] = []
        self._offsets: dict[int, TextOffsets] = {}  # of the samples that have begun

    def encode(self) -> GenerationRequest:
        request, keywords = self._request, self._request.keywords()
        if not request.has_limit:  # the server's default comes before the route's
            keywords["max_tokens"] = self.service.defaults.get("max_tokens", keywords["max_tokens"])
        is_bare = not (request.suffix or (request.add_special_tokens and request.add_bos_token))
        given = list(map(self._bare_tokens, self._given)) if is_bare else self._given
        prompts = self.service.encode_prompts(given if is_batch(request.prompt) else given[0], keywords)
        self._prompts = [prompt.tokens for prompt in prompts]
        return GenerationRequest(prompts, keywords, request.caller(), request.n)

    def _bare_tokens(self, prompt: object) -> object:
        if not isinstance(prompt, str):
            return prompt
        return self.service.tokenizer.encode(prompt, add_special_tokens=False, limit=self.service.context)

    def events(self, index: int, piece: Piece) -> str:
        if piece.finish_reason or piece.logprobs or index not in self._offsets:
            return self.chunk(dumps(self.choice(index, piece)))
        text = piece.text
        return text and self.chunk(
            f'{{"index":{index},"text":{dumps(text)},"logprobs":null,"finish_reason":null}}'
        )

    def choice(self, index: int, output: Piece) -> dict[str, Any]:
        """With `echo`, a sample's first piece begins with its prompt."""
        tokenizer, request = self.service.tokenizer, self._request
        given, prompt = self._given[index // request.n], self._prompts[index // request.n]
        echoes = request.echo and index not in self._offsets
        echo = (given if isinstance(given, str) else decode_tokens(tokenizer, prompt)) if echoes else ""
        if index not in self._offsets:
            drops_space = tokenizer.drops_leading_space and prompt[-1] in tokenizer.special_token_ids
            self._offsets[index] = TextOffsets(tokenizer, len(echo), drops_space=drops_space)
        logprobs = None
        if output.logprobs is not None:
            tokens, offsets = (
                output.token_ids,
                self._offsets[index].offsets(output.token_ids, counts_eos=False),
            )
            if echoes:
                tokens, offsets = prompt + tokens, self._prompt_offsets(prompt, echo) + offsets
            scores = [*(output.prompt_logprobs or () if echoes else ()), *output.logprobs]
            logprobs = completion_logprobs(tokenizer, tokens, scores, offsets)
        return {
            "index": index,
            "text": echo + output.text,
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
        }

    def _prompt_offsets(self, prompt: list[int], text: str) -> list[int]:
        tokenizer = self.service.tokenizer
        first = tokenizer.token_bytes(prompt[0]).decode(errors="replace")
        added = int(prompt[0] == tokenizer.bos_token_id and not text.startswith(first))
        counter = TextOffsets(tokenizer, 0, drops_space=tokenizer.drops_leading_space)
        return [0] * added + [
            min(offset, len(text)) for offset in counter.offsets(prompt[added:], counts_eos=True)
        ]


def completion_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], logprobs: Sequence[Logprob | None], offsets: list[int]
) -> dict[str, Any]:
    def top(each: Logprob) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in (*each.top.items(), (each.token_id, each.logprob)):
            named.setdefault(token_name(tokenizer, token), logprob)  # of two alike, the likelier
        return named

    return {
        "tokens": [token_name(tokenizer, token) for token in tokens],
        "token_logprobs": [each and each.logprob for each in logprobs],
        "top_logprobs": [each and top(each) for each in logprobs],
        "text_offset": offsets,
    }


class TextOffsets:
    """The character offset of each token in a text, for `text_offset`."""

    def __init__(self, tokenizer: Tokenizer, start: int, *, drops_space: bool) -> None:
        self._tokenizer, self._offset, self._drops_space = tokenizer, start, drops_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def offsets(self, tokens: Iterable[int], *, counts_eos: bool) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if counts_eos or token not in self._tokenizer.eos_token_ids:
                text = self._utf8.decode(self._tokenizer.token_bytes(token))
                self._offset += len(text.removeprefix(" ") if self._drops_space else text)
                self._drops_space &= not text
        return offsets


MAX_TOKENS = 1_000_000
MAX_CHARACTERS = 1_000_000


class TokenizeRequest(TurnFields):
    model: str | None = None
    prompt: Annotated[str, Field(max_length=MAX_CHARACTERS)] | None = None
    add_special_tokens: bool | None = None
    messages: SkipValidation[list[Message] | None] = None

    # llama.cpp's, which adds no special tokens unless it is asked to.
    content: Annotated[str, Field(max_length=MAX_CHARACTERS)] | None = None
    add_special: bool = False


class DetokenizeRequest(RequestFields):
    model: str | None = None
    tokens: Annotated[
        list[Any], Field(max_length=MAX_TOKENS, json_schema_extra={"items": {"type": "integer"}})
    ]


def tokenize(service: GenerationService, request: TokenizeRequest, ignored: IgnoredFields) -> dict[str, Any]:
    """Clients count tokens to learn what to cut, so text beyond the context is counted too."""
    text = request.value_of("prompt", "content")
    if (text is None) == (request.messages is None):
        raise ApiError("Give either prompt or messages, and not both.", param="prompt")
    if text is None:
        if request.add_special_tokens is not None:
            raise ApiError("The template decides the special tokens of messages.", param="add_special_tokens")
        tools = Toolset(ignored)
        tools.extend(request.tools)
        keywords = request.turn_keywords() | {"tool_choice": tools.choice(request.tool_choice)}
        tokens = encode_messages(service, request.messages, tools, keywords, ignored, limit=MAX_TOKENS).tokens
    elif name := min(
        filter(request.value_of, TurnFields.model_fields.keys() & request.model_fields_set), default=None
    ):
        raise ApiError(f"{name} goes with the chat template, so it needs messages.", param=name)
    else:
        adds = request.add_special if request.prompt is None else request.add_special_tokens is not False
        tokens = service.tokenizer.encode(text, add_special_tokens=adds)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.context}


def detokenize(service: GenerationService, request: DetokenizeRequest) -> dict[str, Any]:
    high = service.vocab_size - 1
    tokens = [check.integer(f"tokens[{index}]", token, 0, high) for index, token in enumerate(request.tokens)]
    return {"prompt": decode_tokens(service.tokenizer, tokens)}


def decode_tokens(tokenizer: Tokenizer, tokens: Iterable[int]) -> str:
    """The text of tokens, with the names of special ones."""
    text = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")
    return text.removeprefix(" ") if tokenizer.drops_leading_space else text
