import pytest

from corewise import CorewiseError
from corewise._cli.run.chat import ChatRepl
from corewise._engine.api.conversation import ChatTurn, Conversation
from corewise._engine.api.llm import model_of


def characters(messages, limit):
    return sum(len(message["content"]) for message in messages)


@pytest.mark.parametrize(
    ("max_tokens", "turn_sizes", "dropped"),
    [
        (None, [], 0),
        (None, [100, 100, 80], 0),  # with the system message and the question, exactly three quarters
        (None, [100, 100, 81], 1),
        (None, [50, 50, 100, 81], 2),  # one would do, but would leave no slack
        (None, [100, 280], 1),  # the newest needs no slack
        (None, [100, 281], 2),
        (20, [100, 100, 160], 0),
        (10_000, [100, 80], 0),
        (10_000, [100, 81], 1),
    ],
)
def test_which_turns_make_way(max_tokens, turn_sizes, dropped):
    conversation = Conversation(characters, 400, max_tokens, "s" * 10)
    conversation.turns = [ChatTurn("q", "a" * (size - 1)) for size in turn_sizes]
    assert conversation.turns_to_drop("q" * 10) == dropped


@pytest.fixture
def chat(llm):
    return ChatRepl(llm, {"temperature": 0, "max_tokens": 8, "regex": "[a-z]{4}"}, "Be brief")


def test_a_turn_sees_the_history_and_reuses_its_kv(chat, llm, capsys):
    chat.handle("Tell me of the first thing")
    (first,) = chat.conversation.turns
    assert capsys.readouterr().out == first.answer
    chat.handle("And then?")
    out, err = capsys.readouterr()
    contents = ["Be brief", "Tell me of the first thing", first.answer, "And then?"]
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
    expected = llm.chat(messages, temperature=0, max_tokens=8, regex="[a-z]{4}")
    assert out == expected.text
    assert f"[{expected.stats.prompt_tokens} prompt tokens (" in err
    assert (
        int(err.split("(")[1].split()[0])
        > len(model_of(llm).prompts.chat(messages[:2], None, 512).tokens) - 2
    )


def test_a_full_context_drops_turns_but_not_the_system_message(chat, capsys):
    for letter in "wxyz":
        chat.handle(letter * 120)
    assert capsys.readouterr().err.count("dropping the oldest 2 turns") == 1
    assert [turn.question[0] for turn in chat.conversation.turns] == ["y", "z"]
    assert chat.conversation.messages("next")[0] == {"role": "system", "content": "Be brief"}


@pytest.mark.parametrize("text", ["x" * 600, "x" * 100_000, "/system " + "x" * 600], ids=len)
def test_a_message_that_cannot_fit_loses_nothing(chat, text):
    chat.handle("Hello")
    before = chat.conversation.messages("next")
    with pytest.raises(CorewiseError, match="context holds 512"):
        chat.handle(text)
    assert chat.conversation.messages("next") == before


def test_commands(chat):
    for text in ("one", "", "/usr/bin is a path", "three", "/undo", "/system Be long"):
        chat.handle(text)
    assert [turn.question for turn in chat.conversation.turns] == ["one", "/usr/bin is a path"]
    with pytest.raises(CorewiseError, match="/help"):
        chat.handle("/clear the table")
    chat.handle("/clear")
    assert [message["content"] for message in chat.conversation.messages("next")] == ["Be long", "next"]
    with pytest.raises(EOFError):
        chat.handle("/exit")
