"""What the server does not know or cannot follow changes nothing, and the client and the log are told."""

import pytest

from corewise._server.http.ignored import HEADER, MAX_HEADER_BYTES, LoggedFields
from support.engine import wait_until
from support.server import refusal

CHAT = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "wait", "description": "Waits."}
MARKED = {"cache_control": {"type": "ephemeral"}}


def ignored(response):
    assert response.status_code == 200, response.text
    return set(filter(None, response.headers.get(HEADER, "").split(", ")))


def logged(served, path, **body):
    """A request's response, and its line in the log."""
    served.http.get("/health")  # on the same connection, so earlier requests have been logged
    count, response = len(served.log), served.post(path, **body)
    wait_until(lambda: len(served.log) > count)
    return response, served.log[-1]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"typical_p": 1, "unknown": None, "logit_bias": {}}, set()),
        (
            {"num_keep": 24, "keep_alive": "5m", "cache_prompt": True},
            {"num_keep", "keep_alive", "cache_prompt"},
        ),
        ({"stream_options": {"continuous_usage_stats": True}}, {"stream_options.continuous_usage_stats"}),
        ({"verbosity": "low", "reasoning_effort": "high"}, {"verbosity", "reasoning_effort"}),
        ({"chat_template_kwargs": {"tone": "dry"}}, {"chat_template_kwargs.tone"}),
        ({"a": 1, "": 1}, {"a", '""'}),
        ({"think": True}, {"chat_template_kwargs.enable_thinking"}),
        ({"tools": [{"type": "web_search", "depth": 1}]}, {"tools[web_search]"}),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": "Hello", **MARKED}], "sent": 5}
                ]
            },
            {"messages[].content[].cache_control", "messages[].sent"},
        ),
        ({"a\r\nb: é, \ud800": 1}, {"a%0D%0Ab%3A%20%C3%A9%2C%20%3F"}),
    ],
)
def test_an_ignored_field_is_named_and_changes_nothing(served, llm, fields, names):
    request = {"messages": CHAT, "seed": 1, "max_tokens": 5} | fields
    response = served.post("/v1/chat/completions", **request)
    assert ignored(response) == names == ignored(served.post("/v1/chat/completions", stream=True, **request))
    assert response.json()["choices"][0]["message"]["content"] == llm.chat(CHAT, seed=1, max_tokens=5).text


def test_unknown_fields_of_tools_stay_out_of_the_prompt(served):
    marked = {"type": "function", "function": FUNCTION | {"defer_loading": True}, **MARKED}
    plain, response = (
        served.post("/tokenize", messages=CHAT, tools=[tool], think="low") for tool in (FUNCTION, marked)
    )
    assert response.json() == plain.json()
    assert ignored(response) == {
        "tools[].function.defer_loading",
        "tools[].cache_control",
        "reasoning_effort",
    }


def test_a_response_passes_over_what_only_openai_has(served):
    fields = {"truncation": "auto", "reasoning": {"summary": "concise"}, "text": {"verbosity": "low"}}
    given = [{"type": "web_search_call", "id": "ws_1"}, CHAT[0] | {"phase": "commentary"}]
    assert ignored(served.post("/v1/responses", input=given, max_output_tokens=1, **fields)) == {
        "truncation", "reasoning.summary", "text.verbosity", "input[web_search_call]", "input[].phase",
    }  # fmt: skip


def test_a_name_is_logged_once_and_its_value_never(served):
    request = {"prompt": "Hi", "max_tokens": 1, "first_seen": "secret"}
    (_, first), (response, second) = (logged(served, "/v1/completions", **request) for _ in range(2))
    assert ("ignored=first_seen" in first, "secret" in first, "ignored" in second) == (True, False, False)
    assert ignored(response) == {"first_seen"}


def test_any_number_of_names_takes_bounded_room(served):
    fields = {f"{number}{'é' * 500}": 1 for number in range(1000)}
    response, line = logged(served, "/v1/completions", prompt="Hi", max_tokens=1, **fields)
    assert "..." in ignored(response)
    assert len(response.headers[HEADER]) < MAX_HEADER_BYTES + 10 > len(line) - 300

    names = LoggedFields()
    assert (len(names.new(map(str, range(5000)))), names.new(["0", "4999"])) == (5000, ["0"])


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/chat/completions", {"messages": CHAT, "mirostat": 2}, "does not have Mirostat"),
        ("/v1/chat/completions", {"messages": [{"role": "secret", "content": "secret"}]}, "has the role"),
        ("/v1/chat/completions", {"messages": CHAT, "stop": {"secret": 1}}, "stop must be a string"),
        ("/v1/responses", {"input": [{"text": "secret"}]}, "input[0] must be a message"),
        ("/v1/completions", {"prompt": ["secret", ""]}, "Item 1 of the batch: The prompt is empty"),
        ("/v1/completions", {"prompt": "secret " * 200}, "context length"),
    ],
)
def test_the_log_has_the_cause_of_a_refusal_and_no_prompt(served, path, fields, cause):
    response, line = logged(served, path, **fields)
    assert cause in refusal(response)["message"]
    assert (cause in line, "secret" in line) == (True, False), line


def test_the_log_has_the_cause_of_a_failed_stream(served):
    request = {"prompt": "Hi", "choice": ["a"], "logit_bias": [[3 + ord("a"), False]], "stream": True}
    _, line = logged(served, "/v1/completions", **request)
    assert ("status=400" in line, "rule out every token" in line) == (True, True)
