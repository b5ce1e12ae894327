"""The `LLM` class."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, Concatenate, ParamSpec, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from corewise._engine.api.model import LoadedModel, ScoringPass
from corewise._engine.api.prompts import Messages, Prompt, Tools, is_batch, is_chat
from corewise._engine.api.streams import AsyncStream, Stream, Submit
from corewise._engine.config import EngineConfig
from corewise._engine.outputs import Output
from corewise._engine.profile import Profile
from corewise._engine.request_options import Keywords
from corewise._errors import CorewiseError, EngineError

P = ParamSpec("P")


def _with_signature_of(
    config: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Gives a method the parameters of a dataclass, for type checkers and for `help`."""

    def decorate(method: Any) -> Any:
        method.__signature__ = inspect.signature(config.__init__)
        return method

    return decorate


class LLM:
    """A loaded model. Any number of threads and tasks may call it at once; their requests share its steps.

    docs/usage.md describes every keyword.
    """

    @_with_signature_of(EngineConfig)
    def __init__(self, *model: Any, **options: Any) -> None:
        self._wrap(LoadedModel(EngineConfig(*model, **options)))

    def _wrap(self, loaded: LoadedModel) -> None:
        self._model: LoadedModel | None = loaded
        self._weight_bytes, self._max_context = loaded.weight_bytes, loaded.max_context

    @property
    def weight_bytes(self) -> int:
        """All weights as they are held in memory, a draft model's and every rank's included."""
        return self._weight_bytes

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return self._max_context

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
        model = model_of(self)
        prompt = model.prompts.prompt(token_ids, model.max_context, room=0)
        result = np.empty((len(prompt.tokens), model.vocab_size), np.float32)
        submit = model.prepare_passes([ScoringPass(prompt.tokens, 0, result.__setitem__)])
        (output,) = Stream(submit)._outputs()
        if output.finish_reason == "cancelled":
            raise EngineError(_CLOSED)
        return result

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Times every kernel of the steps taken meanwhile. The machine is measured before and after."""
        engine, profile = model_of(self).engine, Profile()

        def switch(to: Profile | None) -> None:
            profile._rooflines.append(engine.runner.measure_roofline())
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
        if model := self._model:
            model.close()
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(
        self, prompts: Any, n: int | None, keywords: Mapping[str, Any], *, streams: bool = False
    ) -> Submit:
        started, model = perf_counter(), model_of(self)
        encoded = model.prompts.prompts(prompts, keywords, model.max_context)
        return model.prepare(encoded, keywords, started=started, n=n, streams=streams)

    def _prepare_chat(
        self, chats: Any, tools: Tools, n: int | None, keywords: Mapping[str, Any], *, streams: bool = False
    ) -> Submit:
        started, model = perf_counter(), model_of(self)
        encoded = model.prompts.chats(chats, tools, keywords, model.max_context)
        return model.prepare(encoded, keywords, started=started, n=n, streams=streams)

    def _prepare_stream(self, given: Any, tools: Tools, n: int | None, keywords: Mapping[str, Any]) -> Submit:
        if is_batch(given):
            raise CorewiseError(
                "A stream takes one prompt or chat. Open one for each; they will share steps."
            )
        if is_chat(given):
            return self._prepare_chat(given, tools, n, keywords, streams=True)
        return self._prepare(given, n, {**keywords, "tools": tools} if tools else keywords, streams=True)


_CLOSED = "This LLM is closed. Create another."


def model_of(llm: LLM) -> LoadedModel:
    """For corewise's own code, where it needs more of an `LLM` than its public calls."""
    if (model := llm._model) is None:
        raise EngineError(_CLOSED)
    return model


def llm_of(model: LoadedModel) -> LLM:
    """For corewise's own code, where it loads a model in its own way."""
    llm = object.__new__(LLM)
    llm._wrap(model)
    return llm


def _shaped(outputs: list[Output], given: Any, n: int | None) -> Any:
    by_prompt = outputs if n is None else [outputs[start : start + n] for start in range(0, len(outputs), n)]
    return by_prompt if is_batch(given) else by_prompt[0]
