"""Drafts from a smaller model, which races under the target's noise and so tends to draw the same."""

from collections.abc import Mapping
from time import perf_counter

from corewise._engine.costs import DecodeCostModel
from corewise._engine.pages import SequenceBlocks
from corewise._engine.request import Request
from corewise._engine.runner import ModelRunner
from corewise._engine.sampling import SampleRequest
from corewise._graph import SequenceChunk


class DraftModel:
    """Computes a request's context only once it is first asked for a draft of it."""

    def __init__(self, runner: ModelRunner, target_vocab_size: int) -> None:
        self.runner = runner
        self.cost = DecodeCostModel()
        self._vocab_size = min(runner.vocab_size, target_vocab_size)  # the two may be padded differently
        self._blocks: dict[Request, SequenceBlocks] = {}
        self._drafts: dict[Request, list[int]] = {}

    def backlog(self, request: Request) -> int:
        """Tokens to compute before the first draft, were nothing cached."""
        return len(request.tokens) - (
            self._blocks[request].num_computed_tokens if request in self._blocks else 0
        )

    def draft(self, depths: Mapping[Request, int]) -> dict[Request, list[int]]:
        """Up to so many tokens for each request: fewer, if the draft model has no room for them.

        A long backlog is worked off one step per call, with no drafts meanwhile, so that it stalls no stream.
        """
        self._drafts = {request: [] for request, depth in depths.items() if self._reserve(request, depth)}
        active = list(self._drafts)
        while active:
            active = [
                request for request in self._step(active) if len(self._drafts[request]) < depths[request]
            ]
        return dict(self._drafts)

    def settle(self, request: Request) -> None:
        """After verification, rolls back over the drafts that were refused."""
        if request in self._drafts:
            blocks = self._blocks[request]
            blocks.num_computed_tokens = min(blocks.num_computed_tokens, len(request.tokens) - 1)
            self.runner.pool.publish(blocks)
            del self._drafts[request]

    def forget(self, request: Request) -> None:
        if blocks := self._blocks.pop(request, None):
            blocks.num_computed_tokens = min(blocks.num_computed_tokens, len(request.tokens) - 1)
            self.runner.pool.release(blocks)
            self._drafts.pop(request, None)

    def _reserve(self, request: Request, depth: int) -> bool:
        if request in self._blocks and self.runner.pool.room_in_stage(self._blocks[request]) < 0:
            self.forget(request)
        length = len(request.tokens) + depth
        blocks = self._blocks.get(request) or SequenceBlocks(
            request.tokens, request.namespace, request.boundaries
        )
        if (
            length > self.runner.capacity.context
            or max(blocks.tokens[blocks.num_computed_tokens :]) >= self._vocab_size
        ):
            return False
        if not blocks.block_table and not self.runner.pool.attach(blocks, len(blocks.tokens) - 1):
            return False
        self._blocks[request] = blocks
        return True

    def _step(self, requests: list[Request]) -> list[Request]:
        """One step of the draft model. Returns the requests that can be drafted further."""
        room = self.runner.capacity.tokens
        spans: list[SequenceChunk] = []
        draws: dict[Request, SampleRequest] = {}
        for request in requests:
            blocks, drafts = self._blocks[request], self._drafts[request]
            pending = drafts[-1:] or blocks.tokens[blocks.num_computed_tokens :]
            tokens = pending[:room]
            if not tokens or not self.runner.pool.grow(blocks, blocks.num_computed_tokens + len(tokens)):
                continue
            if complete := len(tokens) == len(pending):
                position = blocks.num_computed_tokens + len(tokens)
                draws[request] = SampleRequest(
                    len(draws), request.sampler_state, position, drafts, reads_logits=False
                )
            spans.append(
                SequenceChunk(
                    tokens, blocks.num_computed_tokens, blocks.block_table, int(complete), blocks.rope_stage
                )
            )
            blocks.num_computed_tokens += len(tokens)
            room -= len(tokens)
        if not spans:
            return []
        start = perf_counter()
        drawn = self.runner.step(spans, list(draws.values()))
        if (count := self.runner.capacity.tokens - room) <= 2 * len(spans):
            self.cost.observe(count, perf_counter() - start)
        valid = {
            request: token
            for request, token in zip(draws, drawn, strict=True)
            if 0 <= token < self._vocab_size
        }
        for request, token in valid.items():
            self._drafts[request].append(token)
        return [request for request, token in valid.items() if token not in request.spec.end_tokens]
