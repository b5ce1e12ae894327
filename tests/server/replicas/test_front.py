"""The front, before instances that are threads of this process. Some have a model, and the rest a script."""

import asyncio
import json
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from corewise._server.app import route_paths
from corewise._server.http import Access
from corewise._server.http.access_log import POLLED
from corewise._server.http.asgi import ApiError
from corewise._server.openai.protocol import error_events
from corewise._server.replicas import create_front, forwarding
from corewise._server.replicas.link import InstanceHandle, instance_app, listen_privately
from support.engine import engine_of, held, wait_until
from support.server import MODEL, OLD_ROUTE, events, pool_of, refusal, running, serving_app

pytestmark = OLD_ROUTE

PATH = "/v1/completions"
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
STOPPED = ApiError("Stopped.", status=503, code="engine_stopped")
REQUESTS = {
    PATH: {"prompt": "Hello", "max_tokens": 5},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 5},
}
GREEDY = {"temperature": 0, "ignore_eos": True}


def cut_stream(*texts):
    return HEAD + b"".join(b"%x\r\n%b\r\n" % (len(text.encode()), text.encode()) for text in texts)


def whole(failure):
    body = json.dumps(failure.body).encode()
    return b"HTTP/1.1 %d \r\nretry-after: 1\r\ncontent-length: %d\r\n\r\n%b" % (
        failure.status,
        len(body),
        body,
    )


class Scripted(InstanceHandle):
    """Answers each request with the same bytes, and closes the connection."""

    def __init__(self, answer, *, was_killed=True):
        self.listener, self.answer, self.requests = socket.create_server(("127.0.0.1", 0)), answer, 0
        super().__init__(0, self.listener.getsockname()[1], "token", was_killed)

    async def send(self, scope, body):
        self.requests += 1
        threading.Thread(target=self._answer, args=(body,), daemon=True).start()
        return await super().send(scope, body)

    def _answer(self, body):
        with self.listener.accept()[0] as connection:
            data = b""
            while not data.endswith(body):
                data += connection.recv(65_536)
            connection.sendall(self.answer)


class InstancePool:
    def __init__(self, instances):
        self.instances, self.restarts, self.more = list(instances), [0] * len(instances), False
        for index, instance in enumerate(instances):
            instance.index = index

    def ready(self):
        return list(self.instances)

    def expects_more(self):
        return self.more


@contextmanager
def front(*instances, keys=()):
    fleet, log = InstancePool(instances), []
    with serving_app(create_front(fleet, Access(keys=keys), log=log.append), log, keys) as served:
        served.fleet = fleet
        yield served


@pytest.fixture(scope="module")
def real(llm):
    """Two instances over one model. The second's folder can have no socket, so it has a port."""
    instances = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for place in (folder, folder / ("long" * 30)):
            listener, address = listen_privately(place)
            instance = InstanceHandle(0, address, f"token{len(instances)}")
            instance.log = []
            app = instance_app(pool_of(llm, 8), instance.token, instance.log.append)
            stack.enter_context(running(app, listener))
            instances.append(instance)
        yield instances


@pytest.fixture(scope="module")
def served(real):
    with front(*real, keys=["one", "two"]) as started:
        yield started


def texts(response):
    return "".join(chunk["choices"][0]["text"] for chunk in events(response)[:-1])


def test_answers_pass_unchanged_from_both_instances(served, real, llm):
    expected, before = llm.generate("Hello", max_tokens=5, **GREEDY).text, [len(each.log) for each in real]
    assert served.post(PATH, **REQUESTS[PATH], **GREEDY).json()["choices"][0]["text"] == expected
    assert texts(served.post(PATH, stream=True, **REQUESTS[PATH], **GREEDY)) == expected
    wait_until(lambda: [len(each.log) - 1 for each in real] == before)
    assert "client=127.0.0.1 status=200" in real[0].log[-1]
    with served.openai.responses.stream(model=MODEL, input="Hi", max_output_tokens=5) as stream:
        numbers = [event.sequence_number for event in stream]
    assert numbers == list(range(len(numbers)))
    assert [model.id for model in served.openai.models.list()] == [MODEL]
    assert refusal(served.post(PATH, prompt="Hello", model="other"), 404)["param"] == "model"


def test_odd_requests_get_the_instances_own_refusals(served):
    refusal(served.http.post(PATH, content=b"{", headers={"content-type": b"a/\xe9"}))
    refusal(served.http.get("/v1/%2E%2E/metrics"), 404)
    refusal(served.http.post("/health"), 405)
    assert served.http.head(PATH).status_code == 405


@pytest.mark.parametrize("path", ["/", "/health", "/v1/models", f"/v1/models/{MODEL}", "/v1/models/other"])
def test_head_is_get_without_the_body(served, path):
    head, get = served.http.head(path), served.http.get(path)
    assert (head.status_code, head.content) == (get.status_code, b"")
    assert head.headers["content-type"] == get.headers["content-type"]
    assert int(head.headers["content-length"]) == len(get.content)


def test_head_of_the_metrics_is_the_fronts_to_answer(served):
    before = served.metric("requests_total", route="/metrics", instance_id="front")
    assert served.http.head("/metrics").status_code == 200
    assert served.metric("requests_total", route="/metrics", instance_id="front") == before + 2


def test_every_route_is_counted_by_name(served):
    assert set(served.http.get("/openapi.json").json()["paths"]) - {*route_paths(), *POLLED} == {
        "/v1/models/{name}"
    }


def test_keys_are_checked_at_the_front_and_keep_caches_apart(served):
    def cached(key, **headers):
        headers["authorization"] = f"Bearer {key}"
        answer = served.http.post(
            PATH, json={"prompt": list(range(7, 107)), "max_tokens": 1}, headers=headers
        )
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    refusal(served.http.get("/v1/models", headers={"authorization": "Bearer token0"}), 401)
    assert "status=401" in served.log[-1]
    assert [cached("one"), cached("one"), cached("two", **{"corewise-tenant": "0"})] == [0, 99, 0]


def test_routing_follows_a_prefix_only_for_its_own_caller(served, real):
    def instance_of(**fields):
        before = [len(each.log) for each in real]
        served.post(PATH, prompt=list(range(100, 300)), max_tokens=1, **fields)
        wait_until(lambda: [len(each.log) for each in real] != before)
        return len(real[1].log) - before[1]

    owner = instance_of(user="owner")
    assert [instance_of(user="owner") for _ in range(2)] == [owner, owner]
    assert [instance_of(user="other"), instance_of(safety_identifier="owner")] == [1 - owner, owner]


def test_an_instance_answers_only_to_its_token(real):
    assert httpx.get(f"http://127.0.0.1:{real[1].address}/v1/models", trust_env=False).status_code == 401
    assert asyncio.run(InstanceHandle(0, real[0].address, "guess").probe("/health")) is None
    assert asyncio.run(InstanceHandle(0, real[0].address, "token0").probe("/health")) == '{"status":"ok"}'


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_reaches_the_engine(served, llm, stream):
    cancelled = served.metric("samples_total", finish_reason="cancelled")
    with held(llm):
        with served.send(PATH, prompt="Hello", max_tokens=500, ignore_eos=True, stream=stream):
            wait_until(lambda: engine_of(llm).load().kv_share > 0)
        wait_until(lambda: engine_of(llm)._cancelled)
    wait_until(lambda: served.metric("samples_total", finish_reason="cancelled") == cancelled + 1)


def test_a_stream_is_not_held_back(served, llm, monkeypatch):
    monkeypatch.setattr("corewise._server.generation.KEEP_ALIVE_S", 0.01)
    before = served.metric("requests_total", route=PATH)
    with held(llm), served.http.stream("POST", PATH, json={"prompt": "Hello", "stream": True}) as response:
        assert response.headers["x-accel-buffering"] == "no"
        assert next(response.iter_lines()) == ": keep-alive"
    wait_until(lambda: served.metric("requests_total", route=PATH) == before + 1)


def test_metrics_are_merged_and_count_each_request_once(served):
    def counts():
        return [served.metric("requests_total", route=PATH, instance_id=name) for name in ("0", "1", "front")]

    before, tokens = counts(), served.metric("generated_tokens_total")
    for _ in range(2):
        served.post(PATH, **REQUESTS[PATH], **GREEDY)
    served.http.post(PATH, headers={"authorization": "Bearer wrong"})
    assert counts() == [count + 1 for count in before]
    assert served.metric("generated_tokens_total") == tokens + 10
    assert served.metric("requests_total", route="/metrics", instance_id="0") == 0
    families = list(text_string_to_metric_families(served.http.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    assert next(each.type for each in families if each.name == "corewise_ttft_seconds") == "histogram"


def gone():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return InstanceHandle(0, listener.getsockname()[1], "token")


def test_health_asks_the_instances(served, real):
    assert served.http.get("/health").json() == {"status": "ok", "instances": 2, "healthy": 2}
    with front(real[0], gone()) as degraded:
        degraded.fleet.restarts[1] = 3
        assert degraded.http.get("/health").json() == {"status": "degraded", "instances": 2, "healthy": 1}
        assert [degraded.metric("instance_up", instance_id=name) for name in "01"] == [1, 0]
        assert degraded.metric("instance_restarts_total", instance_id="1") == 3
        assert [degraded.post(PATH, prompt="Hello").status_code for _ in range(2)] == [200, 200]
        del degraded.fleet.instances[0]
        assert refusal(degraded.http.get("/health"), 503)["code"] == "no_instance"
        degraded.fleet.instances.clear()
        assert refusal(degraded.post(PATH, prompt="Hello"), 503)["code"] == "no_instance"


@pytest.fixture
def spare(real):
    """A working instance, which a new front tries after those before it."""
    return InstanceHandle(0, real[0].address, real[0].token)


@pytest.mark.parametrize(
    ("answer", "stream"),
    [
        (b"", False),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\n{", False),
        (whole(STOPPED), False),
        (whole(ApiError("Full.", status=429)), False),
        (cut_stream(": keep-alive\n\n", 'data: {"choi'), True),
        (cut_stream(error_events(STOPPED)), True),
    ],
    ids=["nothing", "half a body", "dead engine", "full", "half an event", "dead engine in a stream"],
)
def test_a_request_that_was_not_begun_goes_to_another(spare, llm, answer, stream):
    with front(failing := Scripted(answer), spare) as served:
        response = served.post(PATH, stream=stream, **REQUESTS[PATH], **GREEDY)
        served.fleet.instances.remove(failing)
        assert served.metric("retries_total") == (b"429" not in answer)
    text = texts(response) if stream else response.json()["choices"][0]["text"]
    assert (text, failing.requests) == (llm.generate("Hello", max_tokens=5, **GREEDY).text, 1)


def recorded(served, path):
    text = served.post(path, stream=True, **REQUESTS[path], **GREEDY).text
    return [f"{event}\n\n" for event in text.split("\n\n")[:-1]]


def test_a_response_that_was_only_announced_is_announced_once(served, spare):
    opening = recorded(served, "/v1/responses")[:2]
    with front(Scripted(cut_stream(*opening, ": keep-alive\n\n")), spare) as other:
        got = events(other.post("/v1/responses", stream=True, **REQUESTS["/v1/responses"], **GREEDY))
    assert [event["sequence_number"] for event in got] == list(range(len(got)))
    assert got[0]["response"]["id"] == got[-1]["response"]["id"] not in opening[0]


@pytest.mark.parametrize("path", REQUESTS)
def test_a_begun_stream_ends_with_an_error_in_its_own_format(served, spare, path):
    *sent, last = recorded(served, path)
    with front(Scripted(cut_stream(*sent, last[:9])), spare) as other:
        response = other.post(path, stream=True, **REQUESTS[path])
    assert response.text.startswith("".join(sent))
    assert "status=503" in other.log[-1]
    failed, *rest = events(response)[len(sent) :]
    assert failed["error"]["code"] == "instance_stopped"
    if path == "/v1/responses":
        assert (failed["type"], failed["sequence_number"], rest) == ("response.failed", len(sent), [])
        finished = json.loads(last.partition("data: ")[2])["response"]
        assert [failed["response"][key] for key in ("id", "output")] == [finished["id"], finished["output"]]
        assert openai.types.responses.ResponseFailedEvent.model_validate(failed).response.status == "failed"
    else:
        assert rest == ["[DONE]"]


def test_a_stream_that_was_whole_gets_no_error(served):
    sent = recorded(served, PATH)
    with front(Scripted(cut_stream(*sent))) as other:
        assert other.post(PATH, stream=True, prompt="Hello").text == "".join(sent)


def test_a_refusal_after_comments_is_an_event(spare):
    with front(Scripted(cut_stream(": keep-alive\n\n")), spare) as served:
        error, done = events(served.post(PATH, stream=True, prompt="Hello", model="other"))
    assert (error["error"]["code"], done) == ("model_not_found", "[DONE]")


def test_only_a_full_fleet_says_429():
    full = [Scripted(whole(ApiError("Full.", status=429))) for _ in range(2)]
    with front(*full) as served:
        response = served.post(PATH, prompt="Hello")
    assert (refusal(response, 429)["message"], response.headers["retry-after"]) == ("Full.", "1")
    assert [instance.requests for instance in full] == [1, 1]


def test_a_request_that_crashes_instances_gets_two_even_from_a_client_that_retries():
    instances = [Scripted(b"", was_killed=False) for _ in range(4)]
    with front(*instances) as served, pytest.raises(openai.InternalServerError, match="Two instances"):
        served.openai.with_options(max_retries=2).completions.create(model=MODEL, prompt="Hello")
    assert [instance.requests for instance in instances] == [1, 1, 0, 0]


def test_a_suspect_waits_for_the_restart_and_spares_the_last_instance(spare, monkeypatch):
    crashing, last = Scripted(b"", was_killed=False), Scripted(b"", was_killed=False)
    with front(crashing, last) as served, ThreadPoolExecutor(1) as pool:
        looks, ready = [], served.fleet.ready
        monkeypatch.setattr(served.fleet, "ready", lambda: looks.append(None) or ready())
        answer = pool.submit(served.post, PATH, prompt="Hello")
        wait_until(lambda: len(looks) > 3)
        served.fleet.instances = [spare, last]
        assert (answer.result().status_code, last.requests) == (200, 0)

        monkeypatch.setattr(forwarding, "WAIT_S", 0.1)
        served.fleet.instances = [Scripted(b"", was_killed=False), spare]
        assert "no other could" in refusal(served.post(PATH, prompt="Hello"), 503)["message"]
