"""Drafts from a smaller model, which races under the target's noise and so tends to draw the same."""

from collections.abc import Mapping
from time import perf_counter

from corewise._engine.costs import DecodeCost
from corewise._engine.pages import Track
from corewise._engine.request import Request
from corewise._engine.runner import BaseRunner
from corewise._engine.sampling import Draw
from corewise._graph import Span


class Drafter:
    """Computes a request's context only once it is first asked for a draft of it."""

    def __init__(self, runner: BaseRunner, target_vocab_size: int) -> None:
        self.runner = runner
        self.cost = DecodeCost()
        self._vocab_size = min(runner.vocab_size, target_vocab_size)  # the two may be padded differently
        self._tracks: dict[Request, Track] = {}
        self._drafts: dict[Request, list[int]] = {}

    def backlog(self, request: Request) -> int:
        """Tokens to compute before the first draft, were nothing cached."""
        return len(request.tokens) - (self._tracks[request].computed if request in self._tracks else 0)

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
            track = self._tracks[request]
            track.computed = min(track.computed, len(request.tokens) - 1)
            self.runner.pool.publish(track)
            del self._drafts[request]

    def forget(self, request: Request) -> None:
        if track := self._tracks.pop(request, None):
            track.computed = min(track.computed, len(request.tokens) - 1)
            self.runner.pool.release(track)
            self._drafts.pop(request, None)

    def _reserve(self, request: Request, depth: int) -> bool:
        if request in self._tracks and self.runner.pool.room_in_stage(self._tracks[request]) < 0:
            self.forget(request)
        length = len(request.tokens) + depth
        track = self._tracks.get(request) or Track(request.tokens, request.scope, request.boundaries)
        if length > self.runner.capacity.context or max(track.tokens[track.computed :]) >= self._vocab_size:
            return False
        if not track.pages and not self.runner.pool.attach(track, len(track.tokens) - 1):
            return False
        self._tracks[request] = track
        return True

    def _step(self, requests: list[Request]) -> list[Request]:
        """One step of the draft model. Returns the requests that can be drafted further."""
        room = self.runner.capacity.tokens
        spans: list[Span] = []
        draws: dict[Request, Draw] = {}
        for request in requests:
            track, drafts = self._tracks[request], self._drafts[request]
            pending = drafts[-1:] or track.tokens[track.computed :]
            tokens = pending[:room]
            if not tokens or not self.runner.pool.grow(track, track.computed + len(tokens)):
                continue
            if complete := len(tokens) == len(pending):
                position = track.computed + len(tokens)
                draws[request] = Draw(len(draws), request.chooser, position, drafts, reads_logits=False)
            spans.append(Span(tokens, track.computed, track.pages, int(complete), track.rope_stage))
            track.computed += len(tokens)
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
        return [request for request, token in valid.items() if token not in request.job.end_tokens]
