"""Custom tools, namespaces, built-in tools and `allowed_tools`, through the official client."""

import json
import random

import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from corewise._engine.api import ToolCall
from corewise._server.http.ignored import HEADER, IgnoredFields
from corewise._server.openai.tools import Toolset
from support.replies import FUNCTIONS, TOOLS, call_text, saying
from support.server import MODEL, events, refusal

CHAT = [{"role": "user", "content": "Fix it"}]
PATCH = 'line "one"\n\\ é 😀'
GRAMMAR = {"syntax": "lark", "definition": 'start: "line" /(.|\\n)+/'}
CUSTOM = {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}
NESTED_CUSTOM = {
    "type": "custom",
    "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}},
}
FLAT = [{"type": "function", **function} for function in FUNCTIONS]
NAMESPACE = {"type": "namespace", "name": "home", "description": "Odd jobs.", "tools": [*FLAT, CUSTOM]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def llm(thinking_llm):
    return thinking_llm


@pytest.fixture
def served(thinking_server):
    return thinking_server


def prompt_of(served, messages, tools):
    tokens = served.post("/tokenize", messages=messages, tools=tools).json()["tokens"]
    return served.post("/detokenize", tokens=tokens).json()["prompt"]


def test_a_custom_tool_in_a_chat(served, client, llm):
    request = {"model": MODEL, "messages": CHAT, "tools": [NESTED_CUSTOM]}
    request["tool_choice"] = {"type": "custom", "custom": {"name": "patch"}}
    with saying(llm, call_text("patch", input=PATCH)):
        answer = ChatCompletion.model_validate(client.chat.completions.create(**request).to_dict())
        *chunks, _ = events(streamed := served.post("/v1/chat/completions", stream=True, **request))
    [call] = answer.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", PATCH)
    deltas = [
        each["custom"] for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert "".join(delta["input"] for delta in deltas) == PATCH
    assert [delta.get("name") for delta in deltas] == ["patch"] + [None] * (len(deltas) - 1)
    assert streamed.headers[HEADER] == "tools[].format"

    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    prompt = prompt_of(served, [*CHAT, answer.choices[0].message.to_dict(), result], [NESTED_CUSTOM])
    assert (call_text("patch", input=PATCH) in prompt, "follows this grammar" in prompt) == (True, True)


def test_a_custom_tools_regex_is_enforced(client):
    tool = {
        "type": "custom",
        "name": "dial",
        "format": {"type": "grammar", "syntax": "regex", "definition": "1|22"},
    }
    choice = {"type": "custom", "name": "dial"}
    response = client.responses.create(
        model=MODEL, input=CHAT, tools=[tool], tool_choice=choice, reasoning={"effort": "none"}
    )
    assert response.output[-1].input in ("1", "22")


def test_a_custom_input_is_unescaped_however_it_is_split():
    draw = random.Random(0)
    for index in range(200):
        text = "".join(draw.choices('ab"\\\n/u é😀\ud83d', k=draw.randrange(9)))
        arguments = json.dumps({"input": text}, ensure_ascii=index % 2 == 0, indent=index % 3 or None)
        cuts = sorted(draw.choices(range(len(arguments)), k=20))
        tools = Toolset(IgnoredFields())
        tools.extend([CUSTOM])
        parts = (arguments[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
        assert (
            "".join(tools.read(ToolCall(index=0, id="a", name="patch", arguments=part))[1] for part in parts)
            == text
        )


def test_a_namespaces_tools_come_back_under_their_own_names(served, client, llm):
    request = {"model": MODEL, "input": CHAT, "tools": [NAMESPACE, FLAT[0], {"type": "web_search"}]}
    calls = [
        call_text("home.paint", colour="red"),
        call_text("paint", colour="red"),
        call_text("home.patch", input=PATCH),
    ]
    with saying(llm, "\n".join(calls)):
        plain = Response.model_validate(client.responses.create(**request).to_dict())
        stream = list(
            map(EVENT.validate_python, events(served.post("/v1/responses", stream=True, **request)))
        )
    for output in (plain.output, stream[-1].response.output):
        assert [(item.type, item.namespace, item.name) for item in output] == [
            ("function_call", "home", "paint"),
            ("function_call", None, "paint"),
            ("custom_tool_call", "home", "patch"),
        ]
        assert output[-1].input == PATCH
    assert (
        "".join(event.delta for event in stream if event.type == "response.custom_tool_call_input.delta")
        == PATCH
    )

    results = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": "Done"} for item in plain.output
    ]
    usage = client.responses.create(
        **request | {"input": [*CHAT, *plain.output, *results]}, max_output_tokens=0
    ).usage
    said = [
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [json.loads(call.split("\n")[1]) for call in calls],
        }
    ]
    chat = [*CHAT, *said, *[{"role": "tool", "content": "Done"}] * 3]
    assert (
        usage.input_tokens == served.post("/tokenize", messages=chat, tools=request["tools"]).json()["count"]
    )
    assert prompt_of(served, CHAT, [NAMESPACE]).count("Odd jobs.") == 1


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt(served, llm):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "wait"}}]}
    request = {
        "messages": CHAT,
        "tools": TOOLS,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
    }
    assert (
        served.post("/tokenize", **request).json()
        == served.post("/tokenize", messages=CHAT, tools=TOOLS).json()
    )

    flat = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "namespace", "name": "home"}, {"type": "web_search"}],
    }
    response = {"input": CHAT, "tools": [NAMESPACE, *FLAT], "tool_choice": flat}
    for path, body, good, bad in (
        ("/v1/chat/completions", request, call_text("wait"), call_text("paint", colour="red")),
        ("/v1/chat/completions", request, call_text("wait"), "No."),
        ("/v1/responses", response, call_text("home.wait"), call_text("wait")),
        ("/v1/responses", response, "No.", call_text("wait")),
    ):
        with saying(llm, good):
            assert served.post(path, **body).status_code == 200
        with saying(llm, bad):
            assert "does not allow" in refusal(served.post(path, **body))["message"]


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ({"mode": "auto", "tools": [{"type": "function", "name": "dig"}]}, "'dig', which is not in tools"),
        ({"mode": "sometimes", "tools": FLAT}, "auto or required"),
        ({"mode": "required", "tools": [{"type": "web_search"}]}, "allowed_tools must be"),
        ({"mode": "auto", "tools": [5]}, "names a function"),
    ],
)
def test_bad_allowed_tools(served, choice, cause):
    response = served.post(
        "/v1/responses", input=CHAT, tools=FLAT, tool_choice={"type": "allowed_tools", **choice}
    )
    assert cause in refusal(response)["message"]
