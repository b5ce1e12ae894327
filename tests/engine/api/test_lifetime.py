"""Threads, tasks, cancelling, closing, Ctrl-C and exit."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from corewise import LLM, CorewiseError, EngineError
from corewise._engine.api.llm import model_of
from support.engine import corewise_threads, engine_of, held, recorded_steps, wait_until

ENDLESS = {"ignore_eos": True, "temperature": 2}
SHORT = {"max_tokens": 30, **ENDLESS}


def settled(llm):
    engine = engine_of(llm)
    llm.generate([5], max_tokens=0)  # behind every cancel that was sent before it
    return engine.scheduler.is_idle and engine.runner.pool.available == engine.runner.pool.size


def test_many_threads_get_what_each_would_alone(llm):
    def ask(seed):
        return llm.generate([5 + seed] * (1 + seed), seed=seed, **SHORT).token_ids

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(48))) == [ask(seed) for seed in range(48)]


def test_asyncio(llm):
    chat = [{"role": "user", "content": "Hi"}]

    async def streamed():
        return "".join([piece.text async for piece in llm.astream(chat, seed=1, **SHORT)])

    async def main():
        return await asyncio.gather(
            llm.agenerate(["a", "b"], seed=1, **SHORT), llm.achat(chat, seed=1, **SHORT), streamed()
        )

    batch, answer, text = asyncio.run(main())
    assert [output.text for output in batch] == [
        output.text for output in llm.generate(["a", "b"], seed=1, **SHORT)
    ]
    assert answer.text == text == llm.chat(chat, seed=1, **SHORT).text


def test_an_async_stream_is_prepared_off_the_loop_and_can_be_cancelled_meanwhile(llm, monkeypatch):
    may_go_on, prompts = threading.Event(), model_of(llm).prompts.prompts
    monkeypatch.setattr(
        model_of(llm).prompts, "prompts", lambda *given: may_go_on.wait(60) and prompts(*given)
    )

    async def main():
        with held(llm):
            cancelled, bad = llm.astream("a", n=2, **ENDLESS), llm.astream("")
            cancelled.cancel()
            may_go_on.set()
            with pytest.raises(CorewiseError, match="empty"):
                await anext(bad)
            await cancelled.__aenter__()
        return [piece.finish_reason async for piece in cancelled if piece.finish_reason]

    assert asyncio.run(main()) == ["cancelled"] * 2
    assert settled(llm)


def test_queue_time_is_the_wait_for_a_place(tiny_model):
    with LLM(tiny_model, max_batch_sequences=1) as llm:
        first, second = (output.stats for output in llm.generate(["a", "b"], **SHORT))
    assert 0 < first.queue_s < first.ttft_s
    assert 29 * first.tpot_s < second.queue_s < second.ttft_s


def test_a_cancelled_stream_ends_with_what_it_had(llm):
    with held(llm):
        stream = llm.stream("a", n=2, **ENDLESS)
        stream.cancel()
    endings = [piece for piece in stream if piece.finish_reason]
    assert [piece.finish_reason for piece in endings] == ["cancelled"] * 2
    assert all(piece.stats.generated_tokens <= 1 for piece in endings)
    assert settled(llm)


@pytest.mark.parametrize("how", ["close", "drop", "with"])
def test_an_abandoned_stream_stops_its_work(llm, monkeypatch, how):
    with recorded_steps(llm, monkeypatch) as steps:
        with held(llm):
            stream = llm.stream("a", **ENDLESS)
            if how == "close":
                stream.close()
            elif how == "with":
                with stream:
                    pass
            else:
                del stream
        assert settled(llm)
    assert len(steps) <= 2


def test_a_cancelled_task_stops_its_work(llm, monkeypatch):
    async def main():
        with held(llm):
            task = asyncio.create_task(llm.agenerate("a", **ENDLESS))
            await asyncio.to_thread(wait_until, lambda: steps)
            task.cancel()
            await asyncio.wait([task])

    with recorded_steps(llm, monkeypatch) as steps:
        asyncio.run(main())
        assert settled(llm)
    assert len(steps) == 2


def test_closing_cancels_ends_the_threads_and_frees_the_memory(tiny_model):
    before = corewise_threads()
    llm = LLM(tiny_model, threads=3, batch_window_ms=60_000)
    memory = weakref.ref(engine_of(llm).runner._weights)
    stream = llm.stream("a", **ENDLESS)
    llm.close()
    llm.close()
    assert [piece.finish_reason for piece in stream] == ["cancelled"]
    assert corewise_threads() == before
    del stream
    assert memory() is None  # at once, with no help from the collector
    for call in (llm.generate, llm.stream, llm.logits):
        with pytest.raises(CorewiseError, match="closed"):
            call([5])


def test_a_stream_keeps_its_model_alive_and_no_longer(tiny_model):
    before = corewise_threads()
    stream = LLM(tiny_model).stream("a", **SHORT)
    gc.collect()
    assert list(stream)[-1].finish_reason == "length"
    del stream
    gc.collect()
    wait_until(lambda: corewise_threads() == before)


def test_a_failed_engine_says_so_and_hangs_nobody(tiny_model, monkeypatch):
    with LLM(tiny_model) as llm:
        monkeypatch.setattr(engine_of(llm).runner, "step", lambda *_, **__: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError, match=r"engine has failed.*ZeroDivisionError"):
                llm.generate(["a", "b"])


def python(script, *arguments):
    command = [
        sys.executable,
        "-c",
        f"import os, sys; from corewise import *; llm = LLM(sys.argv[1])\n{script}",
    ]
    return subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_ctrl_c_stops_a_call_and_leaves_the_engine_whole(tiny_model, llm):
    script = """
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    print(flush=True)
    while True:
        llm.generate([[5]] * 200, ignore_eos=True)
except KeyboardInterrupt:
    print(llm.generate("Hello", max_tokens=9, temperature=0).token_ids)
"""
    child = python(script, tiny_model)
    child.stdout.readline()
    child.send_signal(signal.SIGINT)
    wanted = llm.generate("Hello", max_tokens=9, temperature=0).token_ids
    assert (*child.communicate(timeout=60), child.returncode) == (f"{wanted}\n", "", 0)


def test_exit_is_clean_with_work_in_flight(tiny_model, llm):
    child = python("stream = llm.stream([5], n=500, ignore_eos=True); next(stream)", tiny_model)
    assert (*child.communicate(timeout=60), child.returncode) == ("", "", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="fork")
def test_a_stream_read_in_a_forked_child_raises(tiny_model, llm):
    script = """
import signal, warnings; warnings.simplefilter("ignore")
with llm._model.engine.runner.team._lock:
    stream = llm.stream([5], max_tokens=3, ignore_eos=True)
    if not os.fork():
        signal.alarm(20)
        try:
            next(stream)
        except EngineError as error:
            print(error, flush=True)
        os._exit(0)
os.wait()
print(sum(len(piece.token_ids) for piece in stream))
"""
    out, errors = python(script, tiny_model).communicate(timeout=60)
    assert (out, errors) == (
        "A stream does not survive a fork. Read it in the process that opened it.\n3\n",
        "",
    )


def test_threads_that_read_one_stream_share_its_pieces_and_all_end(llm):
    pieces = []
    with held(llm):
        stream = llm.stream([5], **SHORT)
        readers = [threading.Thread(target=pieces.extend, args=[stream], daemon=True) for _ in range(3)]
        for reader in readers:
            reader.start()
    wait_until(lambda: not any(reader.is_alive() for reader in readers), patience_s=20)
    assert sum(len(piece.token_ids) for piece in pieces) == 30


def test_closing_a_stream_ends_the_thread_that_waits_for_it(llm):
    with held(llm):
        stream = llm.stream([5], **ENDLESS)
        (reader := threading.Thread(target=list, args=[stream], daemon=True)).start()
        stream.close()
    wait_until(lambda: not reader.is_alive(), patience_s=20)
    assert list(stream) == []


def test_tasks_that_read_one_stream_share_its_pieces_and_all_end(llm):
    async def count(stream):
        return sum([len(piece.token_ids) async for piece in stream])

    async def main():
        stream = llm.astream([5], **SHORT)
        return await asyncio.wait_for(asyncio.gather(count(stream), count(stream)), 20)

    assert sum(asyncio.run(main())) == 30


def test_a_stream_read_in_another_event_loop_raises(llm):
    async def opened():
        return llm.astream([5], **SHORT)

    async def read(stream):
        return await asyncio.wait_for(anext(stream), 20)

    with held(llm):
        stream = asyncio.run(opened())
    with pytest.raises(CorewiseError, match="another event loop"):
        asyncio.run(read(stream))
    stream.close()


@pytest.mark.skipif(sys.platform != "linux", reason="fork")
def test_a_forked_child_gets_an_error_and_not_a_hang(tiny_model, llm):
    script = """
import warnings; warnings.simplefilter("ignore")
if not os.fork():
    try:
        llm.generate([5])
    except CorewiseError as error:
        print(error)
    sys.exit()
os.wait()
print(len(llm.generate([5], max_tokens=1).token_ids))
"""
    out, errors = python(script, tiny_model).communicate(timeout=60)
    assert (out.splitlines(), errors) == (
        ["An LLM's threads do not survive a fork. Create it in the child process.", "1"],
        "",
    )
