"""The model as the routes see it: who is let in, and how their prompts reach the engine."""

import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from corewise._api import LLM
from corewise._api.prompts import Encoded, encode_each
from corewise._api.streams import Submit
from corewise._errors import CorewiseError
from corewise._server.errors import Failure
from corewise._server.metrics import Metrics


class Order(NamedTuple):
    """A request, in the terms of the Python API."""

    prompts: list[Encoded]
    keywords: Mapping[str, Any]
    n: int = 1


class Service:
    def __init__(self, llm: LLM, name: str, *, max_queue: int) -> None:
        self.name, self.context, self.created = name, llm.max_context, int(time.time())
        self._llm, self._submitter = llm, llm._open()
        self.engine, self.tokenizer = self._submitter.engine, self._submitter.tokenizer
        self.vocab_size = self._submitter.vocab_size
        self.metrics = Metrics(self.engine.load)
        self._capacity = self.engine.scheduler.limits.max_sequences + max_queue
        self._samples = 0
        self._warm_up()

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"There is no model {name!r:.100} here. Ask for {self.name!r}."
            raise Failure(message, status=404, code="model_not_found", param="model")

    @contextmanager
    def admitting(self, samples: int) -> Iterator[None]:
        """Holds places for a request, from before it is tokenized. Only the event loop calls this."""
        self.engine.check()
        if self._samples and self._samples + samples > self._capacity:
            message = f"The server is full: it has {self._samples:,} samples to finish. Try again shortly."
            raise Failure(message, status=429, code="rate_limit_exceeded", headers={"retry-after": "1"})
        self._samples += samples
        try:
            yield
        finally:
            self._samples -= samples

    def encode_prompts(self, given: Any) -> list[Encoded]:
        return encode_each(given, self._llm._as_prompt)

    def encode_chat(self, messages: Any, tools: Any, *, context: int | None = None) -> Encoded:
        return self._llm._encoder.chat(messages, tools, context or self.context)

    def prepare(self, order: Order, *, streams: bool, tenant: Hashable, started: float) -> Submit:
        return self._submitter.prepare(
            self, order.prompts, order.keywords, started=started, n=order.n, streams=streams, tenant=tenant
        )

    def _warm_up(self) -> None:
        """Indexing the vocabulary for grammars holds the GIL for a second, so no request may be first."""
        with suppress(CorewiseError):  # whoever needs what failed will be told
            self.prepare(Order([], {"regex": "a"}), streams=False, tenant=None, started=0)
        with suppress(CorewiseError):
            self.encode_chat([{"role": "user", "content": "Hello"}], None)
