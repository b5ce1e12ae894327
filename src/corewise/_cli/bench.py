"""`corewise bench`: every flag is checked before anything is measured."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, ModelFlags, flags_of, option, with_flag_groups
from corewise._engine.config import ENGINE_OPTIONS
from corewise._engine.options import Option
from corewise._errors import CorewiseError
from corewise._files import json_line
from corewise._stats import parse_slo

if TYPE_CHECKING:
    from corewise._measure.bench.llm.job import BenchJob
    from corewise._measure.bench.llm.subjects import Subject
    from corewise._measure.bench.result import BenchResult

_KEY_VARIABLE = "COREWISE_BENCH_API_KEY"
_SETTINGS = "Settings: repeat a flag to sweep it, or list numbers and formats as 1,2,4"
_NOT_SWEPT = ("revision", "lora", "template", "prefix_cache", "prompt_cache", "prompt_cache_size")
_COMMA_SEPARATED = ("weights", "kv", "speculate", "batching", "kv_memory", "gpu_layers")
"""In other text options, such as a list of cores or a path, a comma is part of the value."""

_subject, _work, _results = (partial(option, panel) for panel in ("What to measure", "Work", "Results"))

OutputFlag: TypeAlias = Annotated[
    list[Path] | None, _results("FILE", "Save to a .json, .csv or .html file. Repeatable.", "--output", "-o")
]


def _sweepable(name: str, declared: Option) -> Option:
    choices = f" One of {declared.range}." if declared.flag_type is str and declared.range else ""
    default = "off, or auto with a --draft" if name == "speculate" else declared.default
    return declared._replace(
        group=_SETTINGS, help=declared.help + choices, flag_type=list[str], default=default
    )


_SweptFlags: Any = flags_of(
    {name: _sweepable(name, each) for name, each in ENGINE_OPTIONS.items() if name not in _NOT_SWEPT}
)


@dataclass(frozen=True, kw_only=True)
class SettingFlags(_SweptFlags):  # type: ignore[misc]
    """The options of `LLM`, each taking several values."""

    instances: Annotated[list[str] | None, option(_SETTINGS, "N", "Measure `serve --instances N`.")] = None
    prefix_cache: Annotated[
        bool, option(_SETTINGS, None, "Turn it on. Prompts still differ.", "--prefix-cache")
    ] = False

    def values(self) -> dict[str, list[Any]]:
        """For each flag that was given."""
        return {name: _parse_setting(name, texts) for name, texts in asdict(self).items() if texts}


def _parse_setting(name: str, texts: Any) -> list[Any]:
    if name == "prefix_cache":
        return [True]
    if (kind := int if name == "instances" else ENGINE_OPTIONS[name].flag_type) in (int, float):
        return numbers(f"--{name.replace('_', '-')}", texts, kind)
    words = listed(texts) if name in _COMMA_SEPARATED else dict.fromkeys(texts)
    return [ModelFlags("", **{name: word}).arguments()[name] for word in words]


def listed(texts: Iterable[str] | None) -> list[str]:
    """The distinct items of a flag that may be repeated, or hold a list with commas."""
    return list(
        dict.fromkeys(item.strip() for text in texts or () for item in text.removesuffix(",").split(","))
    )


def numbers(flag: str, texts: Iterable[str] | None, kind: type[int] | type[float]) -> list[Any]:
    def parse(text: str) -> int | float:
        try:
            return kind(text)
        except ValueError:
            raise check.invalid(flag, text, "a whole number" if kind is int else "a number") from None

    return list(dict.fromkeys(map(parse, listed(texts))))


@dataclass(frozen=True)
class SubjectFlags:
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="As for `run`. With --url, the server's name for it.", show_default=False
        ),
    ] = None
    revision: Annotated[str | None, _subject("REF", "A branch, tag or commit on the hub.")] = None
    random_weights: Annotated[
        bool,
        _subject(None, "MODEL gives only a shape: it may be a config.json or a preset.", "--random-weights"),
    ] = False
    url: Annotated[str | None, _subject("URL", "An OpenAI-compatible server to measure instead.")] = None
    api_key: Annotated[str | None, _subject("KEY", f"For --url. By default {_KEY_VARIABLE}.")] = None

    def check(self, job: "BenchJob") -> None:
        if self.url is None:
            if self.model is None:
                raise CorewiseError("Name a model, or give the --url of a server.")
            if self.api_key is not None:
                raise CorewiseError("--api-key is the key of the server at --url. Give both or neither.")
            return
        local = {"revision": self.revision, "tune": job.tunes, "batch": job.batches}
        local["random_weights"] = self.random_weights
        for name in [*(name for name, value in local.items() if value), *job.setups[0]]:
            raise CorewiseError(
                f"--{name.replace('_', '-')} needs a model here, so it does not go with --url. "
                "A server is measured as it is, with --concurrency or --rate."
            )

    def open(self) -> AbstractContextManager["Subject"]:
        from corewise._measure.bench.llm.subjects import open_local, open_remote

        if self.url is None:
            return open_local(self.model or "", self.revision, random_weights=self.random_weights)
        key = (os.environ.get(_KEY_VARIABLE) or None) if self.api_key is None else self.api_key
        return nullcontext(open_remote(self.url, key, self.model or ""))


@dataclass(frozen=True)
class WorkFlags:
    context: Annotated[
        list[str] | None, _work("N,N", "Prompt and answer together, such as 256,1k,4k,8k.")
    ] = None
    mix: Annotated[
        list[str] | None, _work("MIX,MIX", "long/short (the default), short/long, long/long, or as 128/32.")
    ] = None
    batch: Annotated[list[str] | None, _work("N,N", "Requests that arrive together.")] = None
    lockstep: Annotated[bool, _work(None, "Read a batch's prompts before any decoding.", "--lockstep")] = (
        False
    )
    concurrency: Annotated[list[str] | None, _work("N,N", "Clients that each keep one request open.")] = None
    rate: Annotated[list[str] | None, _work("R,R", "Requests a second, as Poisson arrivals.")] = None
    repeats: Annotated[int | None, _work("N", "Batches, requests of each client, or arrivals.")] = None
    seconds: Annotated[float | None, _work("S", "For each row: by default 10 for a batch, else 30.")] = None
    slo: Annotated[str | None, _work("TARGETS", "Find the most throughput within ttft=2s,tpot=50ms.")] = None
    slo_percentile: Annotated[str | None, _work("50|95|99", "What --slo limits. By default 95.")] = None
    tune: Annotated[bool, _work(None, "Find the best settings for `serve`.", "--tune")] = False

    def job(self, settings: SettingFlags) -> "BenchJob":
        from corewise._measure.bench.llm.job import BenchJob
        from corewise._measure.bench.llm.search import SLO
        from corewise._measure.bench.llm.workloads import RunLength, expand_setups, parse_lengths

        percentile = check.choice("--slo-percentile", self.slo_percentile or "95", ("50", "95", "99"))
        if self.slo_percentile and not self.slo:
            raise CorewiseError("--slo-percentile says what --slo limits. Give --slo too.")
        return BenchJob(
            setups=expand_setups(settings.values()),
            lengths=parse_lengths(listed(self.mix), listed(self.context)),
            batches=sorted(numbers("--batch", self.batch, int)),
            lockstep=self.lockstep,
            clients=sorted(numbers("--concurrency", self.concurrency, int)),
            rates=sorted(numbers("--rate", self.rate, float)),
            effort=RunLength(self.repeats, self.seconds),
            slo=SLO({} if self.slo is None else parse_slo(self.slo), int(percentile)),
            tunes=self.tune,
            is_quick=not any(vars(self).values()),
        )


@with_flag_groups
def bench(
    subject: SubjectFlags,
    work: WorkFlags,
    settings: SettingFlags,
    output: OutputFlag = None,
    resume: Annotated[bool, _results(None, "Keep what was measured, and do the rest.", "--resume")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure latency and throughput. With no flags, it takes under a minute.

    The exit status is 1 if no request was answered, or if nothing met --slo.
    """
    from corewise._measure.bench.llm.job import OutputFiles, run

    job = work.job(settings)
    subject.check(job)
    outputs = OutputFiles(output or [], resume=resume, cache_key=repr((subject.model, subject.url, job)))
    with ending_cleanly(), subject.open() as opened:
        result = run(job, opened, outputs, terminal.note)
    print_result(result, as_json=as_json)
    raise typer.Exit(0 if result.succeeded else 1)


def print_result(result: "BenchResult", *, as_json: bool) -> None:
    terminal.write(json_line(result.document) if as_json else result.report.as_text())


@contextmanager
def ending_cleanly() -> Iterator[None]:
    """Makes SIGTERM act as Ctrl-C does, so that the model's process is stopped too."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)  # a running event loop has its own
        (handler if callable(handler) else signal.default_int_handler)(number, frame)

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
