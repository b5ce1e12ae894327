"""A loaded model: it turns prompts and keywords into requests for its engine.

`LLM` is a thin front on one. The server and the measuring tools take it directly.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self

from corewise import _checks as check
from corewise._engine.api.loading import ModelSource, start_in_process, with_draft
from corewise._engine.api.prompts import EncodedPrompt, PromptProcessor, end_tokens
from corewise._engine.api.replies import splitting_replies
from corewise._engine.api.streams import Deliver, Started, Submit
from corewise._engine.config import EngineConfig
from corewise._engine.machine import Machine, this_machine
from corewise._engine.page_files import private_folder
from corewise._engine.pages import CacheNamespace
from corewise._engine.request import LogitsHook, Request, RequestSpec
from corewise._engine.request_options import MAX_SAMPLES, RequestOptions, SamplingParams, check_options
from corewise._text import IncrementalDetokenizer


class ScoringPass(NamedTuple):
    """Checked tokens to run for their logits alone."""

    tokens: list[int]
    first_logit: int
    on_logits: LogitsHook
    leader: int | None = None
    """The index of an earlier pass that starts with the same tokens. This one waits to reuse their KV."""


class LoadedModel:
    """It is closed once nothing holds it, not even an unfinished stream."""

    def __init__(
        self, config: EngineConfig, machine: Machine | None = None, source: ModelSource | None = None
    ) -> None:
        """`source` is the config's model, if the caller has opened it already."""
        if config.prompt_cache:
            private_folder(Path(config.prompt_cache))  # a bad folder is refused before any download
        start = start_in_process
        if layout := config.layout:
            from corewise._engine.api.distribution import start_on_ranks as start
            from corewise._engine.parallel.launch import join

            join(layout)  # under the user's own launcher, only rank 0 goes on
        source = (source or ModelSource.of(config)).with_vision(config)
        assert (source.checkpoint.adapter is None) == (config.lora is None), "opened for another config"
        self._vision = source.vision
        self.config, self.prompts = config, PromptProcessor(source, config.template)
        self.engine, self.rank_bytes, digest = start(
            with_draft(source, config), config, machine or this_machine()
        )
        self._finalizer = weakref.finalize(self, self.engine.close)  # also runs when the interpreter exits

        self.tokenizer, self.vocab_size = source.tokenizer, source.graph.vocab_size
        self.max_context = self.engine.runner.capacity.context
        self.digest = digest + source.checkpoint.text_fingerprint()
        """Of the config, weights, tokenizer and templates. Replicas compare it."""
        self._defaults, self._end_tokens = source.checkpoint.generation.sampling, end_tokens(source)
        # A namespace lives as long as a request or a cached page holds it.
        self._namespaces = weakref.WeakValueDictionary[Hashable, CacheNamespace]()

    @property
    def weight_bytes(self) -> int:
        """With a vision tower's, once an image has loaded it."""
        tower = self._vision and self._vision.host
        return sum(self.rank_bytes) + (tower.weight_bytes if tower else 0)

    def prepare(
        self,
        prompts: Sequence[EncodedPrompt],
        keywords: Mapping[str, Any],
        *,
        started: float,
        n: int | None = None,
        streams: bool = False,
        tenant: Hashable = None,
        on_logits: LogitsHook | None = None,
    ) -> Submit:
        """Checks everything, so that a batch with one bad prompt starts none of its requests.

        Cached prefixes are shared only within a `tenant`, since a hit tells what somebody has sent before. A
        tenant may be many people, so its matches are guarded. None is the program that owns the model.
        The prompt cache knows a tenant by its `repr`, which must mean the same people after a restart.
        """
        options = check_options(keywords, self._defaults, self.vocab_size)
        samples = 1 if n is None else check.integer("n", n, 1, MAX_SAMPLES)
        self.prepare_images(prompts, tenant)
        is_recurrent = self.engine.runner.paging.state_pages > 0

        def spec_of(prompt: EncodedPrompt) -> RequestSpec:
            room, namespace = self.max_context - len(prompt.tokens), self._namespace(tenant)
            ends = self._end_tokens | prompt.stop_token_ids
            return RequestSpec(
                prompt=prompt.tokens,
                sampling=options.sampling,
                seed=options.choose_seed(),
                max_tokens=room if options.max_tokens is None else min(options.max_tokens, room),
                end_tokens=options.stop_token_ids.union(() if options.ignore_eos else ends),
                namespace=namespace,
                boundaries=prompt.boundaries(self.tokenizer) if namespace.guarded or is_recurrent else (),
                images=prompt.images,
                started=started,
                grammar=prompt.grammar,
                logprobs=options.logprobs,
                prompt_logprobs=options.prompt_logprobs,
                streams=streams,
                on_logits=on_logits,
                first_logit=len(prompt.tokens) - 1 if options.prompt_logprobs is None else 0,
            )

        def submit(deliver: Deliver) -> Started:
            requests: list[Request] = []
            for prompt in prompts:
                spec = spec_of(prompt)
                for index in range(samples):
                    receiver = splitting_replies(prompt.turn, partial(deliver, len(requests)))
                    request = Request(spec, index, self._detokenizer(prompt, options), receiver)
                    request.leader = requests[-index] if index else None
                    requests.append(request)
            return self._submit(requests)

        return submit

    def prepare_images(self, prompts: Sequence[EncodedPrompt], tenant: Hashable = None) -> None:
        """A part of `prepare`, which refuses a damaged picture. The first loads the tower."""
        if self._vision and (images := [image for prompt in prompts for image in prompt.images]):
            self.engine.check()
            self._vision.prepare(images, partial(self.engine.core.images.has, self._namespace(tenant)))

    def prepare_passes(self, passes: Sequence[ScoringPass]) -> Submit:
        """They start in the order given, and generate nothing."""

        def submit(deliver: Deliver) -> Started:
            requests: list[Request] = []
            for index, each in enumerate(passes):
                spec = RequestSpec(
                    prompt=each.tokens,
                    sampling=SamplingParams(),
                    seed=0,
                    max_tokens=0,
                    end_tokens=frozenset(),
                    namespace=self._namespace(None),
                    started=perf_counter(),
                    on_logits=each.on_logits,
                    first_logit=each.first_logit,
                )
                request = Request(spec, 0, IncrementalDetokenizer(self.tokenizer), partial(deliver, index))
                request.leader = None if each.leader is None else requests[each.leader]
                requests.append(request)
            return self._submit(requests)

        return submit

    def close(self) -> None:
        """Cancels unfinished requests, and ends the threads or ranks that no other model uses."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _namespace(self, tenant: Hashable) -> CacheNamespace:
        if not self.config.prefix_cache:
            return CacheNamespace(retains=False)  # a prompt's samples still share its pages
        namespace = CacheNamespace(guarded=tenant is not None, name=repr(tenant))
        return self._namespaces.setdefault(tenant, namespace)

    def _detokenizer(self, prompt: EncodedPrompt, options: RequestOptions) -> IncrementalDetokenizer:
        stop, skips = options.stop, options.skip_special_tokens
        if prompt.turn:
            return prompt.turn.detokenizer(stop, skip_special_tokens=skips)
        return IncrementalDetokenizer(
            self.tokenizer,
            stop,
            prompt.tokens,
            skip_special_tokens=skips,
            continues=bool(prompt.stop_token_ids),
        )

    def _submit(self, requests: list[Request]) -> Started:
        self.engine.submit(requests)
        return len(requests), lambda: self.engine.cancel(requests)  # holding `self` keeps the model open
