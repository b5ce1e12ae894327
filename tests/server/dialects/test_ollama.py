"""Ollama's API, through its official client and as apps and curl call it."""

import json
import math
import re

import ollama
import pytest

from corewise import LLM, CorewiseError
from corewise._server.ollama.request import keep_alive_s
from support.dialects import ignored, lines, ollama_client
from support.models import write_model
from support.replies import REPLY, THOUGHT, TOOLS, saying, tokens_of
from support.server import MODEL, serving

CHAT = [{"role": "user", "content": "Paint it"}]
BRIEF = {"model": MODEL, "stream": False, "options": {"num_predict": 1}}


@pytest.fixture(scope="module")
def client(server):
    with ollama_client(server) as opened:
        yield opened


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def chat(request, client):
    """The whole message, and the last chunk."""

    def joined(messages=CHAT, **fields):
        answer = client.chat(MODEL, messages, stream=request.param, **fields)
        chunks = list(answer) if request.param else [answer]
        assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        message = ollama.Message(
            role="assistant",
            content="".join(chunk.message.content for chunk in chunks),
            thinking="".join(chunk.message.thinking or "" for chunk in chunks),
            tool_calls=[call for chunk in chunks for call in chunk.message.tool_calls or ()],
        )
        return message, chunks[-1]

    return joined


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_a_chat_is_the_one_that_python_has(chat, reasoner):
    sampling = {"temperature": 1.5, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "seed": 7}
    expected = reasoner.chat(CHAT, max_tokens=6, **sampling)
    message, end = chat(options={"num_predict": 6, **sampling})
    assert (message.content, end.done_reason, end.model) == (expected.text, "length", MODEL)
    assert (end.prompt_eval_count, end.eval_count) == (expected.stats.prompt_tokens, 6)
    assert min(end.load_duration, end.prompt_eval_duration, end.eval_duration) > 0
    assert (
        end.load_duration + end.prompt_eval_duration + end.eval_duration * 5 / 6 < end.total_duration < 60e9
    )


def test_a_round_trip_with_thinking_and_tools(chat, reasoner, requests):
    with saying(reasoner, REPLY):
        message, end = chat(tools=TOOLS, think=True)
    assert (message.thinking, message.content, end.done_reason) == ("A wall.", "I will.", "stop")
    assert calls_of(message) == [("paint", {"colour": "red"}), ("wait", {})]
    results = [
        {"role": "tool", "tool_name": "wait", "content": "Waited"},
        {"role": "tool", "tool_name": "paint", "content": "Painted"},
    ]
    with saying(reasoner, "Done."):
        assert chat([*CHAT, message, *results], tools=TOOLS)[0].content == "Done."
    assert re.search(r'I will.*"red".*"wait".*Painted.*Waited', requests[-1].prompt, re.S)


def test_a_python_function_is_a_tool(chat, reasoner):
    def paint(colour: str) -> str:
        """Paints the wall.

        Args:
            colour: Its name.
        """

    with saying(reasoner, REPLY[: REPLY.rindex("\n<tool_call>")]):
        assert calls_of(chat(tools=[paint])[0]) == [("paint", {"colour": "red"})]


def test_a_call_that_is_cut_short_is_text(chat, reasoner):
    limit = len(tokens_of(reasoner, REPLY[: REPLY.index('"red"') + 1]))
    with saying(reasoner, REPLY):
        message, end = chat(tools=TOOLS, options={"num_predict": limit})
    assert (message.tool_calls, end.done_reason) == ([], "length")
    assert message.content == 'I will.{"name": "paint", "arguments": {"colour": "'


def test_it_streams_by_default_and_numbers_its_calls(server, reasoner):
    with saying(reasoner, REPLY):
        *chunks, end = lines(server.post("/api/chat", model=f"{MODEL}:latest", messages=CHAT, tools=TOOLS))
    calls = [call for chunk in chunks for call in chunk["message"].get("tool_calls", ())]
    assert [call["function"]["index"] for call in calls] == [0, 1]
    assert len({call["id"] for call in calls}) == 2
    assert (end["model"], end["message"]) == (f"{MODEL}:latest", {"role": "assistant", "content": ""})
    assert end["message"] not in [chunk["message"] for chunk in chunks]


def test_think_turns_reasoning_off_and_is_only_a_hint_to_a_model_without_any(client, reasoner, served):
    with saying(reasoner, THOUGHT, "Hi"):
        assert client.generate(MODEL, "Paint it", think="max").thinking == "A wall."
    with saying(reasoner, THOUGHT, "Hi"), pytest.raises(ollama.ResponseError, match="does not allow"):
        client.chat(MODEL, CHAT, think=False)
    responses = [
        served.post("/api/chat", **BRIEF, messages=CHAT, think=wish) for wish in (True, "low", False)
    ]
    assert [(each.status_code, ignored(each)) for each in responses] == [(200, {"think"})] * 2 + [
        (200, set())
    ]


@pytest.mark.parametrize(
    ("format", "allowed", "refused"),
    [("json", '{"a": [1]}', "[1]"), ({"type": "array", "items": {"type": "integer"}}, "[1]", "{}")],
)
@pytest.mark.parametrize("raw", [False, True])
def test_format_binds_the_model(client, reasoner, raw, format, allowed, refused):
    with saying(reasoner, allowed):
        assert client.generate(MODEL, "Hi", raw=raw, format=format).response == allowed
    with saying(reasoner, refused), pytest.raises(ollama.ResponseError, match="does not allow"):
        list(client.generate(MODEL, "Hi", raw=raw, format=format, stream=True))


def test_a_last_assistant_message_is_continued(chat, reasoner, requests):
    with saying(reasoner, " red."):
        assert chat([*CHAT, {"role": "assistant", "content": "It is"}])[0].content == " red."
    assert requests[0].prompt.endswith("assistant\nIt is")


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        (
            {"num_predict": -2, "seed": -1, "top_k": -1, "stop": [""], "repeat_penalty": 0},
            {"top_k": 0, "stop": []},
        ),
        ({"top_p": 0, "temperature": 1, "seed": 0, "typical_p": 1}, {"temperature": 0, "seed": 0}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1, "penalty_window": 64}),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"presence_penalty": 1, "repeat_last_n": 0}, {"presence_penalty": 1, "penalty_window": 0}),
        ({"num_predict": 9.0, "stop": ["i"]}, {"max_tokens": 9, "stop": ["i"]}),
    ],
)
def test_options_have_ollamas_meanings(client, reasoner, requests, options, keywords):
    with saying(reasoner, "Hi"):
        assert client.chat(MODEL, CHAT, options=options).done_reason == "stop"
    assert requests[0].keywords == keywords


def test_a_chat_is_never_cut(server, client, requests):
    long = [{"role": "user", "content": "First " + "x" * 300}, {"role": "assistant", "content": "So"}, *CHAT]
    options = {"num_ctx": 16, "num_predict": 1}
    response = server.post("/api/chat", **BRIEF | {"options": options}, messages=long, truncate=True)
    assert ignored(response) == {"options.num_ctx", "truncate"}
    assert "First" in requests[0].prompt
    with pytest.raises(
        ollama.ResponseError, match=r"has [\d,]+ tokens, and the context holds 2,048"
    ) as refused:
        client.chat(MODEL, long * 7, options=options)
    assert refused.value.status_code == 400


def test_generate_uses_the_template_unless_it_is_raw(client, reasoner, requests):
    with saying(reasoner, "Hi"):
        answer = client.generate(MODEL, "Paint it", system="Be brief.")
        assert client.generate(MODEL, "Paint it", raw=True).context is None
        client.generate(MODEL, "Paint it", template="{{ .Prompt }}")
    assert answer.response == "Hi"
    assert re.search(r"system\nBe brief.*user\nPaint it.*assistant\n$", requests[0].prompt, re.S)
    assert [each.prompt for each in requests[1:]] == ["Paint it"] * 2


def test_context_carries_a_conversation(client, reasoner, requests):
    with saying(reasoner, "Hi"):
        *_, end = client.generate(MODEL, "One", stream=True)
        assert client.generate(MODEL, "One").context == end.context
        client.generate(MODEL, "Two", context=end.context)
    first = requests[0].prompt
    assert requests[2].prompt == f"{first}Hi<|im_end|>{first.replace('One', 'Two')}"


def test_a_model_without_a_template_continues_the_prompt(tmp_path):
    with (
        LLM(write_model(tmp_path, chat_template=None)) as base,
        serving(base) as server,
        ollama_client(server) as client,
    ):
        answer = client.generate(MODEL, "Once", options={"num_predict": 4, "temperature": 0})
        assert answer.response == base.generate("Once", max_tokens=4, temperature=0).text
        assert client.show(MODEL).capabilities == ["completion"]


def test_logprobs(client, reasoner):
    expected = reasoner.chat(CHAT, max_tokens=3, temperature=0, logprobs=2).logprobs
    options = {"num_predict": 3, "temperature": 0}
    chunks = client.chat(MODEL, CHAT, options=options, logprobs=True, top_logprobs=2, stream=True)
    scores = [each for chunk in chunks for each in chunk.logprobs or ()]
    assert [(each.logprob, len(each.top_logprobs)) for each in scores] == [
        (each.logprob, 2) for each in expected
    ]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(None, None), ("", None), (0, 0), ("0", 0), ("-0s", 0), (1800, 1800), (0.5, 0.5), ("300", 300)],
        *[("5m", 300), ("1h30m", 5400), ("1.5h", 5400), ("250ms", 0.25), ("+1m0.5s", 60.5)],
        *[(-1, math.inf), ("-1", math.inf), ("-1m", math.inf), ("2562047h47m16.854775807s", math.inf)],
        (10**400, math.inf),
    ],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert keep_alive_s(given) == seconds


@pytest.mark.parametrize("given", ["5 minutes", "1d", "m", "1h30", True, math.nan, [1]])
def test_a_bad_keep_alive_is_refused(given):
    with pytest.raises(CorewiseError, match="keep_alive"):
        keep_alive_s(given)


def test_the_model_is_described(server, client, served):
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show(f"{MODEL}:latest")
    assert listed.model == running.model == f"{MODEL}:latest"
    assert listed.details == running.details == shown.details
    assert re.fullmatch("[0-9a-f]{64}", listed.digest)
    assert (running.context_length, running.size_vram, running.expires_at.year) == (2048, 0, 2262)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 2048
    assert shown.parameters == "num_ctx 2048"
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert served.post("/api/show", name=MODEL).json()["capabilities"] == ["completion", "tools"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.http.get("/api/version").json()["version"])
    assert [served.http.head(path).status_code for path in ("/", "/api/tags", "/api/version")] == [200] * 3


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_a_body_needs_no_json_type_but_a_web_page_is_still_refused(served, kind):
    body, headers = json.dumps(BRIEF | {"prompt": "Hi"}), {"content-type": kind} if kind else {}
    assert served.http.post("/api/generate", content=body, headers=headers).json()["eval_count"] == 1
    for origin in ("https://example.com", "null"):
        response = served.http.post("/api/generate", content=body, headers=headers | {"origin": origin})
        assert response.status_code == 403
        assert "not allowed" in response.json()["error"]


APPS = {
    "Open WebUI": {
        "messages": [
            *CHAT,
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"index": 0, "id": None, "function": {"name": "wait", "arguments": {}}}],
            },
            {"role": "tool", "content": "Waited", "tool_call_id": "call_1"},
        ],
        "tools": TOOLS,
        "num_predict": 128,
        "keep_alive": "5m",
        "format": "",
        "options": {
            "mirostat": 1,
            "mirostat_tau": 5.0,
            "tfs_z": 1,
            "num_keep": 24,
            "use_mmap": True,
            "num_gpu": 0,
        },
    },
    "Continue": {
        "messages": [
            *CHAT,
            {"role": "thinking", "content": "Hm"},
            {"role": "assistant", "content": "So"},
            *CHAT,
        ],
        "options": {"num_predict": 4096, "num_ctx": 8192, "stop": ["<|im_end|>"]},
        "think": False,
        "keep_alive": 1800,
    },
    "Cline": {
        "messages": [{"role": "system", "content": "Code."}, *CHAT, *CHAT],
        "options": {"num_ctx": 32768},
    },
    "Go": {
        "messages": [{"role": "User", "content": "Hi", "images": None}],
        "options": None,
        "tools": [{"type": "", "function": {"name": "wait", "parameters": {"type": "", "properties": None}}}],
    },
}


@pytest.mark.parametrize("app", APPS)
def test_what_apps_send_is_answered(server, reasoner, app):
    with saying(reasoner, "Hi"):
        chunks = lines(server.post("/api/chat", model=MODEL, stream=True, **APPS[app]))
    assert "".join(chunk["message"]["content"] for chunk in chunks) == "Hi"


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("chat", {"messages": [{"content": "Hi"}]}, r"messages\[0\].role is required"),
        ("chat", {"messages": "Hi"}, "messages is not valid"),
        ("chat", {"messages": [CHAT[0] | {"images": ["cat.png"]}]}, r"messages\[0\] is not base64"),
        ("chat", {"messages": CHAT, "format": "yaml"}, "format"),
        ("chat", {"messages": CHAT, "options": {"temperature": "hot"}}, "options.temperature"),
        ("chat", {"messages": CHAT, "options": {"typical_p": 0.5}}, "typical sampling"),
        ("chat", {"keep_alive": "soon"}, "keep_alive"),
        ("generate", {"prompt": "Hi", "template": "{{ .System }}"}, "set raw"),
        ("generate", {"prompt": "Hi", "raw": True, "system": "Be brief."}, "raw cannot"),
        ("generate", {"prompt": "Hi", "raw": True, "images": ["AAAA"]}, "chat template"),
        ("generate", {"prompt": "Hi", "context": [10**9]}, "Token id 0"),
        ("generate", {"prompt": "Hi", "context": [5] * 2048}, "context holds"),
        ("generate", {"prompt": "Hi", "suffix": "there"}, "middle"),
    ],
)
def test_a_bad_request_is_told_the_cause(server, path, fields, cause):
    response = server.post(f"/api/{path}", model=MODEL, **fields)
    assert response.status_code == 400
    assert re.search(cause, response.json()["error"])


@pytest.mark.parametrize(
    ("call", "status", "cause"),
    [
        (lambda client: client.chat("other", CHAT), 404, "other"),
        (lambda client: list(client.generate("other", "Hi", stream=True)), 404, "other"),
        (lambda client: client.show("other"), 404, "other"),
        (lambda client: list(client.pull("other", stream=True)), 403, "corewise pull"),
        (lambda client: client.create("new", from_=MODEL), 400, "does not create"),
        (lambda client: client.push(MODEL), 400, "does not upload"),
        (lambda client: client.copy(MODEL, "new"), 400, "does not copy"),
        (lambda client: client.delete(MODEL), 400, "corewise rm"),
    ],
)
def test_errors_reach_the_client(client, call, status, cause):
    with pytest.raises(ollama.ResponseError) as refused:
        call(client)
    assert refused.value.status_code == status
    assert isinstance(refused.value.error, str)
    assert cause in refused.value.error


def test_a_wrong_key_is_refused(server):
    with (
        ollama_client(server, "wrong") as stranger,
        pytest.raises(ollama.ResponseError, match=r"^The API key"),
    ):
        stranger.list()


def test_a_served_model_counts_as_pulled(client):
    """Many programs pull their model before each use."""
    assert client.pull(MODEL).status == list(client.pull(MODEL, stream=True))[-1].status == "success"
