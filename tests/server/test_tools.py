"""Tool calls and reasoning through the official client, in chats and in responses."""

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from support.replies import FUNCTIONS, REPLY, THOUGHT, TOOLS, saying, tokens_of
from support.server import MODEL, events, refusal

CHAT = [{"role": "user", "content": "Paint it"}]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
CALLS = [("paint", '{"colour": "red"}'), ("wait", "{}")]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def llm(thinking_llm):
    return thinking_llm


@pytest.fixture
def served(thinking_server):
    return thinking_server


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


def inside_the_first_call(llm):
    return len(tokens_of(llm, REPLY[: REPLY.index('"red"') + 1]))


@pytest.mark.parametrize(
    ("fields", "reasoned"),
    [
        ({"reasoning_budget": 2}, 2),
        ({"thinking_token_budget": 3, "thinking_budget_tokens": 3}, 3),
        ({"reasoning": {"max_tokens": 1}}, 1),
        ({"reasoning": {"effort": "none"}}, 0),
        ({"reasoning_budget_tokens": -1}, 20),
    ],
)
def test_a_budget_under_any_of_its_names(client, llm, fields, reasoned):
    with saying(llm, "<think>", *"x" * reasoned, "\n</think>", "Hi"):
        answer = client.chat.completions.create(model=MODEL, messages=CHAT, extra_body=fields)
    message = answer.choices[0].message
    assert (getattr(message, "reasoning_content", ""), message.content) == ("x" * reasoned, "Hi")
    if reasoned < 20:
        overrun = saying(llm, "<think>", *"x" * (reasoned + 1))
        with overrun, pytest.raises(openai.BadRequestError, match="does not allow"):
            client.chat.completions.create(model=MODEL, messages=CHAT, extra_body=fields)


def test_a_chat_calls_tools_and_takes_their_results(served, client, llm):
    with saying(llm, REPLY):
        answer = client.chat.completions.create(model=MODEL, messages=CHAT, tools=TOOLS)
    ChatCompletion.model_validate(answer.to_dict())
    message = answer.choices[0].message
    assert (message.reasoning_content, message.content, calls_of(message)) == ("A wall.", "I will.", CALLS)
    assert answer.choices[0].finish_reason == "tool_calls"
    assert answer.usage.completion_tokens_details.reasoning_tokens == len(tokens_of(llm, THOUGHT))

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in message.tool_calls]
    with saying(llm, "Painted."):
        answer = client.chat.completions.create(model=MODEL, messages=[*CHAT, message, *results], tools=TOOLS)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Painted.", "stop")


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
def test_a_replayed_call_reaches_the_prompt_as_an_object(served, content):
    call = {"id": "a", "type": "function", "function": {"name": "paint", "arguments": '{"colour":"red"}'}}
    result = {"role": "tool", "tool_call_id": "a", "content": "Done"}
    messages = [*CHAT, {"role": "assistant", "tool_calls": [call], **content}, result]
    tokens = served.post("/tokenize", messages=messages, tools=TOOLS).json()["tokens"]
    assert '"arguments": {"colour": "red"}' in served.post("/detokenize", tokens=tokens).json()["prompt"]


@pytest.mark.parametrize("is_cut", [False, True])
def test_streamed_calls_add_up_to_the_plain_ones(client, llm, is_cut):
    limit = inside_the_first_call(llm) if is_cut else None
    request = {"model": MODEL, "messages": CHAT, "tools": TOOLS, "n": 2, "max_tokens": limit}
    with saying(llm, REPLY):
        plain = client.chat.completions.create(**request)
        with client.chat.completions.stream(
            **request | {"tools": openai.omit}, extra_body={"tools": TOOLS}
        ) as stream:
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            streamed = stream.current_completion_snapshot
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert len({chunk.id for chunk in chunks}) == 1
    expected = ([("paint", '{"colour": "')], "length") if is_cut else (CALLS, "tool_calls")
    for choice in (*plain.choices, *streamed.choices):
        assert (calls_of(choice.message), choice.finish_reason) == expected
        assert (choice.message.reasoning_content, choice.message.content) == ("A wall.", "I will.")
        assert {len(call.id) for call in choice.message.tool_calls} == {9}


def test_the_older_functions(served, client, llm):
    request = {"model": MODEL, "messages": CHAT, "functions": FUNCTIONS, "function_call": {"name": "paint"}}
    with saying(llm, '<tool_call>\n{"name": "paint", "arguments": {"colour": "red"}}\n</tool_call>'):
        plain = client.chat.completions.create(**request)
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
    for choice in (plain.choices[0], streamed.choices[0]):
        call = choice.message.function_call
        assert ((call.name, call.arguments), choice.finish_reason) == (CALLS[0], "function_call")
        assert not choice.message.tool_calls

    older = [plain.choices[0].message.to_dict(), {"role": "function", "name": "paint", "content": "Done"}]
    newer = [{"role": "assistant", "tool_calls": [call.to_dict()]}, {"role": "tool", "content": "Done"}]
    first, second = (served.post("/tokenize", messages=CHAT + each).json() for each in (older, newer))
    assert first["tokens"] == second["tokens"]


class Switch(pydantic.BaseModel):
    on: bool


def test_a_required_call_fits_its_schema_and_has_no_content(client, llm):
    request = {"model": MODEL, "messages": CHAT, "seed": 1, "logit_bias": {str(tokens_of(llm, "h")[0]): -100}}
    tools = [openai.pydantic_function_tool(Switch, name="set")]
    answer = client.chat.completions.parse(
        tools=tools, tool_choice="required", parallel_tool_calls=False, **request
    )
    message = answer.choices[0].message
    assert (message.content, [type(call.function.parsed_arguments) for call in message.tool_calls]) == (
        None,
        [Switch],
    )


def outline(response):
    """Each item's type, status and text."""
    return [
        (
            item.type,
            item.status,
            (item.name, item.arguments) if item.type == "function_call" else item.content[0].text,
        )
        for item in response.output
    ]


def test_a_response_is_the_chat_of_its_input(client, llm):
    expected = llm.chat([{"role": "system", "content": "Be brief"}, *CHAT], temperature=0, max_tokens=9)
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Paint it"}]}]
    for given in ("Paint it", CHAT, parts):
        response = client.responses.create(
            model=MODEL, instructions="Be brief", input=given, temperature=0, max_output_tokens=9
        )
        Response.model_validate(response.to_dict())
        assert (response.output_text, response.status) == (expected.text, "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert (response.usage.input_tokens, response.usage.output_tokens) == (
            expected.stats.prompt_tokens,
            9,
        )


def test_a_response_calls_functions_and_takes_its_own_output_back(client, llm):
    with saying(llm, REPLY):
        response = client.responses.create(model=MODEL, input=CHAT, tools=FLAT_TOOLS)
    Response.model_validate(response.to_dict())
    items = [("reasoning", "A wall."), ("message", "I will."), *(("function_call", call) for call in CALLS)]
    assert outline(response) == [(kind, "completed", text) for kind, text in items]

    calls = response.output[2:]
    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": "Done"} for call in calls]
    as_chat = [
        *CHAT,
        {
            "role": "assistant",
            "content": "I will.",
            "tool_calls": [{"name": n, "arguments": a} for n, a in CALLS],
        },
        *[{"role": "tool", "content": "Done"}] * 2,
    ]
    with saying(llm, "Painted."):
        prompt_tokens = llm.chat(as_chat, TOOLS).stats.prompt_tokens
        response = client.responses.create(
            model=MODEL, input=[*CHAT, *response.output, *outputs], tools=FLAT_TOOLS
        )
    assert (response.output_text, response.status) == ("Painted.", "completed")
    usage = response.usage  # all but the last token comes from the cache only if the prompts are the same
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (
        prompt_tokens,
        prompt_tokens - 1,
    )


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_streamed_response(served, client, llm, is_cut):
    limit = inside_the_first_call(llm) if is_cut else None
    request = {"model": MODEL, "input": CHAT, "tools": FLAT_TOOLS, "max_output_tokens": limit}
    with saying(llm, REPLY):
        plain = client.responses.create(**request)
        stream = [
            EVENT.validate_python(each)
            for each in events(served.post("/v1/responses", stream=True, **request))
        ]
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    assert (stream[0].type, stream[-1].type) == ("response.created", f"response.{plain.status}")
    assert outline(stream[-1].response) == outline(plain)
    assert plain.status == plain.output[-1].status == ("incomplete" if is_cut else "completed")
    for index, item in enumerate(stream[-1].response.output):
        added, *middle, done = (event for event in stream if getattr(event, "output_index", None) == index)
        assert (added.type, added.item.id, done.item) == ("response.output_item.added", item.id, item)
        text = "".join(event.delta for event in middle if event.type.endswith(".delta"))
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_the_clients_helpers_parse_a_response(client, llm):
    with saying(llm, f'{THOUGHT}\n\n{{"on": true}}'):
        assert client.responses.parse(model=MODEL, input="Hi", text_format=Switch).output_parsed == Switch(
            on=True
        )
        with client.responses.stream(model=MODEL, input="Hi", text_format=Switch) as stream:
            assert stream.get_final_response().output_parsed == Switch(on=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "is not stored here"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"reasoning": {"max_tokens": 1}, "thinking_budget": 2}, "differ"),
        ({"reasoning_budget": -2}, "reasoning_budget must be"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "differ"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "built-in tool"),
        ({"tools": [{"type": "namespace", "name": "n"}]}, "A namespace in tools"),
        ({"tools": {"type": "function"}}, "tools must be"),
        ({"input": None}, "input must be"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        ({"tools": [{"type": "function", "name": "f", "weight": float("nan")}]}, "NaN"),
        ({"input": []}, "input must be"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
def test_what_a_response_cannot_honour_is_refused(served, fields, cause):
    assert cause in refusal(served.post("/v1/responses", **{"input": "Hi"} | fields))["message"]
