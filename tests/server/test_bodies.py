"""Bodies that are within the limit on bytes, and would take far more once parsed or all together."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from corewise._text import Tokenizer
from support.engine import held, wait_until
from support.server import refusal, serving

CHAT = "/v1/chat/completions"
JSON = {"content-type": "application/json"}


def array(item, count):
    return f"[{','.join([item] * count)}]"


def chat(value):
    return f'{{"max_tokens": 1, "messages": [{{"role": "user", "content": "Hi", "extra": {value}}}]}}'


def call(arguments):
    calls = [{"function": {"name": "f", "arguments": arguments}}]
    return json.dumps({"messages": [{"role": "assistant", "tool_calls": calls}]})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda: chat(array("[]", 2_700_000)), "strings, arrays and objects"),
        (lambda: chat(array('"ab"', 400_000)), "strings, arrays and objects"),
        (lambda: chat(array("0", 4_000_000)), "4,000,006 values"),
        (lambda: chat(array("1.5", 400_000)), "400,006 values beside token ids"),
        (lambda: call(array("[]", 2_700_000)), "inside strings"),
        (lambda: call(array("[]", 600_000)).replace("[],", r"\u005B]\u002c"), "inside strings"),
    ],
    ids=["arrays", "strings", "integers", "floats", "arguments", "escaped arguments"],
)
def test_json_of_too_many_parts_is_refused(served, body, cause):
    assert cause in refusal(served.http.post(CHAT, content=body(), headers=JSON), 413)["message"]


def test_a_number_of_too_many_digits_is_named(served):
    response = served.http.post(CHAT, content=chat("9" * 5000), headers=JSON)
    assert "too many digits" in refusal(response)["message"]


def test_the_largest_documented_requests_pass(served):
    letter = served.post("/tokenize", prompt="a", add_special_tokens=False).json()["tokens"]
    assert served.post("/detokenize", tokens=letter * 1_000_000).json()["prompt"] == "a" * 1_000_000
    message = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    for path, fields in {
        CHAT: {"messages": [message] * 32_768},
        "/v1/completions": {"prompt": [letter * 8192] * 128},
    }.items():
        assert refusal(served.post(path, **fields))["code"] == "context_length_exceeded"


def test_health_is_answered_while_a_large_body_is_parsed(served, monkeypatch):
    entered, may_go_on, loads = threading.Event(), threading.Event(), json.loads

    def slow_loads(text, **options):
        if len(text) > 100_000:
            entered.set()
            may_go_on.wait(60)
        return loads(text, **options)

    monkeypatch.setattr(json, "loads", slow_loads)
    with served.send("/detokenize", tokens=[5] * 100_000) as connection:
        try:
            assert entered.wait(60)
            assert served.http.get("/health", timeout=20).status_code == 200
        finally:
            may_go_on.set()
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_large_texts_are_tokenized_on_one_thread_and_small_ones_pass_them(served, monkeypatch):
    threads, may_go_on = [], threading.Event()

    def encode(self, text, **options):
        if len(text) > 1000:
            threads.append(threading.get_ident())
            may_go_on.wait(60)
        return [5]

    monkeypatch.setattr(Tokenizer, "encode", encode)
    with ThreadPoolExecutor(4) as pool:
        paths = ["/tokenize", "/v1/completions"] * 2
        answers = [pool.submit(served.post, path, prompt="a" * 200_000) for path in paths]
        try:
            wait_until(lambda: threads)
            assert served.post("/v1/completions", prompt="Hello").status_code == 200
        finally:
            may_go_on.set()
    assert [answer.result().status_code for answer in answers] == [200] * 4
    assert len(set(threads)) == 1


def test_unfinished_uploads_are_bounded_and_give_way(llm):
    head = b"POST /detokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % 2**23
    with serving(llm) as served, ExitStack() as stack:
        address = ("127.0.0.1", httpx.URL(served.url).port)
        uploads = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(12)]
        for upload in uploads:
            upload.sendall(head + b" " * (2**23 - 1))
        assert uploads[0].recv(12) == b"HTTP/1.1 429"
        wait_until(lambda: served.metric("requests_total", status="429") >= 3)
        padded = '{"tokens": [5]}'.ljust(2**23)
        assert served.http.post("/detokenize", content=padded, headers=JSON).status_code == 200


def test_bodies_in_the_queue_are_bounded_and_leave_room_for_small_ones(llm):
    with serving(llm) as served, ExitStack() as stack:
        with held(llm):
            for count in range(1, 11):
                fields = {"prompt": "Hello", "max_tokens": 1, "metadata": {"a": "a" * 8_000_000}}
                stack.enter_context(served.send("/v1/completions", **fields))
                wait_until(lambda count=count: accounted_for(served) == count)
            assert served.metric("requests_total", status="429") == 1
            small = stack.enter_context(served.send("/v1/completions", prompt="Hello"))
            wait_until(lambda: accounted_for(served) == 11)
        assert small.recv(12) == b"HTTP/1.1 200"


def accounted_for(served):
    in_engine = served.metric("running_samples") + served.metric("waiting_samples")
    return in_engine + served.metric("requests_total", status="429")


def test_a_text_far_past_the_limit_is_never_tokenized_whole(served, monkeypatch):
    monkeypatch.setattr("corewise._server.openai.completions.MAX_TOKENS", 200_000)
    response = served.post("/tokenize", messages=[{"role": "user", "content": "a 1 " * 250_000}])
    assert re.search(r"at least 2\d\d,\d\d\d tokens", refusal(response)["message"])
