"""llama.cpp's `/infill` and `/completion`, which editors' plugins and SillyTavern use."""

from typing import Any

from pydantic import SkipValidation

from corewise._engine.api import Piece
from corewise._engine.outputs import Stats
from corewise._server.fields import Object, RequestFields
from corewise._server.generation import ResponseFormatter
from corewise._server.http.asgi import ApiError
from corewise._server.openai.chat import chat_logprobs
from corewise._server.openai.completions import count_samples, prompts_of
from corewise._server.openai.protocol import GenerationFields, Samples, TopLogprobs, event
from corewise._server.service import GenerationRequest, GenerationService


class NativeRequest(GenerationFields):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    n_probs: TopLogprobs = 0
    n_cmpl: Samples | None = None
    n: Samples | None = None

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords() | {"logprobs": self.n_probs or None}
        return keywords | ({"json_schema": {"type": "object"}} if self.json_schema == {} else {})

    def prompts(self) -> Any:
        return self.prompt


class ContextFile(RequestFields):
    filename: str | None = None
    text: str


class InfillRequest(NativeRequest):
    input_prefix: str
    input_suffix: str
    input_extra: SkipValidation[list[ContextFile] | None] = None
    prompt: str = ""
    """The start of the cursor's line, which follows the prefix."""

    def keywords(self) -> dict[str, Any]:
        files: Any = self.input_extra or None
        if isinstance(files, list) and all(isinstance(file, dict) for file in files):
            files = [
                {name: file[name] for name in ContextFile.model_fields if name in file} for file in files
            ]
        return super().keywords() | {"suffix": self.input_suffix, "context_files": files}

    def prompts(self) -> Any:
        return self.input_prefix + self.prompt


class NativeFormatter(ResponseFormatter):
    """A stream has an event for each piece of text, then one with `stop` and the counts, and no `[DONE]`."""

    id_prefix = "cmpl-"

    def __init__(self, service: GenerationService, request: NativeRequest) -> None:
        self._n = request.value_of("n_cmpl", "n") or 1
        samples = count_samples(prompts_of(request.prompts()), self._n)
        super().__init__(service, samples=samples, streams=request.stream)
        self._request = request

    def encode(self) -> GenerationRequest:
        keywords = self._request.keywords()
        prompts = self.service.encode_prompts(self._request.prompts(), keywords)
        return GenerationRequest(prompts, keywords, self._request.caller(), self._n)

    def body(self, outputs: list[Piece]) -> object:
        results = [self._text(index, output) | self._ending(output) for index, output in enumerate(outputs)]
        return results if len(results) > 1 else results[0]

    def events(self, index: int, piece: Piece) -> str:
        """Some clients read no text from the last event."""
        text = event(self._text(index, piece)) if piece.text or piece.logprobs else ""
        last = {"index": index, "content": "", "tokens": []}
        return text + event(last | self._ending(piece)) if piece.finish_reason else text

    def closing_events(self, ends: list[Piece]) -> str:
        return ""

    def error_events(self, error: ApiError) -> str:
        return event(error.body)

    def _text(self, index: int, piece: Piece) -> Object:
        fields = {"index": index, "content": piece.text, "tokens": piece.token_ids, "stop": False}
        if piece.logprobs is None:
            return fields
        scores = chat_logprobs(self.service.tokenizer, piece.logprobs, with_ids=True)
        return fields | {"completion_probabilities": scores}

    def _ending(self, end: Piece) -> Object:
        assert end.stats
        return {
            "stop": True,
            "model": self.service.name,
            "stop_type": "limit" if end.finish_reason == "length" else "word" if end.stop_string else "eos",
            "stopping_word": end.stop_string or "",
            "truncated": False,
            "tokens_evaluated": end.stats.prompt_tokens,
            "tokens_cached": end.stats.cached_tokens,
            "tokens_predicted": end.stats.generated_tokens,
            "timings": _timings(end.stats),
        }


def _timings(stats: Stats) -> Object:
    computed, prompt_s = stats.prompt_tokens - stats.cached_tokens, stats.ttft_s or 0
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * prompt_s,
        "prompt_per_second": computed / prompt_s if prompt_s else 0,
        "predicted_n": stats.generated_tokens,
        "predicted_ms": 1000 * (stats.tpot_s or 0) * max(0, stats.generated_tokens - 1),
        "predicted_per_second": stats.tokens_per_s or 0,
    }
