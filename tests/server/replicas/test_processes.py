"""`corewise serve --instances 2`, as its users run it."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from corewise import Embedder
from corewise._server.http import Access
from corewise._server.replicas import Supervisor, create_front, plan_instances, supervisor
from support.encoders import TEXTS, write_encoder
from support.engine import wait_until
from support.server import MODEL, Served, events, refusal, serving_app

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(sys.platform != "linux", reason="signals and affinity")]

PATH = "/v1/completions"
LONG = {"prompt": "Hello", "ignore_eos": True, "temperature": 2}


@contextmanager
def two_instances(model, *flags, **variables):
    command = [sys.executable, "-m", "corewise", "serve", model, "--instances", "2", "--port", "0"]
    with subprocess.Popen(
        [*command, "--served-model-name", MODEL, *flags],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"COREWISE_API_KEY": "secret", **variables},
        process_group=0,
    ) as front:
        try:
            log = []
            reader = threading.Thread(target=lambda: [log.append(line) for line in front.stderr])
            reader.start()
            wait_until(lambda: front.poll() is not None or "Serving" in "".join(log), patience_s=300)
            assert front.poll() is None, log
            served = Served(re.search(r"Serving \S+ at (\S+)", "".join(log))[1], log, "secret")
            pids = re.findall(r"is process (\d+)", "".join(log))
            yield front, [psutil.Process(int(pid)) for pid in pids], served
        finally:
            front.kill()
            reader.join(60)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_conversation_stays_with_the_instance_that_stores_it(tiny_model):
    with two_instances(tiny_model) as (_, _, served):
        responses, short = served.openai.responses, {"model": MODEL, "max_output_tokens": 2}
        firsts = [responses.create(input="Hi", **short) for _ in range(2)]
        assert {first.id[-3:] for first in firsts} == {"_i0", "_i1"}
        for first in (firsts[0], *firsts, firsts[1]):
            assert responses.retrieve(first.id) == first
            *_, end = responses.create(input="More", previous_response_id=first.id, stream=True, **short)
            assert end.response.usage.input_tokens > first.usage.total_tokens
            reference = {"type": "item_reference", "id": first.output[0].id}
            response = served.post("/v1/responses", input=[reference], stream=True, keep_alive=1, **short)
            assert (response.status_code, response.headers["x-ignored-fields"]) == (200, "keep_alive")
        native = events(served.post("/completion", prompt="Hi", n_predict=2, stream=True))
        assert native[-1]["stop"]


def test_instances_embed(tmp_path):
    folder = write_encoder(tmp_path, "bert")
    with two_instances(folder, "--truncate") as (_, _, served), Embedder(folder, truncate=True) as embedder:
        for _ in range(2):
            found = [
                each.embedding for each in served.openai.embeddings.create(model=MODEL, input=TEXTS).data
            ]
            assert found == embedder.embed(TEXTS).tolist()


def test_a_model_on_demand_is_asked_of_the_instance_that_has_it_in_memory(tiny_model):
    def holders():
        return [each["instance"] for each in served.http.get("/ps").json()["models"]]

    def ask(name):
        assert served.post(PATH, model=name, prompt="Hi", max_tokens=1).status_code == 200

    with two_instances(tiny_model, "--keep-alive", "forever") as (_, _, served):
        with ThreadPoolExecutor(3) as clients:
            list(clients.map(ask, [MODEL] * 3))
        time.sleep(1.5 * supervisor.HEARTBEAT_S)
        for name in (MODEL, f"{MODEL}:latest") * 2:
            ask(name)
        assert (len(holders()), served.metric("model_loads_total")) == (1, 1)
        assert served.post("/api/generate", model=MODEL, keep_alive=0).json()["done_reason"] == "unload"
        wait_until(lambda: not holders())


def test_killing_one_of_two_fails_only_its_begun_streams(tiny_model, llm):
    """Sixteen clients keep both batches of four full, and a queue behind each. Three do not stream."""
    requests = [LONG | {"seed": client, "max_tokens": 300 + 13 * client} for client in range(16)]
    expected = [llm.generate(**request).text for request in requests]
    outcomes, failed_ids, enough = [], [], threading.Event()

    def keep_asking(client):
        while not enough.is_set():
            response = served.post(PATH, stream=client >= 3, **requests[client])
            assert response.status_code == 200, response.text
            *chunks, done = events(response) if client >= 3 else [response.json(), "[DONE]"]
            error = chunks.pop()["error"] if "error" in chunks[-1] else None
            text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
            assert done == "[DONE]"
            assert expected[client].startswith(text) if error else text == expected[client]
            outcomes.append(error["code"] if error else "whole")
            if error:
                failed_ids.append(chunks[0]["id"])  # so it had begun

    with two_instances(tiny_model, "--max-batch-sequences", "4") as (_, (victim, survivor), served):
        with ThreadPoolExecutor(16) as pool:
            clients = [pool.submit(keep_asking, client) for client in range(16)]
            try:
                wait_until(
                    lambda: len(outcomes) >= 16 and served.metric("waiting_samples", instance_id="0") > 2
                )
                # Its queue may have drained since that reading. Stopped, it gathers new requests.
                victim.suspend()
                time.sleep(1)
                victim.kill()
                at_the_kill = len(outcomes)
                wait_until(lambda: len(outcomes) >= at_the_kill + 24)
            finally:
                enough.set()
        for client in clients:
            client.result()
        wait_until(lambda: served.http.get("/health").json()["status"] == "ok")
        counts, retried = Counter(outcomes), served.metric("retries_total")
        print(f"{len(outcomes)} requests: {dict(counts)}; {retried:.0f} went to the other instance")
        assert counts.keys() == {"whole", "instance_stopped"}
        assert len(failed_ids) <= 4
        assert retried > 0
        assert not has_ended(survivor)
        assert not [line for line in served.log if "instance=1" in line and "status=200" not in line]
        assert not [id for id in failed_ids for line in served.log if id in line and "instance=1" in line]
        assert [served.metric("instance_restarts_total", instance_id=name) for name in "01"] == [1, 0]
        for _ in range(2):
            served.post(PATH, prompt="Hello")
        assert served.metric("samples_total", instance_id="0") > 0


def test_a_stopped_instance_is_restarted_and_its_requests_are_answered(tiny_model):
    with two_instances(tiny_model) as (_, (victim, _), served), ThreadPoolExecutor(2) as pool:
        victim.suspend()
        try:
            answers = [pool.submit(served.post, PATH, prompt="Hello") for _ in range(2)]
            assert served.http.get("/health").json()["healthy"] == 1
            wait_until(lambda: has_ended(victim))
        finally:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        assert [answer.result().status_code for answer in answers] == [200, 200]
        wait_until(lambda: served.http.get("/health").json()["status"] == "ok")
        assert served.metric("retries_total") == served.metric("instance_restarts_total") == 1
        assert any("It was frozen" in line for line in served.log)


def test_instances_are_pinned_and_private_and_end_with_a_killed_front(tiny_model, tmp_path):
    with two_instances(tiny_model, COREWISE_CACHE=str(cache_like_ours(tmp_path))) as (
        front,
        instances,
        served,
    ):
        assert sum("Converting" in line for line in served.log) == 1
        if psutil.cpu_count(logical=False) > 1 and len(os.sched_getaffinity(0)) == psutil.cpu_count():
            first, second = (os.sched_getaffinity(each.pid) for each in instances)
            assert not first & second
        sockets = [Path(c.laddr) for each in instances for c in each.net_connections("unix") if c.laddr]
        assert [path.parent.stat().st_mode & 0o777 for path in sockets] == [0o700, 0o700]
        assert not any(each.net_connections("inet") for each in instances)
        refusal(served.http.get("/v1/models", headers={"authorization": "Bearer wrong"}), 401)
        front.kill()
        wait_until(lambda: all(map(has_ended, instances)))
        assert not any(path.parent.exists() for path in sockets)


def cache_like_ours(folder):
    """With our kernels, and no converted weights."""
    if (kernels := Path(os.environ["COREWISE_CACHE"], "kernels")).exists():
        (folder / "kernels").symlink_to(kernels)
    return folder


@pytest.mark.parametrize("sender", ["terminal", "systemd"])
def test_a_signal_lets_running_requests_finish(tiny_model, sender):
    """A terminal signals the process group. systemd signals every process."""
    with two_instances(tiny_model, "--batch-window-ms", "6000") as (front, instances, served):
        with ThreadPoolExecutor(2) as pool:
            plain, streamed = (
                pool.submit(served.post, PATH, stream=s, max_tokens=99, **LONG) for s in (False, True)
            )
            wait_until(lambda: served.metric("waiting_samples") == 2)
            if sender == "terminal":
                os.killpg(front.pid, signal.SIGINT)
            else:
                for each in (front, *instances):
                    each.terminate()
        assert plain.result().json()["usage"]["completion_tokens"] == 99
        assert events(streamed.result())[-2]["choices"][0]["finish_reason"] == "length"
        assert front.wait(60) == 0
        assert all(map(has_ended, instances))
    assert not [line for line in served.log if "Traceback" in line or "has stopped" in line]


# Its engine dies of any request for 13 tokens.
_FRAGILE = """
from corewise._engine.scheduler import Scheduler
from corewise._server.replicas.__main__ import main
add = Scheduler.add
Scheduler.add = lambda self, request: 1 / 0 if request.spec.max_tokens == 13 else add(self, request)
main()
"""


def test_a_request_that_kills_engines_never_takes_the_last(tiny_model, monkeypatch):
    monkeypatch.setattr(supervisor, "COMMAND", [sys.executable, "-c", _FRAGILE])
    with (
        Supervisor(plan_instances({"model": str(tiny_model)}, 2, name=MODEL)) as fleet,
        serving_app(create_front(fleet, Access(), log=print), None) as served,
        ThreadPoolExecutor(1) as pool,
    ):
        answer, fewest = pool.submit(served.post, PATH, prompt="Hello", max_tokens=13), 2
        while not wait([answer], 0.005).done:
            fewest = min(fewest, len(fleet.ready()))
        assert "Two instances" in refusal(answer.result(), 503)["message"]
        assert fewest == 1
        assert fleet.restarts[0] >= 1
        assert served.post(PATH, prompt="Hello").status_code == 200


# Its engine deadlocks after five tokens of a request for 130, and computes for 4 s on one for 14.
_STALLING = """
import threading, time
from corewise._engine.engine import EngineCore
from corewise._server.replicas import __main__ as instance
step = EngineCore.step

def stalling(self):
    for request in self.scheduler.running:
        if request.spec.max_tokens == 130 and request.generated > 5:
            threading.Event().wait()
        end = time.monotonic() + 4 * (request.spec.max_tokens == 14 and request.generated == 1)
        while time.monotonic() < end:
            pass
    step(self)

EngineCore.step, instance.HEARTBEAT_S = stalling, 0.05
instance.main()
"""


def test_a_deadlocked_or_unreachable_instance_is_restarted_and_a_busy_one_is_not(tiny_model, monkeypatch):
    monkeypatch.setattr(supervisor, "COMMAND", [sys.executable, "-c", _STALLING])
    monkeypatch.setattr("corewise._server.replicas.supervisor.HEARTBEAT_S", 0.1)
    with (
        Supervisor(plan_instances({"model": str(tiny_model), "speculate": "off"}, 1, name=MODEL)) as fleet,
        serving_app(create_front(fleet, Access(), log=print), None) as served,
        ThreadPoolExecutor(1) as pool,
    ):
        assert (served.post(PATH, max_tokens=14, **LONG).status_code, fleet.restarts) == (200, [0])
        answer = pool.submit(served.post, PATH, stream=True, max_tokens=130, **LONG)
        wait_until(lambda: served.http.get("/health").status_code == 503)
        assert events(answer.result())[-2]["error"]["code"] == "instance_stopped"
        assert (served.post(PATH, prompt="Hello").status_code, fleet.restarts) == (200, [1])
        Path(fleet.ready()[0].address).unlink()
        assert (served.post(PATH, prompt="Hello").status_code, fleet.restarts) == (200, [2])
