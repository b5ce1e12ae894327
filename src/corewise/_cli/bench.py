"""`corewise bench`: every flag is checked before anything is measured."""

import math
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, make_dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, get_args

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, ModelFlags, option, with_flag_groups
from corewise._errors import CorewiseError

if TYPE_CHECKING:
    from corewise._measure.bench.llm.job import BenchJob
    from corewise._measure.bench.llm.subjects import Subject
    from corewise._measure.bench.result import BenchResult

MAX_COMBINATIONS = 10_000

_setting = partial(option, "Settings: repeat a flag to sweep it, or list numbers and formats as 1,2,4")

_NOT_SWEPT = ("model", "revision", "template", "prefix_cache")
_LISTS_OF_WORDS = ("weights", "kv", "speculate", "batching", "kv_memory")
"""In other text, such as a list of cores or a path, a comma is part of the value."""
_OWN_HELP = {"speculate": "How many tokens to propose a step. Off by default, unless there is a --draft."}

_DECLARED = {field.name: get_args(field.type) for field in fields(ModelFlags) if field.name not in _NOT_SWEPT}


def _repeatable(name: str) -> tuple[str, Any, None]:
    declared = _DECLARED[name][1]
    return (
        name,
        Annotated[list[str] | None, _setting(declared.metavar, _OWN_HELP.get(name, declared.help))],
        None,
    )


SettingFlags: Any = make_dataclass(
    "SettingFlags",
    [
        *map(_repeatable, _DECLARED),
        ("instances", Annotated[list[str] | None, _setting("N", "Measure `serve --instances N`.")], None),
        (
            "prefix_cache",
            Annotated[bool, _setting(None, "Turn it on. Prompts still differ.", "--prefix-cache")],
            False,
        ),
    ],
    frozen=True,
)


def setups(flags: Any) -> list[dict[str, Any]]:
    """Every combination, as checked keywords of `LLM`, with `instances` if that was given."""
    given = {name: texts for name, texts in asdict(flags).items() if texts}
    fixed = {"prefix_cache": True} if given.pop("prefix_cache", False) else {}
    if "draft" in given:
        given.setdefault("speculate", ["auto"])
    values = {name: _values(name, texts) for name, texts in given.items()}
    check_count(math.prod(map(len, values.values())))
    return [_checked(dict(zip(values, chosen, strict=True)) | fixed) for chosen in product(*values.values())]


def check_count(combinations: int) -> None:
    if combinations > MAX_COMBINATIONS:
        raise CorewiseError(f"That is {combinations:,} combinations. Sweep at most {MAX_COMBINATIONS:,}.")


def listed(texts: Iterable[str] | None) -> list[str]:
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


def _values(name: str, texts: list[str]) -> list[Any]:
    flag = f"--{name.replace('_', '-')}"
    if name == "instances":
        return [check.integer(flag, count, 1, 256) for count in numbers(flag, texts, int)]
    if (kind := get_args(_DECLARED[name][0])[0]) in (int, float):
        return numbers(flag, texts, kind)
    return listed(texts) if name in _LISTS_OF_WORDS else list(dict.fromkeys(texts))


def _checked(setup: dict[str, Any]) -> dict[str, Any]:
    flags = replace(ModelFlags(""), **{name: value for name, value in setup.items() if name != "instances"})
    flags.check()
    return {name: flags.arguments().get(name, value) for name, value in setup.items()}


_KEY_VARIABLE = "COREWISE_BENCH_API_KEY"

_subject, _work, _results = (partial(option, panel) for panel in ("What to measure", "Work", "Results"))

OutputFlag: TypeAlias = Annotated[
    list[Path] | None, _results("FILE", "Save to a .json, .csv or .html file. Repeatable.", "--output", "-o")
]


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

    @contextmanager
    def open(self) -> Iterator["Subject"]:
        from corewise._measure.bench.llm.load_generator import OpenAIEndpoint
        from corewise._measure.bench.llm.subjects import LocalModel, RemoteModel, random_weights_folder
        from corewise._measure.bench.llm.targets import RemoteTarget
        from corewise._measure.plan.shapes import MODEL_PRESETS, open_shape

        name = self.model or ""
        if self.url is not None:
            key = (os.environ.get(_KEY_VARIABLE) or None) if self.api_key is None else self.api_key
            yield RemoteModel(RemoteTarget(OpenAIEndpoint(self.url, key), name))
        elif self.random_weights:
            shape = open_shape(name, self.revision)
            with random_weights_folder(shape.config) as folder:
                yield LocalModel(folder, None, shape_name=shape.name)
        elif name.lower() in MODEL_PRESETS and not Path(name).exists():
            raise CorewiseError(f"{name} is only a shape. Add --random-weights, or name a model.")
        else:
            yield LocalModel(name, self.revision)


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

    def job(self, settings: object) -> "BenchJob":
        from corewise._measure.bench.llm.job import BenchJob
        from corewise._measure.bench.llm.search import SLO
        from corewise._measure.bench.llm.workloads import MAX_IN_FLIGHT, RunLength, parse_lengths
        from corewise._stats import parse_slo

        def counts(flag: str, texts: list[str] | None) -> list[int]:
            return sorted(check.integer(flag, each, 1, MAX_IN_FLIGHT) for each in numbers(flag, texts, int))

        percentile = check.choice("--slo-percentile", self.slo_percentile or "95", ("50", "95", "99"))
        job = BenchJob(
            setups=setups(settings),
            lengths=parse_lengths(listed(self.mix), listed(self.context)),
            batches=counts("--batch", self.batch),
            lockstep=self.lockstep,
            clients=counts("--concurrency", self.concurrency),
            rates=sorted(
                check.number("--rate", each, 1e-4, 1e4) for each in numbers("--rate", self.rate, float)
            ),
            effort=RunLength(
                None if self.repeats is None else check.integer("--repeats", self.repeats, 1, 1_000_000),
                None
                if self.seconds is None
                else check.number("--seconds", self.seconds, 0, 1e6, above_low=True),
            ),
            slo=SLO({} if self.slo is None else parse_slo(self.slo), int(percentile)),
            tunes=self.tune,
            is_quick=not any(vars(self).values()),
        )
        check_count(len(job.setups) * len(job.lengths) * (len([*job.batches, *job.clients, *job.rates]) or 1))
        self._refuse_conflicts(job)
        return job

    def _refuse_conflicts(self, job: "BenchJob") -> None:
        if self.lockstep and not job.batches:
            raise CorewiseError("--lockstep is a way to run a batch. Give --batch too.")
        if self.slo_percentile and not self.slo:
            raise CorewiseError("--slo-percentile says what --slo limits. Give --slo too.")
        if self.tune and (job.batches or job.rates or len(job.lengths) > 1):
            raise CorewiseError(
                "--tune takes one size of request, and neither --batch nor --rate. Leave those out."
            )
        if job.batches and "instances" in job.setups[0]:
            raise CorewiseError(
                "Instances are measured through their server. Use --concurrency, not --batch."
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
    terminal.write(terminal.json_line(result.document) if as_json else result.report.as_text())


@contextmanager
def ending_cleanly() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does, or it would leave a model's process running."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)  # a running event loop has its own
        (handler if callable(handler) else signal.default_int_handler)(number, frame)

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
