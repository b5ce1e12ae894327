"""The `LLM` class."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from corewise import _checks as check
from corewise._engine.api.calls import Call, CallKeywords, Encode, with_json_schema
from corewise._engine.api.model import LoadedModel, ScoringPass
from corewise._engine.api.prompts import EncodedPrompt, Messages, Prompt, Tools, is_batch, is_chat, is_list
from corewise._engine.api.streams import AsyncStream, Stream, Submit
from corewise._engine.config import EngineConfig
from corewise._engine.options import with_signature_of
from corewise._engine.outputs import Output
from corewise._engine.profile import Profile
from corewise._engine.request_options import Keywords, check_options
from corewise._errors import CorewiseError, EngineError
from corewise._text.images import with_paths


class LLM:
    """A loaded model. Any number of threads and tasks may call it at once; their requests share its steps.

    docs/usage.md describes every keyword.
    """

    @with_signature_of(EngineConfig)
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
    def generate(self, prompt: Prompt, *, n: None = None, **keywords: Unpack[CallKeywords]) -> Output: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompt, *, n: int, **keywords: Unpack[CallKeywords]) -> list[Output]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: None = None, **keywords: Unpack[CallKeywords]
    ) -> list[Output]: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: int, **keywords: Unpack[CallKeywords]
    ) -> list[list[Output]]: ...
    def generate(self, prompt: Any, *, n: int | None = None, **keywords: Unpack[CallKeywords]) -> Any:
        """Continues text or token ids, as they are. A list of prompts runs as one batch.

        With `n`, each prompt's output is a list of that many samples.
        """
        return self._run(Call(prompt, n, keywords), _encode_prompts)

    @overload
    def chat(
        self, messages: Messages, tools: Tools = None, *, n: None = None, **keywords: Unpack[CallKeywords]
    ) -> Output: ...
    @overload
    def chat(
        self, messages: Any, tools: Tools = None, *, n: int | None = None, **keywords: Unpack[CallKeywords]
    ) -> Any: ...
    def chat(
        self, messages: Any, tools: Tools = None, *, n: int | None = None, **keywords: Unpack[CallKeywords]
    ) -> Any:
        """Answers messages, through the chat template. A list of chats runs as one batch."""
        return self._run(Call(messages, n, keywords), partial(_encode_chats, tools))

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

    async def agenerate(self, prompt: Any, *, n: int | None = None, **keywords: Unpack[CallKeywords]) -> Any:
        """`generate`, for asyncio. Cancelling the task stops the work."""
        return await self._arun(Call(prompt, n, keywords), _encode_prompts)

    async def achat(
        self, messages: Any, tools: Tools = None, *, n: int | None = None, **keywords: Unpack[CallKeywords]
    ) -> Any:
        """`chat`, for asyncio."""
        return await self._arun(Call(messages, n, keywords), partial(_encode_chats, tools))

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

    def tokenize(
        self,
        prompt: str | Messages,
        tools: Tools = None,
        *,
        add_special_tokens: bool = True,
        **keywords: Unpack[Keywords],
    ) -> list[int]:
        """The ids that `generate` would run for text, or `chat` for messages, even beyond the context.

        Without `add_special_tokens`, text gets no BOS token.
        """
        model, given = model_of(self), with_json_schema(keywords)
        check_options(given, {}, model.vocab_size)
        if is_batch(prompt) or not (isinstance(prompt, str) or is_chat(prompt)):
            raise check.invalid("What is tokenized", prompt, "one text or one list of messages")
        check.flag("add_special_tokens", add_special_tokens)
        if isinstance(prompt, str) and not (tools or given):
            return model.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        if not add_special_tokens:
            raise CorewiseError("add_special_tokens=False is for plain text, with no other keywords.")
        return _encode_one(model, prompt, tools, given, sys.maxsize).tokens

    def detokenize(
        self, token_ids: Sequence[int] | NDArray[np.integer[Any]], *, skip_special_tokens: bool = False
    ) -> str:
        """The inverse of `tokenize`. Special tokens are spelled out, except the BOS that it would add."""
        model = model_of(self)
        if not is_list(token_ids):
            raise check.invalid("token_ids", token_ids, "a list of token ids")
        tokenizer, last = model.tokenizer, model.vocab_size - 1
        ids = [check.integer(f"Token id {place:,}", id, 0, last) for place, id in enumerate(token_ids)]
        if check.flag("skip_special_tokens", skip_special_tokens):
            return tokenizer.decode(ids)
        if ids[: len(tokenizer.prefix_ids)] == tokenizer.prefix_ids:
            del ids[: len(tokenizer.prefix_ids)]
        text = b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if tokenizer.drops_leading_space else text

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

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)  # it waits for the step that is running

    def _run(self, call: Call, encode: Encode) -> Any:
        with Stream(call.prepare(model_of(self), encode)) as stream, call.gathering() as take:
            stream._gather(take)
        return call.result

    async def _arun(self, call: Call, encode: Encode) -> Any:
        async with AsyncStream(lambda: call.prepare(model_of(self), encode)) as stream:
            with call.gathering() as take:
                await stream._gather(take)
        return call.result

    def _prepare_stream(self, given: Any, tools: Tools, n: int | None, keywords: Mapping[str, Any]) -> Submit:
        if is_batch(given):
            raise CorewiseError(
                "A stream takes one prompt or chat. Open one for each; they will share steps."
            )
        started, model, keywords = perf_counter(), model_of(self), with_json_schema(keywords)
        prompt = _encode_one(model, given, tools, keywords, model.max_context)
        return model.prepare([prompt], keywords, started=started, n=n, streams=True)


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


def _encode_prompts(model: LoadedModel, given: Any, keywords: Mapping[str, Any]) -> list[EncodedPrompt]:
    return model.prompts.prompts(given, keywords, model.max_context)


def _encode_chats(
    tools: Tools, model: LoadedModel, given: Any, keywords: Mapping[str, Any]
) -> list[EncodedPrompt]:
    return model.prompts.chats(with_paths(given), tools, keywords, model.max_context)


def _encode_one(
    model: LoadedModel, given: Any, tools: Tools, keywords: Mapping[str, Any], context: int
) -> EncodedPrompt:
    """A chat, or else a raw prompt, for which `tools` are refused."""
    if is_chat(given):
        return model.prompts.chat(with_paths(given), tools, context, keywords)
    return model.prompts.prompts(given, {**keywords, "tools": tools} if tools else keywords, context)[0]
