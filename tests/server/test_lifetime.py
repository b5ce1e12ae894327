"""Hang-ups, a full queue, a dead engine, signals, and what the log and the metrics say of them."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from corewise import LLM
from corewise._engine.api.prompts import PromptProcessor
from corewise._server import generation
from support.engine import engine_of, held, wait_until
from support.models import random_tokens
from support.server import MODEL, OLD_ROUTE, Served, events, refusal, serving

pytestmark = OLD_ROUTE

PATH = "/v1/completions"
LONG = {"prompt": "Hello", "max_tokens": 500, "ignore_eos": True, "temperature": 2}


def read_until(connection, marker):
    data = b""
    while marker not in data:
        more = connection.recv(65_536)
        assert more, data
        data += more
    return data


def line_with(served, text, start):
    wait_until(lambda: any(text in line for line in served.log[start:]))
    return next(line for line in served.log[start:] if text in line)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_and_frees_its_pages(served, llm, stream):
    start, cancelled = len(served.log), served.metric("samples_total", finish_reason="cancelled")
    with held(llm):
        with served.send(PATH, stream=stream, n=2, **LONG):
            wait_until(lambda: served.metric("kv_usage_ratio") > 0)
        wait_until(lambda: engine_of(llm)._cancelled)
    assert re.search("generated_tokens=[012] .*finish=cancelled", line_with(served, "status=499", start))
    assert served.metric("samples_total", finish_reason="cancelled") == cancelled + 2
    assert served.metric("kv_usage_ratio") == served.metric("running_samples") == 0


def test_others_are_served_while_a_prompt_is_tokenized_and_its_hang_up_is_seen(served, llm, monkeypatch):
    entered, may_go_on, chat = threading.Event(), threading.Event(), PromptProcessor.chat
    monkeypatch.setattr(
        PromptProcessor, "chat", lambda *given: entered.set() or (may_go_on.wait(60) and chat(*given))
    )
    start = len(served.log)
    with served.send("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], ignore_eos=True):
        assert entered.wait(60)
    assert served.post(PATH, prompt="Hello").status_code == 200
    may_go_on.set()
    assert "finish=cancelled" in line_with(served, "status=499", start)


def test_a_silent_stream_gets_comments(served, llm, monkeypatch):
    monkeypatch.setattr(generation, "KEEP_ALIVE_S", 0.01)
    with held(llm):
        connection = served.send(PATH, prompt="Hello", stream=True)
        assert b"data:" not in read_until(connection, b": keep-alive\n\n")
    with connection:
        read_until(connection, b"data: [DONE]")


def test_a_client_that_lags_gets_what_it_missed_in_one_event(served, llm, monkeypatch):
    write = generation._write

    async def stalled(send, text):
        await asyncio.to_thread(wait_until, lambda: engine_of(llm).load()[:2] == (0, 0))
        await write(send, text)

    monkeypatch.setattr(generation, "_write", stalled)
    *chunks, _ = events(served.post(PATH, stream=True, seed=1, **LONG | {"max_tokens": 60}))
    expected = llm.generate("Hello", seed=1, max_tokens=60, ignore_eos=True, temperature=2)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected.text
    assert len(chunks) < 10


def test_a_full_server_says_429_and_recovers(tiny_model):
    with LLM(tiny_model, max_batch_sequences=1) as llm, serving(llm, max_queue=1) as served:
        with ThreadPoolExecutor(2) as pool, held(llm):
            admitted = [pool.submit(served.post, PATH, prompt="Hello") for _ in range(2)]
            wait_until(lambda: (served.metric("running_samples"), served.metric("waiting_samples")) == (1, 1))
            response = served.post(PATH, prompt="Hello")
            assert (refusal(response, 429)["code"], response.headers["retry-after"]) == (
                "rate_limit_exceeded",
                "1",
            )
        assert [future.result().status_code for future in admitted] == [200, 200]
        assert served.post(PATH, prompt="Hello", n=3).status_code == 200


@pytest.mark.parametrize("broken", ["runner.step", "core._speculator.forget", "scheduler.add"])
def test_a_dead_engine_fails_health_and_hangs_nobody(tiny_model, monkeypatch, broken):
    """The last two break while the request is in none of the scheduler's lists."""
    with LLM(tiny_model) as llm, serving(llm) as served:
        *owners, method = broken.split(".")
        owner = engine_of(llm)
        for name in owners:
            owner = getattr(owner, name)
        monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
        assert served.http.get("/health").status_code == 200
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(served.openai.completions.create(model=MODEL, prompt="Hello", stream=True))
        refusal(served.http.get("/health"), 503)
        for stream in (False, True):
            assert refusal(served.post(PATH, prompt="Hello", stream=stream), 503)["type"] == "server_error"


def test_a_seeded_request_is_the_same_alone_and_among_others(served):
    def ask(seed):
        chunks = events(served.post(PATH, stream=True, seed=seed, **LONG | {"max_tokens": 40}))[:-1]
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == [ask(seed) for seed in range(12)]


def test_metrics_count_what_usage_reports(tiny_model):
    request = {
        "prompt": random_tokens(10) * 7,
        "n": 2,
        "max_tokens": 30,
        "temperature": 0,
        "ignore_eos": True,
    }
    with LLM(tiny_model, speculate=3) as llm, serving(llm) as served:
        usages = [served.post(PATH, **request).json()["usage"] for _ in range(2)]
        served.post(PATH, prompt="")
        served.http.get("/any/path")
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 69]
        totals = [served.metric(f"{name}_tokens_total") for name in ("prompt", "cached", "generated")]
        assert totals == [140, 69, 120]
        assert 0 < served.metric("accepted_tokens_total") <= served.metric("drafted_tokens_total")
        assert [served.metric(f"{name}_seconds_count") for name in ("queue", "ttft", "tpot")] == [4, 4, 4]
        assert 0 < served.metric("queue_seconds_sum") < served.metric("ttft_seconds_sum")
        counted = [(PATH, "200"), (PATH, "400"), ("other", "404")]
        assert [served.metric("requests_total", route=path, status=code) for path, code in counted] == [
            2,
            1,
            1,
        ]


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(llm):
    with serving(llm, keys=["secret"]) as served:
        answer = served.post(f"{PATH}?secret", prompt="secret", max_tokens=3, ignore_eos=True).json()
        served.post(PATH, prompt="secret", model="secret")
        served.http.get("/health")
        served.http.get("/a%0Ab%20status=200")
    good, bad, odd = served.log
    assert re.search(
        f" POST {PATH} .*status=200 .*id={answer['id']} .*generated_tokens=3 .*finish=length", good
    )
    assert "status=404" in bad
    assert "GET /a%0Ab%20status%3D200 " in odd
    assert "secret" not in good + bad


# The engine takes no step until a line arrives on stdin.
_GATED = """
import sys, threading
from corewise._cli import main
from corewise._engine.engine import EngineCore
gate, step = threading.Event(), EngineCore.step
EngineCore.step = lambda self: gate.wait() and step(self)
threading.Thread(target=lambda: (open(0, "rb", buffering=0).read(1), gate.set()), daemon=True).start()
sys.exit(main())
"""


@contextmanager
def server_process(model):
    command = [sys.executable, "-c", _GATED, "serve", model, "--port", "0", "--served-model-name", MODEL]
    environment = os.environ | {"COREWISE_API_KEY": "one,two"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith(f"Serving {MODEL} at "))
            yield process, Served(ready.split()[-1], None, "two")
        finally:
            process.kill()


def is_listening(served):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(served.url).port)) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_running_requests(tiny_model, number):
    with server_process(tiny_model) as (process, served), ThreadPoolExecutor(2) as pool:
        refusal(served.http.get("/v1/models", headers={"authorization": "Bearer one,two"}), 401)
        plain, streamed = (pool.submit(served.post, PATH, stream=stream, **LONG) for stream in (False, True))
        wait_until(lambda: served.metric("waiting_samples") == 2)
        process.send_signal(number)
        wait_until(lambda: not is_listening(served))
        process.stdin.close()
        assert plain.result().json()["usage"]["completion_tokens"] == 500
        assert events(streamed.result())[-2]["choices"][0]["finish_reason"] == "length"
        assert process.wait(60) == 0
        assert len(process.stderr.readlines()) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_second_ctrl_c_does_not_wait(tiny_model):
    with server_process(tiny_model) as (process, served), ThreadPoolExecutor(1) as pool:
        abandoned = pool.submit(served.post, PATH, stream=True, **LONG)
        wait_until(lambda: served.metric("waiting_samples") == 1)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: not is_listening(served))
        process.send_signal(signal.SIGINT)
        assert isinstance(abandoned.exception(60), httpx.TransportError)
        process.stdin.close()
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()
