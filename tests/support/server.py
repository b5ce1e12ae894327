"""A server on a thread of this process, behind a real loopback socket."""

import json
import socket
import threading
from contextlib import closing, contextmanager

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from corewise._engine.api.llm import model_of
from corewise._server.app import create_app
from corewise._server.http import Access, listening
from corewise._server.pool import ModelPool

MODEL = "tiny"
OLD_ROUTE = pytest.mark.filterwarnings("ignore:deprecated")  # the official client says so of completions


class Served:
    def __init__(self, url, log, key):
        self.url, self.log = url, log
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key or "none", max_retries=0, http_client=self.http
        )

    def post(self, path, **body):
        """Unlike httpx's own encoder, this one lets NaN and lone surrogates through."""
        return self.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})

    def send(self, path, **body):
        """Sends a request and returns its socket, unread."""
        url, data = httpx.URL(self.url), json.dumps(body)
        connection = socket.create_connection((url.host, url.port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        if key := self.http.headers.get("authorization"):
            head += f"authorization: {key}\r\n"
        connection.sendall(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == f"corewise_{name}" and labels.items() <= s.labels.items()
        )


def pool_of(llm, max_queue=256):
    return ModelPool.holding(model_of(llm), MODEL, max_queue=max_queue)


@contextmanager
def serving(llm, *, keys=(), max_queue=256):
    log = []
    app = create_app(pool_of(llm, max_queue), Access(keys=keys), log=log.append)
    with serving_app(app, log, keys) as served:
        yield served


@contextmanager
def serving_app(app, log, keys=()):
    with listening.bind("127.0.0.1", 0) as listener:
        served = Served(listening.listen(listener), log, keys[0] if keys else None)
        with running(app, listener), closing(served.http):
            yield served


@contextmanager
def running(app, listener):
    server = listening.HttpServer(app)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.should_exit = True
        thread.join(60)
        assert not thread.is_alive(), "a request never ended"


def events(response):
    """The JSON of a stream's events, and last `[DONE]` if it has that."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    data = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
