"""Turns a call's prompts and keywords into requests for the engine."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from corewise import _checks as check
from corewise._engine.api.loading import ModelSource
from corewise._engine.api.options import MAX_SAMPLES, check_options
from corewise._engine.api.prompts import EncodedPrompt, end_tokens
from corewise._engine.api.streams import Deliver, Started, Submit
from corewise._engine.engine import Engine
from corewise._engine.outputs import Piece, ToolCall, joined_calls
from corewise._engine.pages import CacheNamespace
from corewise._engine.request import LogitsHook, Request, RequestSpec
from corewise._engine.sampling import SamplingParams
from corewise._text import IncrementalDetokenizer, PreparedChat


class ScoringPass(NamedTuple):
    """Checked tokens to run for their logits alone."""

    tokens: list[int]
    first_logit: int
    on_logits: LogitsHook
    leader: int | None = None
    """The place of an earlier pass that starts with the same tokens. This one waits to reuse them."""


class Submitter:
    def __init__(self, model: ModelSource, engine: Engine, *, prefix_cache: bool) -> None:
        self.engine, self.tokenizer, self.vocab_size = engine, model.tokenizer, model.graph.vocab_size
        self._defaults = model.checkpoint.generation.sampling
        self._end_tokens = end_tokens(model)
        self._prefix_cache = prefix_cache
        self._scopes = WeakValueDictionary[Hashable, CacheNamespace]()  # each lives as long as it has pages

    def prepare(
        self,
        owner: object,
        prompts: Sequence[EncodedPrompt],
        keywords: Mapping[str, Any],
        *,
        started: float,
        n: int | None = None,
        streams: bool = False,
        tenant: Hashable = None,
        on_logits: LogitsHook | None = None,
        scores_prompt: bool = False,
    ) -> Submit:
        """Checks everything, so that a batch with one bad prompt starts none of its requests.

        The `owner` is kept alive for as long as the requests can be cancelled. Cached prefixes are
        shared only within a `tenant`, since a hit tells what somebody has sent before. A tenant may be many
        people, so its matches are guarded. None is the program that owns the model.
        """
        options = check_options(keywords, self._defaults, self.vocab_size)
        samples = 1 if n is None else check.integer("n", n, 1, MAX_SAMPLES)
        namespace = self._scope(tenant)
        scores_prompt = scores_prompt or options.prompt_logprobs is not None

        def job(prompt: EncodedPrompt) -> RequestSpec:
            room = self.engine.runner.capacity.context - len(prompt.tokens)
            return RequestSpec(
                prompt=prompt.tokens,
                sampling=options.sampling,
                seed=options.choose_seed(),
                max_tokens=room if options.max_tokens is None else min(options.max_tokens, room),
                end_tokens=frozenset() if options.ignore_eos else self._end_tokens,
                namespace=namespace
                or CacheNamespace(retains=False),  # even then, a prompt's samples share its pages
                boundaries=prompt.boundaries(self.tokenizer) if namespace and namespace.guarded else (),
                started=started,
                grammar=prompt.grammar,
                logprobs=options.logprobs,
                prompt_logprobs=options.prompt_logprobs,
                streams=streams,
                on_logits=on_logits,
                first_logit=0 if scores_prompt else len(prompt.tokens) - 1,
            )

        def submit(deliver: Deliver) -> Started:
            requests: list[Request] = []
            for prompt in prompts:
                shared = job(prompt)
                for index in range(samples):
                    receiver = reading(prompt.turn, partial(deliver, len(requests)))
                    request = Request(shared, index, self._text_stream(prompt, options.stop), receiver)
                    request.leader = requests[-index] if index else None
                    requests.append(request)
            self.engine.submit(requests)
            return len(requests), partial(self._cancel, requests, owner)

        return submit

    def prepare_passes(self, owner: object, passes: Sequence[ScoringPass]) -> Submit:
        """They start in the order given, and generate nothing."""
        namespace = self._scope(None)

        def submit(deliver: Deliver) -> Started:
            requests: list[Request] = []
            for place, each in enumerate(passes):
                job = RequestSpec(
                    prompt=each.tokens,
                    sampling=SamplingParams(),
                    seed=0,
                    max_tokens=0,
                    end_tokens=frozenset(),
                    namespace=namespace or CacheNamespace(retains=False),
                    started=perf_counter(),
                    on_logits=each.on_logits,
                    first_logit=each.first_logit,
                )
                request = Request(
                    job, 0, IncrementalDetokenizer(self.tokenizer, (), ()), partial(deliver, place)
                )
                request.leader = None if each.leader is None else requests[each.leader]
                requests.append(request)
            self.engine.submit(requests)
            return len(requests), partial(self._cancel, requests, owner)

        return submit

    def _scope(self, tenant: Hashable) -> CacheNamespace | None:
        if not self._prefix_cache:
            return None
        return self._scopes.setdefault(tenant, CacheNamespace(guarded=tenant is not None))

    def _text_stream(self, prompt: EncodedPrompt, stop: Sequence[str]) -> IncrementalDetokenizer:
        return (
            prompt.turn.text_stream(stop)
            if prompt.turn
            else IncrementalDetokenizer(self.tokenizer, stop, prompt.tokens)
        )

    def _cancel(self, requests: list[Request], owner: object) -> None:
        self.engine.cancel(requests)


Receiver = Callable[[Piece | Exception], None]


def reading(turn: PreparedChat | None, deliver: Receiver) -> Receiver:
    """Output that can hold neither reasoning nor calls goes straight through."""
    return (
        _ReplySplitter(turn, deliver)
        if turn and (turn.reply_format.think or turn.reply_format.names)
        else deliver
    )


class _ReplySplitter:
    def __init__(self, turn: PreparedChat, deliver: Receiver) -> None:
        self._turn, self._parser, self._deliver = turn, turn.parser(), deliver
        self._call = ToolCall(index=0, id="", name="", arguments="")  # the latest, without its arguments
        self._tokens: list[int] = []
        self._has_reasoned = False

    def __call__(self, news: Piece | Exception) -> None:
        self._deliver(self._parted(news) if isinstance(news, Piece) else news)

    def _parted(self, piece: Piece) -> Piece:
        deltas = self._parser.push(piece.text) + (self._parser.flush() if piece.finish_reason else [])
        texts, calls = {"reasoning": "", "content": ""}, []
        for delta in deltas:
            if delta.kind == "call":
                self._call = ToolCall(index=delta.index, id=delta.id, name=delta.text, arguments="")
                calls.append(self._call)
            elif delta.kind == "arguments":
                calls.append(replace(self._call, arguments=delta.text))
            else:
                texts[delta.kind] += delta.text
        self._tokens += piece.token_ids
        self._has_reasoned |= bool(texts["reasoning"])
        return replace(
            piece,
            text=texts["content"],
            reasoning=texts["reasoning"],
            tool_calls=joined_calls(calls),
            finish_reason=self._parser.finish_reason(piece.finish_reason),
            stats=piece.stats and replace(piece.stats, reasoning_tokens=self._reasoning_tokens()),
        )

    def _reasoning_tokens(self) -> int:
        """Those up to the end of the closing tag, or all if it never came."""
        if not self._has_reasoned or not (tags := self._turn.reply_format.think):
            return 0
        spelled = [self._turn.tokenizer.token_bytes(token) for token in self._tokens]
        before, tag, _ = b"".join(spelled).partition(tags.close.encode())
        return (
            1 + bisect_left(list(accumulate(map(len, spelled))), len(before + tag)) if tag else len(spelled)
        )
