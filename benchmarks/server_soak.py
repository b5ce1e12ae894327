"""Whether the server stays sound under a long mixed load: `python -m benchmarks.server_soak [MODEL...]`.

A fifth of the clients hang up or send bad requests. Several models get memory for all but one of them.
The exit status is 1 if any check fails.
"""

import argparse
import asyncio
import json
import math
import random
import re
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any, NamedTuple

import psutil

from benchmarks import report
from benchmarks.report import SMOL
from benchmarks.server_client import Answer, Server, serving
from corewise._engine.api.kinds import OpenedModel, open_model, opener_of
from corewise._engine.config import EngineConfig
from corewise._engine.memory import INTERPRETER_BYTES

_CHAT, _COMPLETE, _RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_MESSAGES, _OLLAMA_CHAT, _GENERATE = "/v1/messages", "/api/chat", "/api/generate"
_MODELS = ("135M", "openai-community/gpt2", "distilbert/distilgpt2")
_CONTEXT = 1024
_FLAT = 0.02
"""How much larger the process of one model may be in the last quarter of the run than in the second."""
_PATIENCE_S = 300
_BURST_S = 6
"""After a pause, the clients come back within so long."""
_UNLOAD_S = 10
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
    (_COMPLETE, {"prompt": "a", "model": "../no/such/model"}),
    (_RESPOND, {"input": "a", "previous_response_id": "resp_1"}),
    (_MESSAGES, {"messages": 3, "max_tokens": 1}),
    (_OLLAMA_CHAT, {"messages": 3}),
]


class Alone(NamedTuple):
    """What a model does in a server of its own, with one request at a time."""

    texts: list[str]
    chats: bool


def good_request(draw: random.Random, *, chats: bool) -> tuple[str, dict[str, Any]]:
    text = f"Write about {' '.join(draw.choices(_WORDS, k=draw.randint(2, 40)))}."
    limit, stream = draw.randint(1, 48), draw.random() < 0.6
    messages, options = [{"role": "user", "content": text}], {"num_predict": limit}
    chat = {"messages": messages, "max_tokens": limit}
    schema = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": _SCHEMA}}
    tools = [{"type": "function", "function": {"name": "judge", "parameters": _SCHEMA}}]
    raw = [
        (_COMPLETE, {"prompt": text, "max_tokens": limit, "stop": ["."]}),
        (_COMPLETE, {"prompt": text, "max_tokens": 1, "echo": True, "logprobs": 1}),
        (_GENERATE, {"prompt": text, "raw": True, "options": options}),
    ]
    templated = [
        (_CHAT, chat),
        (_CHAT, chat | {"n": 2, "logprobs": True, "top_logprobs": 2}),
        (_CHAT, chat | {"response_format": schema}),
        (_CHAT, chat | {"tools": tools, "tool_choice": "required"}),
        (_RESPOND, {"input": text, "max_output_tokens": limit}),
        (_MESSAGES, chat),
        (_OLLAMA_CHAT, {"messages": messages, "options": options}),
    ]
    path, body = draw.choice(raw + templated * chats)
    return path, body | {"stream": stream}


def is_finished(answer: Answer) -> bool:
    events = answer.events()
    if answer.status != 200 or not events or any(event.get("error") for event in events):
        return False
    match events[-1].get("response") if events[-1].get("type") else None, events[-1]:
        case ({"status": status}, _) | (_, {"status": status}):
            return status in ("completed", "incomplete")
        case _, {"choices": [{"finish_reason": str()}, *_]} | {"done": True}:
            return True
        case _, {"type": "message_stop"} | {"stop_reason": str()}:
            return True
    return False


def text_of(answer: Answer) -> str:
    return "".join(event["choices"][0]["text"] for event in answer.events())


async def ask_alone(server: Server) -> Alone:
    texts = [text_of(await server.ask(_COMPLETE, body)) for body in _SEEDED]
    chat = await server.ask(_CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
    return Alone(texts, chats=chat.status == 200)


class Soak:
    def __init__(self, server: Server, alone: dict[str, Alone], pause_s: float) -> None:
        self.server, self.alone, self.counts = server, alone, Counter[str]()
        self.resident: list[int] = []
        self.most_loaded, self.longest_s = 0, 0.0
        self._pause_s, self._began, self._deadline = pause_s, 0.0, 0.0

    async def run(self, clients: int, seconds: float) -> None:
        self._began, self._deadline = monotonic(), monotonic() + seconds
        roles = [self._seeded] * max(1, clients // 8) + [self._unruly] * math.ceil(clients / 5)
        roles += [self._good] * (clients - len(roles))
        loops = (self._repeat(role, random.Random(seed), self._pause_s) for seed, role in enumerate(roles))
        await asyncio.gather(self._repeat(self._weigh, random.Random(), 0), *loops)

    async def _repeat(self, role: Any, draw: random.Random, pause_s: float) -> None:
        while monotonic() < self._deadline:
            await asyncio.sleep(draw.uniform(0, min(_BURST_S, pause_s)))
            began = monotonic()
            try:
                outcome = await asyncio.wait_for(role(draw, draw.choice(list(self.alone))), _PATIENCE_S)
            except (OSError, ValueError, LookupError) as error:  # a timeout, or a torn or odd answer
                outcome = "failed"
                print(f"failed: {error!r}", file=sys.stderr)
                await asyncio.sleep(1)
            self.counts[outcome] += 1
            self.longest_s = max(self.longest_s, monotonic() - began)
            if pause_s:  # all wake together, so that they still meet
                await asyncio.sleep(min((self._began - monotonic()) % pause_s, self._deadline - monotonic()))

    async def _good(self, draw: random.Random, model: str) -> str:
        path, body = good_request(draw, chats=self.alone[model].chats)
        if is_finished(answer := await self.server.ask(path, body | {"model": model})):
            return "good"
        raise ValueError(f"{model} {path} {json.dumps(body)} got {answer.status} {answer.body[-300:]!r}")

    async def _seeded(self, draw: random.Random, model: str) -> str:
        index = draw.randrange(len(_SEEDED))
        text = text_of(await self.server.ask(_COMPLETE, _SEEDED[index] | {"model": model}))
        return "same" if text == self.alone[model].texts[index] else "differed"

    async def _unruly(self, draw: random.Random, model: str) -> str:
        await asyncio.sleep(draw.random())
        if (kind := draw.random()) < 0.45:
            path, body = draw.choice(_BAD)
            answer = await self.server.ask(path, {"model": model} | body if isinstance(body, dict) else body)
            return "refused" if answer.status in (400, 404) else "misjudged"
        if kind < 0.55:  # while others are using it
            answer = await self.server.ask(_GENERATE, {"model": model, "keep_alive": 0, "stream": False})
            return "unloaded" if answer.status == 200 else "misjudged"
        endless = {"model": model, "prompt": draw.choice(_WORDS), "max_tokens": 1000, "ignore_eos": True}
        request = self.server.ask(_COMPLETE, endless | {"stream": draw.random() < 0.5})
        with suppress(TimeoutError):  # at any stage from connecting, through a load, to decoding
            answer = await asyncio.wait_for(request, 10 ** draw.uniform(-3, 0.7))
            return "good" if is_finished(answer) else "failed"
        return "hung up"

    async def _weigh(self, *_: object) -> str:
        await asyncio.sleep(1)
        self.resident.append(psutil.Process(self.server.pid).memory_info().rss)
        (status,) = (await self.server.ask("/ps")).events()
        self.most_loaded = max(self.most_loaded, len(status["models"]))
        return "healthy" if (await self.server.ask("/health")).status == 200 else "failed"

    def peak_bytes(self) -> int:
        """Linux keeps the exact figure. Elsewhere it is the most that was sampled."""
        with suppress(OSError):
            return 1024 * int(
                re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.server.pid}/status").read_text())[0]
            )
        return max(self.resident)


async def settled(server: Server, models: list[str]) -> dict[str, float]:
    """The metrics, once a request for each model has gone through behind the last hang-up."""
    for model in models:
        await server.ask(_COMPLETE, {"model": model, "prompt": "a", "max_tokens": 4, "ignore_eos": True})
    return await server.metrics()


async def emptied_bytes(server: Server, models: list[str]) -> int:
    """What the process holds once each model has been used and unloaded."""
    await settled(server, models)
    for model in models:
        await server.ask(_GENERATE, {"model": model, "keep_alive": 0, "stream": False})
    await asyncio.sleep(_UNLOAD_S)
    return psutil.Process(server.pid).memory_info().rss


def budget_for_all_but_one(models: list[OpenedModel]) -> int:
    """The least in which any of them but one fit together."""
    sizes = [model.plan("", 2**60).loading_bytes for model in models]
    return int(INTERPRETER_BYTES) + sum(sizes) - min(sizes)


def verdicts(soak: Soak, metrics: dict[str, float], budget_bytes: int | None) -> list[tuple[bool, str]]:
    counts, quarter = soak.counts, len(soak.resident) // 4
    held, unfinished = metrics["kv_usage_ratio"], metrics["running_samples"] + metrics["waiting_samples"]
    checks = [
        (
            counts["good"] > 0 == counts["failed"],
            f"good requests: {counts['good']:,} finished, {counts['failed']} failed",
        ),
        (not counts["misjudged"], f"bad requests: {counts['refused']:,} refused, {counts['misjudged']} not"),
        (
            held == unfinished == metrics["model_waiting_requests"] == 0,
            f"after {counts['hung up']:,} hang-ups: {held:.1%} of pages held, {unfinished:.0f} samples left",
        ),
        (
            counts["same"] > 0 == counts["differed"],
            f"seeded requests under load: {counts['same']} as when alone, {counts['differed']} not",
        ),
    ]
    if budget_bytes is None:
        early, late = median(soak.resident[quarter : 2 * quarter]), median(soak.resident[-quarter:])
        sizes = f"{early / 1e6:.1f} MB in the second quarter, {late / 1e6:.1f} MB in the last"
        return [*checks, (late <= early * (1 + _FLAT), f"memory: {sizes}")]
    peak_bytes, loads = soak.peak_bytes(), metrics["model_loads_total"]
    return [
        *checks,
        (
            peak_bytes <= budget_bytes,
            f"memory: at most {peak_bytes / 1e6:,.0f} MB of {budget_bytes / 1e6:,.0f} MB",
        ),
        (
            soak.most_loaded == len(soak.alone) - 1 and loads > 3 * len(soak.alone),
            f"models: up to {soak.most_loaded} of {len(soak.alone)} in memory, and {loads:,.0f} loads",
        ),
    ]


def no_model_leaked(before_bytes: int, after_bytes: int, models: list[OpenedModel]) -> tuple[bool, str]:
    """The budget has slack enough to hide a small model that was never freed."""
    return (
        after_bytes - before_bytes < min(model.facts().weight_bytes for model in models),
        f"with no model in memory: {before_bytes / 1e6:,.0f} MB before, {after_bytes / 1e6:,.0f} MB after",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, help=f"{', '.join(SMOL)} or any model")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument(
        "--pause", type=float, default=0, help="seconds from one burst of requests to the next"
    )
    parser.add_argument(
        "--kv-memory", default="80MB", help="must fill in the first quarter, as the process grows until then"
    )
    arguments = parser.parse_args()
    report.print_machine()
    models, alone = [SMOL.get(name, name) for name in arguments.models], {}
    flags = ["--kv-memory", arguments.kv_memory, "--max-context", str(_CONTEXT)]
    for model in models:
        with serving(model, *flags) as server:
            alone[model] = asyncio.run(ask_alone(server))
    configs = [EngineConfig(model, kv_memory=arguments.kv_memory, max_context=_CONTEXT) for model in models]
    opened = [open_model(opener_of(config), config) for config in configs]
    budget_bytes = budget_for_all_but_one(opened) if models[1:] else None
    with serving(*models, *flags, *["--max-memory", str(budget_bytes)] * bool(budget_bytes)) as server:
        before_bytes = asyncio.run(emptied_bytes(server, models)) if budget_bytes else 0
        soak = Soak(server, alone, arguments.pause)
        asyncio.run(soak.run(arguments.clients, 60 * arguments.minutes))
        metrics = asyncio.run(settled(server, models))
        checks = verdicts(soak, metrics, budget_bytes)
        if budget_bytes:
            checks.append(no_model_leaked(before_bytes, asyncio.run(emptied_bytes(server, models)), opened))
    print(
        f"{arguments.clients} clients for {arguments.minutes:g} minutes: "
        f"{metrics['prompt_tokens_total']:,.0f} prompt tokens, {metrics['generated_tokens_total']:,.0f} new, "
        f"{metrics['process_cpu_seconds_total']:,.0f} s of CPU. The longest took {soak.longest_s:.1f} s"
    )
    for passed, figures in checks:
        print(f"{'ok  ' if passed else 'FAIL'} {figures}")
    sys.exit(not all(passed for passed, _ in checks))


if __name__ == "__main__":
    main()
