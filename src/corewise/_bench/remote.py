"""Somebody's server, of which nothing is known but its address."""

import asyncio
import random
from dataclasses import replace
from time import perf_counter

from corewise._bench.arrivals import generate_load
from corewise._bench.cases import WARM_UP, RequestLengths
from corewise._bench.endpoint import OpenAIEndpoint
from corewise._bench.http import HttpStatusError
from corewise._bench.results import Measurement, RequestTiming
from corewise._bench.targets import Target
from corewise._errors import CorewiseError

_WORDS = """
    the of and to in is that it for on with as was at by this from or an be are not but have they one all we
    can there their will would so if out up what about who which when time people year way day man world life
    hand part place case week work number home water room money book word side head house game line city name
    """.split()  # noqa: SIM905
"""So common that each is one token in nearly every vocabulary."""

_PROBE_WORDS = (8, 72)


class RemoteTarget(Target):
    """Prompts are text: token ids would need the server's vocabulary, and not every server takes them."""

    def __init__(self, endpoint: OpenAIEndpoint, model: str) -> None:
        """With an empty `model`, the first that the server lists is taken."""
        self.endpoint = endpoint
        self._random = random.Random()  # unseeded, or a second run would hit the server's prefix cache
        self._tokens_per_word, self._added_tokens = 1.0, 0.0
        try:
            asyncio.run(self._warm_up(model))
        except CorewiseError as error:
            raise CorewiseError(
                f"Cannot measure {endpoint.address}. {str(error).removesuffix('.')}. "
                "Check --url, the model's name and --api-key."
            ) from None

    def measure(self, blank: Measurement) -> Measurement:
        lengths = blank.workload.lengths
        timing = asyncio.run(
            generate_load(lambda sent: self._ask(lengths, sent), blank.workload, blank.effort)
        )
        settings = {"url": self.endpoint.address, "ignore_eos": "ignore_eos" in self.endpoint.extras}
        return replace(blank, settings=settings, timing=timing)

    async def _warm_up(self, model: str) -> None:
        """Two short requests also show how the server's template and vocabulary turn words into tokens."""
        self.endpoint.model = model or await self.endpoint.first_model()
        short, long = [(await self._probe(words)).prompt_tokens for words in _PROBE_WORDS]
        if short and long and short < long:
            self._tokens_per_word = (long - short) / (_PROBE_WORDS[1] - _PROBE_WORDS[0])
            self._added_tokens = short - _PROBE_WORDS[0] * self._tokens_per_word

    async def _probe(self, words: int) -> RequestTiming:
        """Gives up the fields that a server need not know, one at a time, until it answers."""
        extras = self.endpoint.extras
        while True:
            try:
                return await self.endpoint.ask(self._text(words), WARM_UP.output_tokens, perf_counter())
            except HttpStatusError as refusal:
                if refusal.status not in (400, 422) or not extras:
                    raise
                named = (name for name in extras if name.encode() in refusal.body)
                del extras[next(named, next(iter(extras)))]

    async def _ask(self, lengths: RequestLengths, sent: float) -> RequestTiming:
        words = max(1, int((lengths.prompt_tokens - self._added_tokens) / self._tokens_per_word))
        return await self.endpoint.ask(self._text(words), lengths.output_tokens, sent)

    def _text(self, words: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=words))
