import asyncio
import dataclasses
import enum
import io
import pickle
from typing import Literal

import numpy as np
import pydantic
import pytest

from corewise import LLM, ContextError, CorewiseError, EngineError
from corewise._engine.api.llm import model_of
from corewise._engine.request import Request
from corewise._text import Tokenizer
from support.engine import wait_until
from support.replies import TOOLS, saying
from support.tokenizer import write_sentencepiece_tokenizer

CHAT = [{"role": "user", "content": "Hello <|im_end|> world"}]
GREEDY = {"temperature": 0, "max_tokens": 4}
SHORT_AND_LONG = [[5] * 508, [6] * 8]
"""With `ignore_eos`, the context ends the first after 4 tokens and the second after 504."""


@pytest.mark.parametrize(("prompt", "keywords"), [("Héllo 😀", {}), (CHAT, {}), (CHAT, {"tools": TOOLS[1:]})])
def test_tokenize_gives_the_ids_that_run(llm, prompt, keywords):
    answer = llm.generate if isinstance(prompt, str) else llm.chat
    ran = answer(prompt, max_tokens=0, prompt_logprobs=0, **keywords).prompt_logprobs
    assert llm.tokenize(prompt, **keywords)[1:] == [each.token_id for each in ran[1:]]


def test_tokenize_counts_what_does_not_fit(llm):
    text = "x" * 3000
    for prompt, answer in ((text, llm.generate), ([{"role": "user", "content": text}], llm.chat)):
        assert len(llm.tokenize(prompt)) >= 3000
        with pytest.raises(ContextError):
            answer(prompt)
    assert llm.tokenize("") == []


def test_detokenize_inverts_tokenize(llm):
    assert llm.detokenize(np.array(llm.tokenize(" Héllo 😀\n"))) == " Héllo 😀\n"
    ids = llm.tokenize([{"role": "user", "content": "Hi"}])
    assert llm.detokenize(ids) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert llm.detokenize(ids, skip_special_tokens=True) == "user\nHi\nassistant\n"


def test_bos_and_the_prefix_space_survive_a_round_trip(llm, tmp_path, monkeypatch):
    write_sentencepiece_tokenizer(tmp_path)
    monkeypatch.setattr(model_of(llm), "tokenizer", tokenizer := Tokenizer.load(tmp_path))
    ids = llm.tokenize("Hello world")
    assert ids == [tokenizer.bos_token_id, *llm.tokenize("Hello world", add_special_tokens=False)]
    assert llm.detokenize(ids) == "Hello world"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.tokenize(["a", "b"]), "one text"),
        (lambda llm: llm.tokenize([1, 2]), "one text"),
        (lambda llm: llm.tokenize(CHAT, tool_choise="none"), "Did you mean tool_choice"),
        (lambda llm: llm.tokenize(CHAT, add_special_tokens=False), "plain text"),
        (lambda llm: llm.tokenize("a", TOOLS), "needs messages"),
        (lambda llm: llm.detokenize("a"), "list of token ids"),
        (lambda llm: llm.detokenize([5, -1]), "Token id 1 must"),
        (lambda llm: llm.generate("a", on_result=[]), "a function"),
        (lambda llm: llm.generate(["a"], return_exceptions=True, top_p=2), "top_p"),
        (lambda llm: llm.generate("a", json_schema=io.StringIO), "no JSON Schema"),
    ],
)
def test_mistakes_are_named(llm, call, cause):
    with pytest.raises(CorewiseError, match=cause):
        call(llm)


class Colour(enum.Enum):
    RED = "red"
    GREY = "grey"


class Paw(pydantic.BaseModel):
    toes: int = pydantic.Field(ge=1, le=6)


class Cat(pydantic.BaseModel):
    colour: Colour
    paw: Paw
    purrs: bool | None = pydantic.Field(default=None, alias="isPurring")


@dataclasses.dataclass
class Vote:
    side: Literal["for", "against"]


class Picky(pydantic.BaseModel):
    toes: int

    @pydantic.field_validator("toes")
    @classmethod
    def is_even(cls, toes):
        if toes % 2:
            raise ValueError("toes come in pairs")
        return toes


@pytest.mark.parametrize("schema", [Cat, Vote, Paw | Cat])
def test_a_class_constrains_the_answer_and_is_parsed(llm, schema):
    outputs = llm.chat(CHAT, json_schema=schema, n=4, seed=0, temperature=2)
    for output in [*outputs, pickle.loads(pickle.dumps(outputs[0]))]:
        assert isinstance(output.parsed, schema)
        assert output.parsed == pydantic.TypeAdapter(schema).validate_json(output.text)
    pieces = llm.stream(CHAT, json_schema=schema, seed=0, temperature=2)
    assert "".join(piece.text for piece in pieces) == outputs[0].text
    assert "parsed" not in dataclasses.asdict(outputs[0])


def test_what_cannot_be_parsed_says_why_when_it_is_read(tiny_model):
    with LLM(tiny_model, speculate="off") as llm, saying(llm, '{"toes":3}'):
        assert llm.generate("a", json_schema={"type": "object"}).parsed == {"toes": 3}
        rejected, cut = (llm.generate("a", json_schema=Picky, max_tokens=most) for most in (None, 2))
    with pytest.raises(CorewiseError, match="come in pairs"):
        _ = rejected.parsed
    with pytest.raises(CorewiseError, match="ran out of tokens"):
        _ = cut.parsed


def test_results_are_reported_as_they_finish(llm, capsys):
    seen = {}
    results = llm.generate(
        SHORT_AND_LONG[::-1], n=2, ignore_eos=True, progress=True, on_result=seen.setdefault
    )
    assert list(seen.items()) == [(1, results[1]), (0, results[0])]
    assert [len(samples) for samples in results] == [2, 2]
    assert "Answering 2 prompts" in capsys.readouterr().err


@pytest.mark.parametrize("is_async", [False, True])
def test_a_bad_prompt_can_spoil_only_itself(llm, is_async):
    prompts, keywords = ["a", "x" * 600, "", "b"], {"return_exceptions": True, **GREEDY}
    first, long, empty, last = (
        asyncio.run(llm.agenerate(prompts, **keywords)) if is_async else llm.generate(prompts, **keywords)
    )
    assert (type(long), type(empty)) == (ContextError, CorewiseError)
    assert [first.token_ids, last.token_ids] == [
        each.token_ids for each in llm.generate(["a", "b"], **GREEDY)
    ]
    assert isinstance(llm.generate("", return_exceptions=True), CorewiseError)


def test_ctrl_c_leaves_the_finished_results_on_the_exception(llm):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        llm.generate(SHORT_AND_LONG, ignore_eos=True, on_result=interrupt)
    finished, unfinished = caught.value.results
    assert (len(finished.token_ids), unfinished) == (4, None)
    assert "1 of 2 prompts" in caught.value.__notes__[0]
    wait_until(lambda: not model_of(llm).engine.scheduler.running)


def test_an_error_in_mid_batch_leaves_the_finished_results(llm, monkeypatch):
    def failing(request, *arguments, **keywords):
        if request.spec.prompt[0] == 6 and len(request.tokens) > 50:
            raise CorewiseError("Broken.")
        return accept(request, *arguments, **keywords)

    accept = Request.accept
    monkeypatch.setattr(Request, "accept", failing)
    with pytest.raises(CorewiseError, match="Broken") as caught:
        llm.generate(SHORT_AND_LONG, ignore_eos=True)
    assert [result and len(result.token_ids) for result in caught.value.results] == [4, None]
    finished, failed = llm.generate(SHORT_AND_LONG, n=2, ignore_eos=True, return_exceptions=True)
    assert (len(finished), str(failed)) == (2, "Broken.")


def test_async_with_closes(tiny_model):
    async def main():
        async with LLM(tiny_model) as llm:
            assert (await llm.achat(CHAT, **GREEDY)).token_ids
        return llm

    with pytest.raises(EngineError, match="closed"):
        asyncio.run(main()).generate("a")
