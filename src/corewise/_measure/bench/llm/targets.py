"""What a workload runs against: a worker process, a `corewise serve` that we start, or any server."""

import asyncio
import os
import random
import secrets
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from subprocess import DEVNULL, PIPE
from time import perf_counter
from typing import Any

from corewise._cache import kernels_folder, weights_folder
from corewise._errors import CorewiseError
from corewise._measure.bench.llm.in_process import all_settings
from corewise._measure.bench.llm.load_generator import HttpStatusError, OpenAIEndpoint, generate_load
from corewise._measure.bench.llm.perf_events import PerfEvents, ratios
from corewise._measure.bench.llm.results import ColdStart, Measurement, RequestTiming, Timing
from corewise._measure.bench.llm.workloads import WARM_UP, RequestLengths
from corewise._runtime.placement import partition_machine, place
from corewise._runtime.processes import ChildProcess, WorkerProcess, peak_rss_bytes, python_command
from corewise._runtime.topology import Topology, detect_topology

_WORDS = """
    the of and to in is that it for on with as was at by this from or an be are not but have they one all we
    can there their will would so if out up what about who which when time people year way day man world life
    hand part place case week work number home water room money book word side head house game line city name
    """.split()  # noqa: SIM905
"""Words so common that each is one token in nearly every vocabulary."""
_PROBE_WORDS = (8, 72)


class Target(ABC):
    @abstractmethod
    def measure(self, blank: Measurement) -> Measurement:
        """Runs `blank`'s workload and fills in its figures. Raises `CorewiseError` if it cannot run."""


class ProcessTarget(Target):
    """A fresh child process, loaded and warmed up by one short request."""

    process: ChildProcess
    settings: dict[str, Any]
    warm_up: Timing
    cold_start: ColdStart

    def __init__(self, stack: ExitStack, arguments: Mapping[str, Any]) -> None:
        self._events, start = stack.enter_context(PerfEvents()), perf_counter()
        self._start(stack, arguments)
        load_s = perf_counter() - start
        self.warm_up = self._warm_up()
        assert self.warm_up.ttft_s
        self.cold_start = ColdStart(load_s=load_s, ttft_s=self.warm_up.ttft_s.p50)

    @abstractmethod
    def _start(self, stack: ExitStack, arguments: Mapping[str, Any]) -> None:
        """Sets `process` and `settings`, and returns once the model is loaded."""

    @abstractmethod
    def _warm_up(self) -> Timing: ...

    @abstractmethod
    def _run(self, blank: Measurement) -> Timing: ...

    def measure(self, blank: Measurement) -> Measurement:
        before = self._events.read()
        timing = self._run(blank)
        return replace(
            blank,
            settings=self.settings,
            timing=timing,
            counters=ratios(self._events.since(before)),
            cold_start=self.cold_start,
            peak_rss_bytes=peak_rss_bytes(self.process.pid),
        )


class WorkerTarget(ProcessTarget):
    """A process that makes the requests itself, so that no HTTP lies between them and the engine."""

    process: WorkerProcess

    def measure(self, blank: Measurement) -> Measurement:
        self._ask(("prepare", blank.workload))
        return replace(super().measure(blank), usage=self._ask(("usage",)))

    def _start(self, stack: ExitStack, arguments: Mapping[str, Any]) -> None:
        self.process = stack.enter_context(WorkerProcess("corewise._measure.bench.llm.worker"))
        self.settings = self._ask(dict(arguments))

    def _warm_up(self) -> Timing:
        timing: Timing = self._ask(("warm_up",))
        return timing

    def _run(self, blank: Measurement) -> Timing:
        timing: Timing = self._ask(("run", blank.workload, blank.effort))
        return timing

    def _ask(self, message: object) -> Any:
        try:
            self.process.send(message)
            reply = self.process.receive()
        except EOFError:
            raise self.process.exit_error() from None
        if isinstance(reply, CorewiseError):
            raise reply
        return reply


class ServeTarget(ProcessTarget):
    """`corewise serve` on a free loopback port, with a random API key."""

    def __init__(self, stack: ExitStack, arguments: Mapping[str, Any], vocab_size: int) -> None:
        self._ids, self._random = range(vocab_size), random.Random(0)
        super().__init__(stack, arguments)

    def _start(self, stack: ExitStack, arguments: Mapping[str, Any]) -> None:
        key, command = secrets.token_hex(), ["corewise", "serve", "--port", "0", *serve_arguments(arguments)]
        environment = os.environ | {"COREWISE_API_KEY": key}
        self.process = stack.enter_context(
            ChildProcess(python_command(*command), stdout=DEVNULL, stderr=PIPE, env=environment)
        )
        self._endpoint, self.settings = OpenAIEndpoint(self._await_address(), key), all_settings(arguments)
        self.settings["threads"] = served_threads(self.settings, detect_topology())

    def _await_address(self) -> str:
        log = self.process.stderr
        assert log
        for line in (line.decode(errors="replace").strip() for line in log):
            if line.startswith("Serving "):
                # It logs every request, and would stall on a full pipe.
                threading.Thread(target=lambda: (deque(log, maxlen=0), log.close()), daemon=True).start()
                return line.rpartition(" ")[2]
            if line.startswith("error: "):
                raise CorewiseError(line.removeprefix("error: "))
            if not line.startswith("Instance "):
                print(line, file=sys.stderr)
        raise self.process.exit_error()

    def _warm_up(self) -> Timing:
        async def once() -> list[RequestTiming]:
            """Requests that arrive together go to different instances."""
            count = self.settings["instances"]
            return await asyncio.gather(*(self._request(WARM_UP, perf_counter()) for _ in range(count)))

        start = perf_counter()
        return Timing.of(asyncio.run(once()), [], perf_counter() - start)

    def _run(self, blank: Measurement) -> Timing:
        lengths = blank.workload.lengths
        return asyncio.run(
            generate_load(lambda sent: self._request(lengths, sent), blank.workload, blank.effort)
        )

    async def _request(self, lengths: RequestLengths, sent: float) -> RequestTiming:
        prompt = self._random.choices(self._ids, k=lengths.prompt_tokens)
        return await self._endpoint.complete(prompt, lengths.output_tokens, sent)


def served_threads(settings: Mapping[str, Any], machine: Topology) -> int | None:
    """The fewest threads of any instance or rank of `corewise serve`. None if other hosts decide."""
    if settings["threads"] or settings["nodes"]:
        threads: int | None = settings["threads"]
        return threads
    within = {name: settings[name] for name in ("cores", "numa")}
    if (count := (settings["ranks"] or 1) * settings["instances"]) == 1:
        return place(machine, **within).topology.threads
    return min(each.threads for each in partition_machine(machine, count, **within))


def serve_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """The keywords of `LLM` as arguments of `corewise serve`. `--instances 1` is left out."""
    flags = []
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None and name != "model" and (name, value) != ("instances", 1):
            flags += [f"--{flag}", str(value)]
    model = arguments["model"]
    return [*flags, "--", model] if model.startswith("-") else [model, *flags]


@contextmanager
def start_target(arguments: Mapping[str, Any], vocab_size: int) -> Iterator[ProcessTarget]:
    """Restarts a process that had to convert or compile, which would inflate its load time and peak RSS."""

    def start(stack: ExitStack) -> ProcessTarget:
        return (
            ServeTarget(stack, arguments, vocab_size)
            if "instances" in arguments
            else WorkerTarget(stack, arguments)
        )

    with ExitStack() as stack:
        before = _cache_state()
        child = start(stack)
        if _cache_state() != before:
            stack.close()
            first_load_s, child = child.cold_start.load_s, start(stack)
            child.cold_start = replace(child.cold_start, first_load_s=first_load_s)
        yield child


def _cache_state() -> dict[str, int]:
    """The cache folders' mtimes, which change whenever a file is added."""
    times = {}
    for folder in (kernels_folder(), weights_folder()):
        with suppress(OSError):
            times[folder.name] = folder.stat().st_mtime_ns
    return times


class RemoteTarget(Target):
    """Any OpenAI-compatible server. Prompts are text, since its vocabulary is unknown."""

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
        """Two short requests also calibrate tokens per word and the template's overhead."""
        self.endpoint.model = model or await self.endpoint.first_model()
        short, long = [(await self._probe(words)).prompt_tokens for words in _PROBE_WORDS]
        if short and long and short < long:
            self._tokens_per_word = (long - short) / (_PROBE_WORDS[1] - _PROBE_WORDS[0])
            self._added_tokens = short - _PROBE_WORDS[0] * self._tokens_per_word

    async def _probe(self, words: int) -> RequestTiming:
        """Drops optional fields, one at a time, until the server accepts the request."""
        extras = self.endpoint.extras
        while True:
            try:
                return await self.endpoint.complete(self._text(words), WARM_UP.output_tokens, perf_counter())
            except HttpStatusError as refusal:
                if refusal.status not in (400, 422) or not extras:
                    raise
                named = (name for name in extras if name.encode() in refusal.body)
                del extras[next(named, next(iter(extras)))]

    async def _ask(self, lengths: RequestLengths, sent: float) -> RequestTiming:
        words = max(1, int((lengths.prompt_tokens - self._added_tokens) / self._tokens_per_word))
        return await self.endpoint.complete(self._text(words), lengths.output_tokens, sent)

    def _text(self, words: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=words))
