"""Anthropic's Messages API, through its official client."""

import re
from contextlib import ExitStack

import anthropic
import pydantic
import pytest

from corewise._server import generation
from corewise._server.anthropic.history import chat_of
from corewise._server.http.ignored import IgnoredFields
from support.dialects import anthropic_client, ignored
from support.engine import held
from support.replies import FUNCTIONS, REPLY, THOUGHT, saying, tokens_of
from support.server import MODEL, events

PATH = "/v1/messages"
CHAT = [{"role": "user", "content": "Paint it"}]
ASK = {"model": MODEL, "max_tokens": 400, "messages": CHAT}
BRIEF = ASK | {"max_tokens": 1}
THINK = {"thinking": {"type": "enabled", "budget_tokens": 100}}
TOOLS = [
    {"name": each["name"], "input_schema": each.get("parameters", {"type": "object"})} for each in FUNCTIONS
]


@pytest.fixture(scope="module")
def client(server):
    with anthropic_client(server) as opened:
        yield opened


@pytest.fixture(params=["plain", "streamed"])
def create(request, client):
    def streamed(**fields):
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return streamed if request.param == "streamed" else client.messages.create


def contents(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def text(words, **more):
    return {"type": "text", "text": words, **more}


def test_a_chat_is_the_one_that_python_has(create, reasoner):
    sampling = {"temperature": 1.5, "top_k": 1, "top_p": 0.5}
    chat = [{"role": "system", "content": "Be brief.\nBe kind."}, *CHAT]
    expected = reasoner.chat(chat, max_tokens=6, reasoning_effort="none", **sampling)
    system = [text("Be brief."), text("Be kind.", cache_control={"type": "ephemeral"})]
    message = create(**ASK | {"max_tokens": 6}, system=system, extra_body=sampling)
    assert contents(message) == [("text", expected.text)]
    assert (message.model, message.stop_reason, message.stop_sequence) == (MODEL, "max_tokens", None)
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == expected.stats.prompt_tokens
    assert usage.output_tokens == 6


def test_a_round_trip_with_thinking_and_tools(create, reasoner, requests):
    with saying(reasoner, REPLY):
        message = create(**ASK, tools=TOOLS, **THINK)
    calls = [("paint", {"colour": "red"}), ("wait", {})]
    assert contents(message) == [("thinking", "A wall."), ("text", "I will."), *calls]
    assert message.stop_reason == "tool_use"
    assert message.usage.output_tokens_details.thinking_tokens == len(tokens_of(reasoner, THOUGHT))
    thinking, _, paint, wait = message.content
    assert thinking.signature
    results = [
        {"type": "tool_result", "tool_use_id": wait.id, "content": "No time", "is_error": True},
        {"type": "tool_result", "tool_use_id": paint.id, "content": [text("Painted"), text("Dry")]},
        text("Go on"),
    ]
    history = [*CHAT, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    with saying(reasoner, "Done."):
        answer = create(**ASK | {"messages": history}, tools=TOOLS)
    assert (contents(answer), answer.stop_reason) == ([("text", "Done.")], "end_turn")
    assert re.search(
        r'I will.*"red".*"wait".*Painted\nDry.*Error:\nNo time.*Go on', requests[-1].prompt, re.S
    )


def test_the_events_of_a_stream(server, client, reasoner):
    with saying(reasoner, REPLY):
        checked = list(client.messages.create(**ASK, tools=TOOLS, **THINK, stream=True))
        response = server.post(PATH, **ASK, tools=TOOLS, **THINK, stream=True)
    assert re.findall(r"^event: (\w+)$", response.text, re.M) == [each["type"] for each in events(response)]
    names = [each.delta.type if each.type == "content_block_delta" else each.type for each in checked]
    blocks = ["(thinking_delta )+signature_delta ", "(text_delta )+", *["(input_json_delta )+"] * 2]
    order = "".join(f"content_block_start {deltas}content_block_stop " for deltas in blocks)
    assert re.fullmatch(f"message_start {order}message_delta message_stop", " ".join(names))
    assert [each.index for each in checked if each.type == "content_block_stop"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("choice", "allowed", "refused"),
    [
        ({"type": "any"}, REPLY[REPLY.index("<tool_call>") :], "I will."),
        (
            {"type": "tool", "name": "wait"},
            REPLY[REPLY.rindex("<tool_call>") :],
            REPLY[REPLY.index("<tool_call>") :],
        ),
        ({"type": "auto", "disable_parallel_tool_use": True}, "I will.", REPLY[REPLY.index("<tool_call>") :]),
    ],
)
def test_tool_choice_binds_the_model(client, reasoner, choice, allowed, refused):
    with saying(reasoner, allowed):
        message = client.messages.create(**ASK, tools=TOOLS, tool_choice=choice)
    assert sum(block.type == "tool_use" for block in message.content) == allowed.count("<tool_call>")
    with saying(reasoner, refused):
        if choice["type"] == "auto":  # the answer ends with its first call
            assert len(client.messages.create(**ASK, tools=TOOLS, tool_choice=choice).content) == 1
            return
        with pytest.raises(anthropic.BadRequestError, match="does not allow"):
            client.messages.create(**ASK, tools=TOOLS, tool_choice=choice)


def test_tools_that_cannot_be_called_are_not_shown(server, requests):
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert ignored(server.post(PATH, **BRIEF, tools=[search, *TOOLS])) == {"tools[web_search_20250305]"}
    server.post(PATH, **BRIEF, tools=TOOLS, tool_choice={"type": "none"})
    assert [("paint" in each.prompt, "web_search" in each.prompt) for each in requests] == [
        (True, False),
        (False, False),
    ]


def test_a_call_that_is_cut_short_can_be_sent_back(create, reasoner):
    limit = len(tokens_of(reasoner, REPLY[: REPLY.index('"red"') + 1]))
    with saying(reasoner, REPLY):
        message = create(**ASK | {"max_tokens": limit}, tools=TOOLS, **THINK)
    assert (contents(message)[2:], message.stop_reason) == ([("paint", {})], "max_tokens")
    history = [*CHAT, {"role": "assistant", "content": message.content}, {"role": "user", "content": "Again"}]
    assert create(**BRIEF | {"messages": history}, tools=TOOLS).usage.output_tokens == 1


@pytest.mark.parametrize(
    ("fields", "most"),
    [
        ({}, 0),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, 0),
        ({"thinking": {"type": "enabled", "budget_tokens": 3}}, 3),
        ({"thinking": {"type": "adaptive"}}, None),
        ({"output_config": {"effort": "max"}}, None),
    ],
)
def test_the_model_thinks_only_as_long_as_it_is_asked_to(client, reasoner, fields, most):
    def answer(tokens):
        with saying(reasoner, "<think>", *"x" * tokens, "\n</think>", "Hi"):
            return contents(client.messages.create(**ASK, **fields))

    tokens = 20 if most is None else most
    assert answer(tokens) == [*[("thinking", "x" * tokens)] * bool(tokens), ("text", "Hi")]
    if most is not None:
        with pytest.raises(anthropic.BadRequestError, match="does not allow"):
            answer(most + 1)


def test_a_model_that_cannot_think_answers_anyway(served):
    assert ignored(served.post(PATH, **BRIEF)) == set()
    response = served.post(PATH, **BRIEF, **THINK)
    assert (response.status_code, ignored(response)) == (200, {"thinking"})


def test_omitted_thinking_comes_back_in_its_signature(create, reasoner):
    with saying(reasoner, THOUGHT, "Hi"):
        message = create(**ASK, thinking={"type": "adaptive", "display": "omitted"})
    assert contents(message) == [("thinking", ""), ("text", "Hi")]

    def replayed(signature):
        block = {"type": "thinking", "thinking": "", "signature": signature}
        return chat_of("", [{"role": "assistant", "content": [block]}], IgnoredFields())[0][
            "reasoning_content"
        ]

    assert replayed(message.content[0].signature) == "A wall."
    assert replayed("RXF3Q2tZSUJ") is replayed("é") is None


def test_the_stop_sequence_is_named(create, reasoner):
    with saying(reasoner, "One. Two; three"):
        message = create(**ASK, stop_sequences=["three", "o;"])
    assert (contents(message), message.stop_reason, message.stop_sequence) == (
        [("text", "One. Tw")],
        "stop_sequence",
        "o;",
    )


def test_a_prefilled_turn_is_continued(create, reasoner, requests):
    with saying(reasoner, " red."):
        message = create(**ASK | {"messages": [*CHAT, {"role": "assistant", "content": "It is"}]})
    assert contents(message) == [("text", " red.")]
    assert requests[0].prompt.endswith("assistant\nIt is")


def test_structured_output(server, client, reasoner):
    class Wall(pydantic.BaseModel):
        height: int

    with saying(reasoner, '{"height": 3}'):
        assert client.messages.parse(**ASK, output_format=Wall).parsed_output == Wall(height=3)
    with saying(reasoner, "Three"):
        older = server.post(PATH, **ASK, output_format={"type": "json_schema", "schema": {"type": "integer"}})
    assert "does not allow" in older.json()["error"]["message"]


def test_documents_and_search_results_are_read_as_text(server, requests):
    blocks = [
        {
            "type": "document",
            "title": "Title",
            "source": {"type": "text", "media_type": "text/plain", "data": "Body"},
        },
        {"type": "document", "source": {"type": "content", "content": [text("Chunk")]}},
        {"type": "search_result", "title": "Hit", "source": "wiki", "content": [text("Snippet")]},
    ]
    hosted = [{"type": "redacted_thinking", "data": "abc"}, text("Sure")]
    history = [*CHAT, {"role": "assistant", "content": hosted}, {"role": "user", "content": blocks}, *CHAT]
    response = server.post(PATH, **BRIEF | {"messages": history})
    assert ignored(response) == {"messages[].content[redacted_thinking]"}
    assert re.search(
        r"Sure.*user\nTitle\nBody\nChunk\nHit\nwiki\nSnippet\nPaint it<", requests[0].prompt, re.S
    )


def claude_code(nonce, session, device="d1"):
    """The shape of what it sends."""
    user = (
        f'{{"device_id":"{device}","account_uuid":"","session_id":"{session * 8}-0000-4000-8000-{"0" * 12}"}}'
    )
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "url": {"type": "string", "format": "uri"},
            "answers": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
        },
        "additionalProperties": False,
    }
    return {
        "model": MODEL,
        "max_tokens": 32_000,
        "stream": True,
        "system": [
            text(f"x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch={nonce};"),
            text("You write code.", **cached),
        ],
        "messages": [
            {
                "role": "user",
                "content": [text("<system-reminder>Today</system-reminder>"), text("Hi", **cached)],
            }
        ],
        "tools": [{"name": "mcp__web__fetch", "description": "Fetches.", "input_schema": schema}],
        "metadata": {"user_id": user},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


def test_claude_code_finds_its_prefix_in_every_request_and_session(server, reasoner, requests):
    def usage(*identity):
        with saying(reasoner, "Hello"):
            response = server.post(f"{PATH}?beta=true", **claude_code(*identity))
        assert ignored(response) == {"context_management"}
        return events(response)[-2]["usage"]

    first, again, stranger = usage("fa690", "a"), usage("36ee5", "b"), usage("36ee5", "b", "d2")
    assert "billing" not in requests[0].prompt
    assert first["cache_read_input_tokens"] == stranger["cache_read_input_tokens"] == 0
    assert again["cache_read_input_tokens"] > 10 * again["input_tokens"] > 0
    assert again["cache_read_input_tokens"] + again["input_tokens"] == first["input_tokens"]


def test_tokens_are_counted_as_they_would_run_even_past_the_context(client):
    fields = {"model": MODEL, "system": "Be brief.", "tools": TOOLS, **THINK}
    usage = client.messages.create(**fields, messages=CHAT, max_tokens=0).usage
    counted = client.messages.count_tokens(**fields, messages=CHAT).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    long = [{"role": "user", "content": "x " * 3000}]
    counted = client.messages.count_tokens(**fields, messages=long).input_tokens
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {counted} tokens > 2047 maximum"
    ):
        client.messages.create(**fields, messages=long, max_tokens=1)
    with pytest.raises(anthropic.BadRequestError, match="too long: at least 262144 tokens > 2047 maximum"):
        client.messages.create(**BRIEF | {"messages": [{"role": "user", "content": "x" * 7_000_000}]})


def test_a_full_context_is_a_reason_of_its_own(client, reasoner):
    def chat(count):
        return [{"role": "user", "content": "x" * count}]

    room = 2048 - client.messages.count_tokens(model=MODEL, messages=chat(1)).input_tokens
    with saying(reasoner, "One two three four"):
        message = client.messages.create(**ASK | {"messages": chat(room - 1)})
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 2)


def test_a_silent_stream_has_pings(server, reasoner, monkeypatch):
    monkeypatch.setattr(generation, "KEEP_ALIVE_S", 0.01)
    with saying(reasoner, "Hi"), ExitStack() as waiting:
        waiting.enter_context(held(reasoner))
        with server.http.stream("POST", PATH, json=ASK | {"stream": True}) as response:
            names = []
            for each in response.iter_lines():
                names += re.findall(r"^event: (\w+)", each)
                if "ping" in names:
                    waiting.close()
    assert (names[:2], names[-1]) == (["message_start", "ping"], "message_stop")


def test_the_models_are_listed(client):
    (model,) = client.models.list()
    assert (model.id, model.display_name, model.max_input_tokens) == (MODEL, MODEL, 2048)
    assert client.models.retrieve(MODEL) == model


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, r"messages\[0\].role is not valid"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content is required"),
        (user({"type": "tool_result"}), r"content\[0\].tool_result.tool_use_id is required"),
        (user({"type": "audio"}), r"content\[0\] is not valid.*audio"),
        (user({"type": "tool_use", "id": "a", "name": "f", "input": {}}), "cannot have a tool_use"),
        (user({"type": "image", "source": {"type": "file", "file_id": "f"}}), "fetches nothing"),
        (user({"type": "image", "source": {"type": "base64", "data": "cat.png"}}), "not base64"),
        (user({"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}), "PDF"),
        ({"system": 5}, "system is not valid"),
        ({"tools": [5]}, r"tools\[0\] is not valid"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_a_bad_request_is_told_the_cause(client, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**BRIEF, extra_body=fields)
    assert refused.value.body["type"] == "error"
    assert refused.value.body["error"]["type"] == "invalid_request_error"
    assert re.search(cause, refused.value.body["error"]["message"])


def test_other_errors_have_its_types(server, client):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(**BRIEF | {"model": "other"})
    with (
        anthropic_client(server, "wrong") as stranger,
        pytest.raises(anthropic.AuthenticationError) as refused,
    ):
        stranger.messages.create(**BRIEF)
    assert refused.value.body["error"]["type"] == "authentication_error"


def test_a_failure_in_a_stream_is_raised(client, reasoner):
    with (
        saying(reasoner, "No call"),
        pytest.raises(anthropic.APIStatusError, match="does not allow") as failed,
    ):
        list(client.messages.create(**ASK, tools=TOOLS, tool_choice={"type": "any"}, stream=True))
    assert failed.value.response.status_code == 200
