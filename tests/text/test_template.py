import json
from types import MappingProxyType

import pytest

from corewise import CorewiseError
from corewise._text import ChatTemplate
from support.tokenizer import CHATML, write_sentencepiece_tokenizer, write_tokenizer


def chat(*roles):
    return [{"role": role, "content": f"{role} {index}"} for index, role in enumerate(roles)]


def template(source):
    return ChatTemplate({"default": source}, {}, "The template")


HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b>&'"}}]
CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}],
}


def test_the_models_own_template(tmp_path):
    write_tokenizer(tmp_path)
    own = ChatTemplate.load(tmp_path)
    assert own.render(HELLO) == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert own.stop == ()


def test_where_a_template_comes_from(tmp_path):
    write_tokenizer(tmp_path, chat_template=None)
    assert ChatTemplate.load(tmp_path) is None
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token + messages[0].content + eos_token }}\n")
    assert ChatTemplate.load(tmp_path).render(HELLO) == "<|im_start|>Hello<|im_end|>"
    (tmp_path / "mine").write_text("Q:\r\n{{ messages[0].content }}", encoding="utf-16")
    for override in (tmp_path / "mine", str(tmp_path / "mine")):
        assert ChatTemplate.load(tmp_path, override).render(HELLO) == "Q:\nHello"


def test_named_templates(tmp_path):
    sources = {
        "default": "{{ messages[0].content }}",
        "tool_use": "{{ messages[0].content }} {{ tools | tojson }}",
    }
    write_tokenizer(tmp_path, chat_template=[{"name": k, "template": v} for k, v in sources.items()])
    named = ChatTemplate.load(tmp_path)
    assert named.render(HELLO) == named.render(HELLO, tools=[]) == "Hello"
    assert named.render(HELLO, tools=TOOLS) == "Hello " + json.dumps(TOOLS, ensure_ascii=False)


def test_templates_that_cannot_be_loaded(tmp_path):
    write_tokenizer(tmp_path, chat_template=7)
    (tmp_path / "broken").write_text("fine\n{% for %}")
    for override, message in [
        (None, "must be a string or a list"),
        ("alpaca", "no template 'alpaca'. Use instruction, story or the path"),
        (tmp_path, "no template"),
        (tmp_path / "broken", "error on line 2"),
    ]:
        with pytest.raises(CorewiseError, match=message):
            ChatTemplate.load(tmp_path, override)


def test_the_instruction_template(tmp_path):
    instruction = ChatTemplate.load(tmp_path, "instruction")
    assert instruction.render(chat("system", "user", "assistant", "user")) == (
        "system 0\n\n### Instruction:\nuser 1\n\n### Response:\nassistant 2\n\n"
        "### Instruction:\nuser 3\n\n### Response:\n"
    )
    assert instruction.render(HELLO).endswith("out.\n\n### Instruction:\nHello\n\n### Response:\n")
    assert "\n### Instruction" in instruction.stop


def test_the_story_template(tmp_path):
    story = ChatTemplate.load(tmp_path, "story")
    assert story.render(HELLO) == "Hello"
    assert (
        story.render(chat("system", "user", "assistant", "user")) == "system 0\n\nuser 1assistant 2\n\nuser 3"
    )
    assert story.render(chat("user", "system", "user")) == "user 0\n\nsystem 1\n\nuser 2"


@pytest.mark.parametrize("source", ["{{ messages[0].content }}", "{{ bos_token + messages[0].content }}"])
@pytest.mark.parametrize("override", [None, "story"])
def test_there_is_one_bos_where_the_model_wants_one(tmp_path, sentencepiece, source, override):
    write_sentencepiece_tokenizer(tmp_path, chat_template=source)
    ids = ChatTemplate.load(tmp_path, override).encode(sentencepiece, HELLO)
    assert list(map(sentencepiece.token_bytes, ids)) == [b"<s>", b" Hello"]


def test_there_is_no_bos_where_the_model_only_names_one(tmp_path, byte_level):
    write_tokenizer(tmp_path)
    ids = ChatTemplate.load(tmp_path, "story").encode(byte_level, HELLO)
    assert list(map(byte_level.token_bytes, ids)) == [b"Hello"]


def test_a_hopeless_chat_is_refused_for_its_length(byte_level):
    with pytest.raises(CorewiseError, match="the context holds 100"):
        template(CHATML).encode(byte_level, [{"role": "user", "content": "x" * 5_000_000}], limit=100)


def test_messages_reach_the_template_in_one_form():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = (MappingProxyType({"role": "developer", "content": parts, "name": None}), CALL)
    shown = template("{{ messages | tojson if messages[1].tool_calls }}").render(messages)
    assert json.loads(shown) == [
        {"role": "system", "content": "a\nb"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}],
        },
    ]
    assert CALL["tool_calls"][0]["function"]["arguments"] == '{"x": 1}'


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hello", "must be a list"),
        ([], "is empty"),
        (["Hello"], r"messages\[0\] must be an object"),
        ([{"content": "a"}], "has the role None"),
        ([*HELLO, {"role": "usr", "content": "a"}], r"messages\[1\] has the role 'usr'"),
        ([{"role": "user", "content": None}], "content must be .* but is missing"),
        ([{"role": "user", "content": 3}], "but is int"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], r"content\[0\] is not a text part"),
        ([{"role": "user", "content": "a", "name": object()}], "only JSON values"),
        ([CALL | {"role": "user"}], "only the assistant"),
        ([CALL | {"tool_calls": "f"}], "must be a list of objects"),
        ([CALL | {"tool_calls": [{"function": {}}]}], "must name the function"),
    ],
)
def test_bad_messages(messages, message):
    with pytest.raises(CorewiseError, match=message):
        template(CHATML).render(messages)


def test_nothing_is_left_out_silently(tmp_path):
    with pytest.raises(CorewiseError, match="does not support tools"):
        template(CHATML + "I have no tools. {# tools #}").render(HELLO, tools=TOOLS)
    with pytest.raises(CorewiseError, match="tools must be a list"):
        template("{{ tools }}").render(HELLO, tools=TOOLS[0])
    with pytest.raises(CorewiseError, match="cannot show tool_calls"):
        template(CHATML).render([*HELLO, CALL])
    for name in ("instruction", "story"):
        assert "<tool_response>" in ChatTemplate.load(tmp_path, name).render(chat("user", "tool"))
