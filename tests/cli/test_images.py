import pytest

from corewise import LLM, CorewiseError
from corewise._cli.run.chat import ChatRepl
from support.vision import EXACT, picture, user, write_vision_model

FLAGS = ("--weights", "fp32", "--kv", "fp32", "--max-context", 320, "--max-tokens", 5, "--temperature", 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_vision_model(tmp_path_factory.mktemp("vision"), "smolvlm")
    for seed in range(2):
        (folder / f"my cat {seed}.png").write_bytes(picture(seed))
    return folder


def test_pictures_come_before_the_prompt(corewise, folder):
    images = [each for seed in range(2) for each in ("--image", folder / f"my cat {seed}.png")]
    result = corewise("run", folder, "Which?", *images, *FLAGS, "--json").json
    with LLM(folder, **EXACT) as llm:
        assert (
            result["text"]
            == llm.chat([user(picture(0), picture(1), "Which?")], max_tokens=5, temperature=0).text
        )


def test_mistakes_are_refused_before_any_load(corewise, folder, tiny_model, monkeypatch):
    monkeypatch.setattr("corewise._engine.api.model.start_in_process", pytest.fail)
    cat = ("--image", folder / "my cat 0.png")
    assert "takes no images" in corewise("run", tiny_model, "Hi", *cat).refusal
    assert "--raw" in corewise("run", folder, "Hi", *cat, "--raw").refusal
    assert (
        "config.json is damaged" in corewise("run", folder, "Hi", "--image", folder / "config.json").refusal
    )
    assert "at least 16" in corewise("run", folder, "Hi", *cat, "--max-image-tokens", 3).refusal


def test_a_chat_keeps_a_picture_with_the_question_that_follows_it(folder, llm):
    dropped = f"/image '{folder / 'my cat 0.png'}' "
    with LLM(folder, **EXACT) as seeing:
        chat = ChatRepl(seeing, {"max_tokens": 2}, None)
        for line in (dropped, "What is it?", "And?"):
            chat.handle(line)
    questions = [turn.question for turn in chat.conversation.turns]
    assert questions == [user(picture(0), "What is it?")["content"], "And?"]
    blind = ChatRepl(llm, {"max_tokens": 2}, None)
    with pytest.raises(CorewiseError, match="takes no images"):
        blind.handle(dropped)
    assert not blind.images
