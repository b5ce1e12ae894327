"""The models that draft tokens: a smaller one of the same series, or the target's own MTP head."""

from collections.abc import Mapping, Sequence
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from corewise._engine.history import Guess
from corewise._engine.pages import SequenceBlocks
from corewise._engine.request import Request
from corewise._engine.runner import DraftRunner, LocalRunner, ModelRunner
from corewise._engine.sampling import SampleRequest
from corewise._engine.scheduler import DecodeCostModel
from corewise._models.graph import SequenceChunk

_MOST_UNREAD_ROWS = 64
"""An MTP head lets so many of the target's hidden rows wait for a draft, before it computes them anyway."""
_UNKNOWN_CONFIDENCE = 0.6
"""For a draft model on ranks, which send back only its tokens."""


class DraftModel:
    """Computes a request's context only once it is first asked for a draft of it. It sees no images."""

    def __init__(self, runner: ModelRunner, target_vocab_size: int) -> None:
        self.runner = runner
        self.cost = DecodeCostModel()
        self._vocab_size = min(runner.vocab_size, target_vocab_size)  # the two may be padded differently
        self._blocks: dict[Request, SequenceBlocks] = {}
        self._drafted_from: dict[Request, int] = {}  # each request's length, until its drafts are verified

    def backlog(self, request: Request) -> int:
        """Tokens to compute before the first draft, were nothing cached."""
        blocks = self._blocks.get(request)
        return len(request.tokens) - (blocks.num_computed_tokens if blocks else 0)

    def step(self, drafts: Mapping[Request, Sequence[int]]) -> dict[Request, Guess]:
        """The token after each request's drafts, drawn with the target's noise, if there is room for it.

        A long backlog is worked off one step at a time, with no guess meanwhile, so that it stalls no stream.
        """
        room = self.runner.capacity.tokens
        chunks: dict[Request, SequenceChunk] = {}
        draws: dict[Request, SampleRequest] = {}
        for request, own in drafts.items():
            if not room or not self._reserve(request, own):
                continue
            blocks = self._blocks[request]
            start, length = blocks.num_computed_tokens, len(blocks.tokens)
            tokens = [*blocks.tokens[start : start + room], *own[max(0, start - length) :]][:room]
            if not self.runner.pool.grow(blocks, end := start + len(tokens)):
                continue
            if is_complete := end == length + len(own):
                draws[request] = SampleRequest(
                    len(draws), request.sampler_state, end, own, reads_logits=False
                )
            chunks[request] = self.runner.pool.chunk(blocks, tokens, int(is_complete))
            blocks.num_computed_tokens, self._drafted_from[request] = end, length
            room -= len(tokens)
        if not chunks:
            return {}
        if isinstance(self.runner, DraftRunner):
            self.runner.choose_head(request.tokens for request in draws)
        began = perf_counter()
        drawn = self._run(chunks, list(draws.values()))
        if (count := self.runner.capacity.tokens - room) <= 2 * len(chunks):
            self.cost.observe(count, perf_counter() - began)
        return {
            request: Guess(token, self._confidence(index, token))
            for index, (request, token) in enumerate(zip(draws, drawn, strict=True))
            if 0 <= token < self._vocab_size
        }

    def follow(self, request: Request, first_row: int, count: int) -> None:
        """Told of the `count` rows of the target's last step that a request has kept."""

    def roll_back(self, request: Request) -> None:
        """After verification, rolls back over the drafts that were refused."""
        if request in self._drafted_from:
            blocks = self._blocks[request]
            blocks.num_computed_tokens = min(blocks.num_computed_tokens, self._verified(request))
            self.runner.pool.publish(blocks)
            del self._drafted_from[request]

    def forget(self, request: Request) -> None:
        if blocks := self._blocks.pop(request, None):
            blocks.num_computed_tokens = min(blocks.num_computed_tokens, self._verified(request))
            self.runner.pool.release(blocks)
            self._drafted_from.pop(request, None)

    def _verified(self, request: Request) -> int:
        """How many of a request's tokens keep their keys after a draft."""
        return len(request.tokens) - 1

    def _reserve(self, request: Request, drafts: Sequence[int]) -> bool:
        if request in self._blocks and self.runner.pool.room_in_stage(self._blocks[request]) < 0:
            self.forget(request)
        blocks = self._blocks.get(request) or SequenceBlocks(
            request.tokens, request.namespace, request.boundaries, images=request.images
        )
        pending = [*blocks.tokens[blocks.num_computed_tokens :], *drafts]
        if (
            len(request.tokens) + len(drafts) >= self.runner.capacity.context
            or max(pending) >= self._vocab_size
        ):
            return False
        if not blocks.block_table and not self.runner.pool.attach(blocks, request.num_computed_tokens):
            return False
        self._blocks[request] = blocks
        return True

    def _confidence(self, draw: int, token: int) -> float:
        top = self.runner.top_tokens(draw)
        return top.get(token, 0.0) if top else _UNKNOWN_CONFIDENCE

    def _run(self, chunks: Mapping[Request, SequenceChunk], draws: Sequence[SampleRequest]) -> list[int]:
        return self.runner.step(list(chunks.values()), draws)


class MtpDraft(DraftModel):
    """Each of the head's tokens also needs the target's hidden row for the token before.

    A token whose row is not at hand, because it came from the target's prefix cache but is missing from the
    head's, gets zeros. That can only make the drafts worse.
    """

    runner: LocalRunner

    def __init__(self, runner: LocalRunner, target: LocalRunner) -> None:
        super().__init__(runner, target.vocab_size)
        self._target = target
        self._rows: dict[Request, dict[int, NDArray[np.float32]]] = {}  # by the position that reads each

    def follow(self, request: Request, first_row: int, count: int) -> None:
        rows, first = self._rows.setdefault(request, {}), request.num_computed_tokens - count + 1
        rows |= enumerate(self._target.hidden_output[first_row : first_row + count].copy(), first)
        if len(rows) > _MOST_UNREAD_ROWS:
            self._catch_up(request)

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._rows.pop(request, None)

    def _catch_up(self, request: Request) -> None:
        """Computes the head's keys for all but the newest of the rows, which a draft could start from."""
        end = request.num_computed_tokens
        if self._reserve(request, ()):
            blocks, pool = self._blocks[request], self.runner.pool
            while (start := blocks.num_computed_tokens) < end:
                tokens = blocks.tokens[start : min(end, start + self.runner.capacity.tokens)]
                if not pool.grow(blocks, start + len(tokens)):
                    break
                chunk = pool.chunk(blocks, tokens, 0)
                blocks.num_computed_tokens = chunk.end
                self._run({request: chunk}, [])
                pool.publish(blocks)
        self._rows[request] = {end: self._rows[request][end]}

    def _verified(self, request: Request) -> int:
        """Even accepted drafts are computed again, this time from the target's own hidden rows."""
        return min(self._drafted_from.get(request, len(request.tokens)), len(request.tokens) - 1)

    def _run(self, chunks: Mapping[Request, SequenceChunk], draws: Sequence[SampleRequest]) -> list[int]:
        row = 0
        for request, chunk in chunks.items():
            for position in range(chunk.position, chunk.end):
                self.runner.hidden_input[row] = self._rows.get(request, {}).pop(position, 0)
                row += 1
        drawn = super()._run(chunks, draws)
        drafting = (request for request, chunk in chunks.items() if chunk.logit_rows)
        for request, hidden in zip(drafting, self.runner.hidden_output, strict=False):
            self._rows[request] = {chunks[request].end: hidden.copy()}
        return drawn
