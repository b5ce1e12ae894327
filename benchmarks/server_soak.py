"""Whether the server stays sound under a long mixed load: `python -m benchmarks.server_soak`.

A fifth of the clients hang up or send bad requests. The exit status is 1 if any check fails.
"""

import argparse
import asyncio
import json
import math
import random
import sys
from collections import Counter
from contextlib import suppress
from statistics import median
from time import monotonic
from typing import Any

import psutil

from benchmarks import report
from benchmarks.report import SMOL
from benchmarks.server_client import Answer, Server, serving

_CHAT, _COMPLETE, _RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_FLAT = 0.02
"""How much larger the process may be in the last quarter of the run than in the second."""
_PATIENCE_S = 300
_WORDS = "river stone market winter garden letter engine harbour violin forest 日本 café".split()  # noqa: SIM905
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_SEEDED = [
    {
        "prompt": f"Once upon a time, a {word}",
        "seed": seed,
        "temperature": 1,
        "max_tokens": 32,
        "stream": True,
    }
    for seed, word in enumerate(_WORDS[:4])
]
_BAD: list[tuple[str, dict[str, Any] | bytes]] = [
    (_CHAT, b'{"messages": ['),
    (_CHAT, b"[" * 10_000),
    (_CHAT, {"messages": []}),
    (_CHAT, {"messages": [{"role": "user", "content": "word " * 5000}]}),
    (_COMPLETE, {"prompt": ""}),
    (_COMPLETE, {"prompt": [1, 10**9]}),
    (_COMPLETE, {"prompt": "a", "temperature": math.nan}),
    (_COMPLETE, {"prompt": "a", "logit_bias": {"99999999": 1}}),
    (_COMPLETE, {"prompt": "a", "n": 10_000}),
    (_COMPLETE, {"prompt": "a", "regex": "("}),
    (_RESPOND, {"input": "a", "previous_response_id": "resp_1"}),
]


def good_request(draw: random.Random) -> tuple[str, dict[str, Any]]:
    text = f"Write about {' '.join(draw.choices(_WORDS, k=draw.randint(2, 40)))}."
    limit, stream = draw.randint(1, 48), draw.random() < 0.6
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": limit}
    schema = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": _SCHEMA}}
    tools = [{"type": "function", "function": {"name": "judge", "parameters": _SCHEMA}}]
    path, body = draw.choice(
        [
            (_CHAT, chat),
            (_CHAT, chat | {"n": 2, "logprobs": True, "top_logprobs": 2}),
            (_CHAT, chat | {"response_format": schema}),
            (_CHAT, chat | {"tools": tools, "tool_choice": "required"}),
            (_COMPLETE, {"prompt": text, "max_tokens": limit, "stop": ["."]}),
            (_COMPLETE, {"prompt": text, "max_tokens": 1, "echo": True, "logprobs": 1}),
            (_RESPOND, {"input": text, "max_output_tokens": limit}),
        ]
    )
    return path, body | {"stream": stream}


def is_finished(answer: Answer) -> bool:
    events = answer.events()
    if answer.status != 200 or not events or any(event.get("error") for event in events):
        return False
    last = events[-1].get("response", events[-1])
    return last.get("status") in ("completed", "incomplete") or bool(last["choices"][0]["finish_reason"])


def text_of(answer: Answer) -> str:
    return "".join(event["choices"][0]["text"] for event in answer.events())


class Soak:
    def __init__(self, server: Server) -> None:
        self.server, self.counts = server, Counter[str]()
        self.resident: list[int] = []
        self._deadline = 0.0

    async def run(self, clients: int, seconds: float) -> None:
        alone = [text_of(await self.server.ask(_COMPLETE, body)) for body in _SEEDED]
        self._deadline, unruly = monotonic() + seconds, round(clients / 5)
        roles = [lambda draw: self._seeded(draw, alone), *[self._unruly] * unruly]
        roles += [self._good] * (clients - len(roles))
        loops = (self._repeat(role, random.Random(seed)) for seed, role in enumerate(roles))
        await asyncio.gather(self._repeat(self._weigh, random.Random()), *loops)

    async def _repeat(self, role: Any, draw: random.Random) -> None:
        while monotonic() < self._deadline:
            try:
                outcome = await asyncio.wait_for(role(draw), _PATIENCE_S)
            except (OSError, ValueError, LookupError) as error:  # a timeout, or a torn or odd answer
                outcome = "failed"
                print(f"failed: {error!r}", file=sys.stderr)
                await asyncio.sleep(1)
            self.counts[outcome] += 1

    async def _good(self, draw: random.Random) -> str:
        path, body = good_request(draw)
        if is_finished(answer := await self.server.ask(path, body)):
            return "good"
        raise ValueError(f"{json.dumps(body)} got {answer.status} {answer.body[-300:]!r}")

    async def _seeded(self, draw: random.Random, alone: list[str]) -> str:
        index = draw.randrange(len(_SEEDED))
        return (
            "same"
            if text_of(await self.server.ask(_COMPLETE, _SEEDED[index])) == alone[index]
            else "differed"
        )

    async def _unruly(self, draw: random.Random) -> str:
        await asyncio.sleep(draw.random())
        if draw.random() < 0.5:
            return "refused" if (await self.server.ask(*draw.choice(_BAD))).status == 400 else "misjudged"
        endless = {"prompt": draw.choice(_WORDS), "max_tokens": 1000, "ignore_eos": True}
        request = self.server.ask(_COMPLETE, endless | {"stream": draw.random() < 0.5})
        with suppress(TimeoutError):  # at any stage from connecting to decoding
            await asyncio.wait_for(request, 10 ** draw.uniform(-3, 1))
            return "good"
        return "hung up"

    async def _weigh(self, _: random.Random) -> str:
        await asyncio.sleep(1)
        self.resident.append(psutil.Process(self.server.pid).memory_info().rss)
        return "healthy" if (await self.server.ask("/health")).status == 200 else "failed"


async def settled(server: Server) -> dict[str, float]:
    """The metrics, once a request has gone through behind the last hang-up."""
    await server.ask(_COMPLETE, {"prompt": "a", "max_tokens": 4, "ignore_eos": True})
    return await server.metrics()


def verdicts(soak: Soak, metrics: dict[str, float]) -> dict[str, bool]:
    counts, quarter = soak.counts, len(soak.resident) // 4
    early, late = median(soak.resident[quarter : 2 * quarter]), median(soak.resident[-quarter:])
    held, unfinished = metrics["kv_usage_ratio"], metrics["running_samples"] + metrics["waiting_samples"]
    return {
        f"good requests: {counts['good']:,} finished, {counts['failed']} failed": counts["good"]
        > 0
        == counts["failed"],
        f"bad requests: {counts['refused']:,} got 400, {counts['misjudged']} did not": not counts[
            "misjudged"
        ],
        f"after {counts['hung up']:,} hang-ups: {held:.1%} of pages held, {unfinished:.0f} samples left": (
            held == unfinished == 0
        ),
        f"memory: {early / 1e6:.1f} MB in the second quarter, {late / 1e6:.1f} MB in the last": (
            late <= early * (1 + _FLAT)
        ),
        f"seeded requests under load: {counts['same']} as when alone, {counts['differed']} not": (
            counts["same"] > 0 == counts["differed"]
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="135M", help=f"{', '.join(SMOL)} or any model")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument(
        "--kv-memory", default="80MB", help="must fill in the first quarter, as the process grows until then"
    )
    arguments = parser.parse_args()
    report.print_machine()
    flags = ("--kv-memory", arguments.kv_memory, "--max-context", "1024")
    with serving(SMOL.get(arguments.model, arguments.model), *flags) as server:
        soak = Soak(server)
        asyncio.run(soak.run(arguments.clients, 60 * arguments.minutes))
        metrics = asyncio.run(settled(server))
    print(
        f"{arguments.clients} clients for {arguments.minutes:g} minutes: "
        f"{metrics['prompt_tokens_total']:,.0f} prompt tokens, {metrics['generated_tokens_total']:,.0f} new, "
        f"{metrics['preemptions_total']:,.0f} preemptions"
    )
    checks = verdicts(soak, metrics)
    for figures, passed in checks.items():
        print(f"{'ok  ' if passed else 'FAIL'} {figures}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
