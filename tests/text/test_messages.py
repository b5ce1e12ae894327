"""Every message, text part, call and piece of reasoning reaches the prompt."""

import pytest

from corewise import CorewiseError
from corewise._text import ChatTemplate
from corewise._text.sandbox import SandboxedTemplate

EACH = "{{ m.role }}: {{ m.content }};"
# As the R1 distills' templates do.
LAST_SYSTEM = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list | last).content }};"
    "{% for m in messages if m.role != 'system' %}" + EACH + "{% endfor %}"
)
FIRST_SYSTEM = (
    "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}" + EACH + "{% endfor %}"
)
CALLS = [{"function": {"name": name, "arguments": {}}} for name in "fg"]


def render(source, messages):
    return ChatTemplate({"default": source}, {}, "The template").render(messages)


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(": "), strict=True)) for turn in turns]


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("first", ["Be kind", "Be brief", "brief", "Hello", "user"])
def test_system_messages_are_joined_where_only_one_is_kept(role, first):
    messages = chat(f"system: {first}", f"{role}: Be brief", "user: Hello")
    assert render(LAST_SYSTEM, messages) == f"{first}\n\nBe brief;user: Hello;"
    assert render(FIRST_SYSTEM, messages) == f"system: {first}\n\nBe brief;user: Hello;"


def test_a_late_system_message_becomes_the_users_only_if_it_would_be_lost():
    messages = chat("user: a", "system: b", "user: c")
    assert render(FIRST_SYSTEM, messages) == "user: a;user: b;user: c;"
    assert render("{% for m in messages %}" + EACH + "{% endfor %}", messages) == "user: a;system: b;user: c;"


def test_system_messages_join_the_first_question_where_none_is_kept():
    source = "{% for m in messages if m.role == 'user' %}{{ m.content | upper }};{% endfor %}"
    assert render(source, chat("system: a", "developer: b", "user: c", "user: d")) == "A\n\nB\n\nC;D;"
    assert render(source, chat("system: a")) == "A;"


@pytest.mark.parametrize(
    ("loop", "shown", "turns", "lost"),
    [
        (
            "messages[-1:]",
            "m.content",
            ["user: a", "assistant: b", "user: a b"],
            r"\[0\], whose role is user",
        ),
        (
            "messages | unique(attribute='content')",
            "m.content",
            ["user: a", "assistant: b", "user: a"],
            r"\[2\], whose role is user",
        ),
        (
            "messages if m.role == 'user'",
            "m.content",
            ["user: a", "assistant: a"],
            r"\[1\], whose role is assi",
        ),
        ("messages", "m.content.split('#')[0]", ["user: a", "user: a#b", "user: a#b"], r"\[1\]"),
        ("messages", "m.content.split('#')[-1]", ["user: a#b", "user: c"], r"\[0\]"),
    ],
)
def test_any_other_loss_is_an_error(loop, shown, turns, lost):
    with pytest.raises(CorewiseError, match=f"would leave out messages{lost}"):
        render(f"{{% for m in {loop} %}}{{{{ {shown} }}}}{{% endfor %}}", chat(*turns))


def test_a_lost_call_is_an_error():
    source = "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0] if m.tool_calls }}{% endfor %}"
    with pytest.raises(CorewiseError, match=r"leave out a call of messages\[1\]"):
        render(source, [*chat("user: f g"), {"role": "assistant", "tool_calls": CALLS}])


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %}", "a;b;(f)(g);c;(f)(g);"),
        ("[TOOL_CALLS]{{ m.tool_calls | join(attribute='function.name') }}", "a;b@fg;c;@fg;"),
        ("{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}{% endfor %}", "a;b@f@g;c;@f@g;"),
    ],
    ids=["llama", "mistral list", "mistral args"],
)
def test_text_beside_calls_is_kept(calls, expected):
    either = "{% if m.tool_calls %}" + calls + "{% else %}{{ m.content }}{% endif %}"
    messages = chat("user: a", "assistant: b", "tool: c", "assistant: ")
    messages[1]["tool_calls"] = messages[3]["tool_calls"] = CALLS
    prompt = render("{% for m in messages %}" + either + ";{% endfor %}", messages)
    assert prompt == expected.replace("@", "[TOOL_CALLS]")


def test_the_number_of_renderings_does_not_grow_with_the_chat(monkeypatch):
    renderings, original = [], SandboxedTemplate.render
    monkeypatch.setattr(SandboxedTemplate, "render", lambda *args: renderings.append(1) or original(*args))
    prompt = render(LAST_SYSTEM, chat(*["system: a", "user: a"] * 300))
    assert prompt == "a;" + "user: a;" * 599
    assert len(renderings) == 4


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_are_not_glued(role):
    parts = [{"type": "text", "text": text} for text in ("Add 12", "", "34 is the other")]
    assert (
        render("{{ messages[0].content }}", [{"role": role, "content": parts}]) == "Add 12\n34 is the other"
    )


@pytest.mark.parametrize(("content", "expected"), [(None, "No."), ("", "No."), ("Well.", "Well.\nNo.")])
def test_a_refusal_is_kept_beside_any_content(content, expected):
    message = {"role": "assistant", "content": content, "refusal": "No."}
    assert render("{{ messages[0].content }}", [message]) == expected


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("read", ["m.reasoning_content", "m['reasoning']", "m.get('thinking')", "m.thought"])
def test_reasoning_arrives_under_the_name_that_the_template_reads(given, read):
    source = "{% for m in messages %}" + f"{{{{ {read} or '' }}}}:{{{{ m.content }}}};" + "{% endfor %}"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "c", given: "b"}]
    assert render(source, messages) == ":a;b:c;"


def test_reasoning_arrives_as_a_part_where_the_template_reads_that():
    source = (
        "{% for part in messages[0].content %}"
        "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}"
    )
    assert render(source, [{"role": "assistant", "content": "b", "reasoning": "a"}]) == "[THINK]a[/THINK]b"


def test_a_template_may_remove_earlier_reasoning():
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] }};{% endfor %}"
    assert render(source, chat("assistant: <think>a</think>b", "assistant: c</think>")) == "b;;"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "user", "content": "What is </think> for?"}, "What is </think> for?"),
        ({"role": "assistant", "content": "<think>a</think>Write </think> last"}, "Write </think> last"),
        ({"role": "assistant", "content": "Write </think> last", "reasoning": "a"}, "Write </think> last"),
    ],
)
def test_text_before_a_tag_that_ends_no_reasoning_is_kept(message, expected):
    assert render("{{ messages[0].content.split('</think>')[-1] }}", [message]) == expected


def test_a_function_may_have_a_field_named_function():
    calls = [{"function": {"name": "f", "function": 1}}]
    source = "{% for m in messages %}{{ m.tool_calls[0].function.name }}{% endfor %}"
    assert render(source, [{"role": "assistant", "tool_calls": calls}]) == "f"
