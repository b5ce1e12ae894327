"""The model as the routes see it: who is let in, and how their prompts reach the engine."""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from corewise._api import LLM
from corewise._api.prompts import EncodedPrompt
from corewise._api.streams import Submit
from corewise._errors import CorewiseError, EngineError
from corewise._server.metrics import GenerationMetrics
from corewise._web.admission import Admission
from corewise._web.errors import ApiError
from corewise._web.routes import check_model

MAX_LOGPROBS = 4_000_000
"""In one answer. Each is a few Python objects until it has been sent."""


class GenerationRequest(NamedTuple):
    """A request, in the terms of the Python API."""

    prompts: list[EncodedPrompt]
    keywords: Mapping[str, Any]
    caller: bytes
    """Only requests with the same API key and the same caller share cached prefixes."""
    n: int = 1


class GenerationService:
    def __init__(self, llm: LLM, name: str, *, max_queue: int) -> None:
        self.name, self.context = name, llm.max_context
        self._llm, self._submitter, self.encoder = llm, llm._open(), llm._encoder
        self.engine, self.tokenizer = self._submitter.engine, self._submitter.tokenizer
        self.vocab_size = self._submitter.vocab_size
        self.metrics = GenerationMetrics(self.engine.load)
        self._admission = Admission(self.engine.scheduler.limits.max_sequences + max_queue, "samples")
        self._warm_up()

    def check(self) -> None:
        """Raises once the engine has failed, in words for the operator."""
        try:
            self.engine.check()
        except EngineError:
            cause = self.engine.failure or "The log has the cause."
            raise EngineError(f"The engine has failed, so this process ends. {cause}") from None

    def check_model(self, name: str | None) -> None:
        check_model(name, self.name)

    def admitting(self, samples: int) -> AbstractContextManager[None]:
        """Holds places for a request, from before it is tokenized."""
        self.engine.check()
        return self._admission.holding(samples)

    def encode_prompts(self, given: Any, keywords: Mapping[str, Any]) -> list[EncodedPrompt]:
        return self.encoder.prompts(given, keywords, self.context)

    def encode_chat(self, messages: Any, tools: Any, keywords: Mapping[str, Any]) -> EncodedPrompt:
        return self.encoder.chat(messages, tools, self.context, keywords)

    def prepare(self, order: GenerationRequest, *, streams: bool, tenant: Hashable, started: float) -> Submit:
        tenant = tenant, order.caller
        submit = self._submitter.prepare(
            self, order.prompts, order.keywords, started=started, n=order.n, streams=streams, tenant=tenant
        )
        if (count := self._most_logprobs(order)) > MAX_LOGPROBS:
            raise ApiError(
                f"The answer could hold {count:,} log-probabilities, and the limit is {MAX_LOGPROBS:,}. "
                "Ask for fewer samples, tokens or alternatives.",
                param="logprobs",
            )
        return submit

    def _most_logprobs(self, order: GenerationRequest) -> int:
        top, limit = order.keywords.get("logprobs"), order.keywords.get("max_tokens")
        if top is None:
            return 0
        lengths = [len(prompt.tokens) for prompt in order.prompts]
        tokens = sum(
            min(self.context - length, self.context if limit is None else limit) for length in lengths
        )
        if order.keywords.get("prompt_logprobs") is not None:
            tokens += sum(lengths)
        return int(order.n * tokens * (1 + top))

    def _warm_up(self) -> None:
        """Indexing the vocabulary for a kind of grammar holds the GIL too long for a request to do it."""
        chat, tools, constraint = [{"role": "user", "content": "Hi"}], [{"name": "f"}], {"regex": "a"}
        with suppress(CorewiseError):  # whoever needs what failed will be told
            self.encoder.grammar(constraint)
            self.encode_chat(chat, None, constraint)
            self.encode_chat(chat, tools, {})
