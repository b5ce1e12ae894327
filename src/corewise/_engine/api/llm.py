"""The `LLM` class."""

import os
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from corewise._engine.api.loading import ModelSource, assemble
from corewise._engine.api.options import Keywords
from corewise._engine.api.prompts import Messages, Prompt, PromptProcessor, Tools, is_batch, is_chat
from corewise._engine.api.settings import check_settings
from corewise._engine.api.streams import AsyncStream, Stream, Submit
from corewise._engine.api.submission import Submitter
from corewise._engine.outputs import Output
from corewise._engine.profile import Profile
from corewise._errors import CorewiseError, EngineError

_Path = str | os.PathLike[str]


class LLM:
    """A loaded model. Any number of threads and tasks may call it at once; their requests share its steps.

    docs/python.md describes every keyword.
    """

    def __init__(
        self,
        model: _Path,
        *,
        weights: str = "auto",
        kv: str = "int8",
        threads: int | None = None,
        cores: str | Collection[int] | None = None,
        numa: str | int | Collection[int] = "auto",
        ranks: int | None = None,
        nodes: str | Sequence[str] | None = None,
        max_context: int | None = None,
        revision: str | None = None,
        template: _Path | None = None,
        draft: _Path | None = None,
        speculate: str | int = "auto",
        prefix_cache: bool = True,
        max_batch_tokens: int = 512,
        max_batch_sequences: int | None = None,
        batching: str = "continuous",
        batch_window_ms: float = 0,
        kv_memory: int | str | None = None,
    ) -> None:
        settings = check_settings(
            weights=weights,
            kv=kv,
            threads=threads,
            cores=cores,
            numa=numa,
            ranks=ranks,
            nodes=nodes,
            max_context=max_context,
            kv_memory=kv_memory,
            speculate=speculate,
            prefix_cache=prefix_cache,
            max_batch_tokens=max_batch_tokens,
            max_batch_sequences=max_batch_sequences,
            batching=batching,
            batch_window_ms=batch_window_ms,
        )
        if settings.layout:
            from corewise._engine.parallel.launch import join

            join(settings.layout)  # under the user's own launcher, only rank 0 goes on
        target = ModelSource.open(model, revision)
        self._encoder = PromptProcessor(target, template)
        draft_model = None if draft is None else ModelSource.open(draft)
        engine, self._rank_bytes, digest = assemble(target, draft_model, settings)
        self._digest = digest + target.checkpoint.text_fingerprint()  # which instances compare
        self._finalizer = weakref.finalize(self, engine.close)  # also runs when the interpreter exits
        self._submitter: Submitter | None = Submitter(target, engine, prefix_cache=settings.prefix_cache)
        self._context, self._vocab_size = engine.runner.capacity.context, target.graph.vocab_size

    @property
    def weight_bytes(self) -> int:
        """All weights as they are held in memory, a draft model's and every rank's included."""
        return sum(self._rank_bytes)

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return self._context

    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **keywords: Unpack[Keywords]) -> Output: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompt, *, n: int, **keywords: Unpack[Keywords]) -> list[Output]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: None = None, **keywords: Unpack[Keywords]
    ) -> list[Output]: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: int, **keywords: Unpack[Keywords]
    ) -> list[list[Output]]: ...
    def generate(self, prompt: Any, *, n: int | None = None, **keywords: Unpack[Keywords]) -> Any:
        """Continues text or token ids, as they are. A list of prompts runs as one batch.

        With `n`, each prompt's output is a list of that many samples.
        """
        return _shaped(Stream(self._prepare(prompt, n, keywords))._outputs(), prompt, n)

    @overload
    def chat(
        self, messages: Messages, tools: Tools = None, *, n: None = None, **keywords: Unpack[Keywords]
    ) -> Output: ...
    @overload
    def chat(
        self, messages: Any, tools: Tools = None, *, n: int | None = None, **keywords: Unpack[Keywords]
    ) -> Any: ...
    def chat(
        self, messages: Any, tools: Tools = None, *, n: int | None = None, **keywords: Unpack[Keywords]
    ) -> Any:
        """Answers messages, through the chat template. A list of chats runs as one batch."""
        return _shaped(Stream(self._prepare_chat(messages, tools, n, keywords))._outputs(), messages, n)

    def stream(
        self,
        prompt: Prompt | Messages,
        tools: Tools = None,
        *,
        n: int | None = None,
        **keywords: Unpack[Keywords],
    ) -> Stream:
        """Continues a prompt or answers messages, in pieces. The last has `finish_reason` and `stats`."""
        return Stream(self._prepare_stream(prompt, tools, n, keywords))

    async def agenerate(self, prompt: Any, *, n: int | None = None, **keywords: Unpack[Keywords]) -> Any:
        """`generate`, for asyncio. Cancelling the task stops the work."""
        outputs = await AsyncStream(lambda: self._prepare(prompt, n, keywords))._outputs()
        return _shaped(outputs, prompt, n)

    async def achat(
        self, messages: Any, tools: Tools = None, *, n: int | None = None, **keywords: Unpack[Keywords]
    ) -> Any:
        """`chat`, for asyncio."""
        stream = AsyncStream(lambda: self._prepare_chat(messages, tools, n, keywords))
        return _shaped(await stream._outputs(), messages, n)

    def astream(
        self,
        prompt: Prompt | Messages,
        tools: Tools = None,
        *,
        n: int | None = None,
        **keywords: Unpack[Keywords],
    ) -> AsyncStream:
        """`stream`, for `async for`. A thread checks the request, so the first read raises a mistake."""
        return AsyncStream(lambda: self._prepare_stream(prompt, tools, n, keywords))

    def logits(self, token_ids: Prompt) -> NDArray[np.float32]:
        """`[len(token_ids), vocabulary]`, through the same kernels and KV cache as generation."""
        prompt = self._encoder.prompt(token_ids, self._context, room=0)
        result = np.empty((len(prompt.tokens), self._vocab_size), np.float32)
        keywords = {"max_tokens": 0}
        submit = self._open().prepare(
            self, [prompt], keywords, started=perf_counter(), on_logits=result.__setitem__, scores_prompt=True
        )
        (output,) = Stream(submit)._outputs()
        if output.finish_reason == "cancelled":
            raise EngineError(_CLOSED)
        return result

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Times every kernel of the steps taken meanwhile. The machine is measured before and after."""
        engine, profile = self._open().engine, Profile()

        def switch(to: Profile | None) -> None:
            profile._ceilings.append(engine.runner.measure_roofline())
            engine.core.profile = to

        if engine.core.profile:
            raise CorewiseError("This LLM is being profiled already. End that first.")
        engine.between_steps(partial(switch, profile))
        try:
            yield profile
        finally:
            engine.between_steps(partial(switch, None))

    def close(self) -> None:
        """Cancels unfinished requests, ends the threads and frees the memory."""
        self._finalizer()
        self._submitter = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Submitter:
        if (submitter := self._submitter) is None:
            raise EngineError(_CLOSED)
        return submitter

    def _prepare(
        self, prompts: Any, n: int | None, keywords: Mapping[str, Any], *, streams: bool = False
    ) -> Submit:
        started, submitter = perf_counter(), self._open()
        encoded = self._encoder.prompts(prompts, keywords, self._context)
        return submitter.prepare(self, encoded, keywords, started=started, n=n, streams=streams)

    def _prepare_chat(
        self, chats: Any, tools: Tools, n: int | None, keywords: Mapping[str, Any], *, streams: bool = False
    ) -> Submit:
        started, submitter = perf_counter(), self._open()
        encoded = self._encoder.chats(chats, tools, keywords, self._context)
        return submitter.prepare(self, encoded, keywords, started=started, n=n, streams=streams)

    def _prepare_stream(self, given: Any, tools: Tools, n: int | None, keywords: Mapping[str, Any]) -> Submit:
        if is_batch(given):
            raise CorewiseError(
                "A stream takes one prompt or chat. Open one for each; they will share steps."
            )
        if is_chat(given):
            return self._prepare_chat(given, tools, n, keywords, streams=True)
        return self._prepare(given, n, {**keywords, "tools": tools} if tools else keywords, streams=True)


_CLOSED = "This LLM is closed. Create another."


def _shaped(outputs: list[Output], given: Any, n: int | None) -> Any:
    by_prompt = outputs if n is None else [outputs[start : start + n] for start in range(0, len(outputs), n)]
    return by_prompt if is_batch(given) else by_prompt[0]
