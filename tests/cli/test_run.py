import codecs
import functools
import inspect
import json
import logging
import socket
import sys
from contextlib import nullcontext
from dataclasses import fields

import pytest

from corewise import LLM, __version__
from corewise._cli.flags import ModelFlags, SamplingFlags
from corewise._cli.run import once as run_command
from corewise._engine.api.model import LoadedModel
from corewise._engine.request_options import Keywords
from corewise._files import json_line
from support.models import write_model
from support.replies import THOUGHT, TOOLS, saying, thinker

GREEDY = ("--temperature", 0, "--max-tokens", 12)


def user(text):
    return {"role": "user", "content": text}


def greedy(call, prompt, **keywords):
    return call(prompt, temperature=0, max_tokens=12, **keywords)


def test_every_keyword_of_the_api_is_a_flag():
    assert {field.name for field in fields(ModelFlags)} == set(inspect.signature(LLM).parameters)
    assert {field.name for field in fields(SamplingFlags)} == {"n", "tools", *Keywords.__annotations__}


def test_version_and_help(corewise):
    assert corewise("--version") == (0, f"corewise {__version__}\n", "")
    assert "doctor" in corewise().out
    assert "--max-batch-sequences" in corewise("run", "--help").out


def test_stdout_is_exactly_the_answer(run, llm):
    expected = greedy(llm.chat, [{"role": "system", "content": "[red]Be brief"}, user("Hello")])
    status, out, err = run("Hello", "--system", "[red]Be brief", *GREEDY)
    assert (status, out) == (0, expected.text)
    assert f"{expected.stats.prompt_tokens} prompt tokens, 12 new" in err
    assert "cut short: it reached --max-tokens" in err


def test_only_an_answer_that_was_cut_says_so(run):
    assert "context of 512 tokens is full" in run("x" * 505, "--raw", "--ignore-eos").err
    assert "cut short" not in run("Hello", "--choice", "yes").err


def test_json_has_what_the_api_gives_for_the_same_keywords(run, llm):
    keywords = {"max_tokens": 9, "temperature": 1.5, "top_p": 0.95, "top_k": 0, "min_p": 0.01, "seed": -4}
    keywords |= {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": -0.5}
    keywords |= {"logprobs": 2, "prompt_logprobs": 0}
    expected = llm.generate("Hello world", logit_bias={70: 3, 71: 2.5, 72: float("-inf")}, **keywords)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]
    flags += ["--logit-bias", '{"70": 3, "71": 2.5}', "--logit-bias", "72=-inf"]
    record = run("Hello world", "--raw", "--json", *flags).json
    assert (record["text"], record["token_ids"]) == (expected.text, expected.token_ids)
    assert (record["finish_reason"], record["stats"]["generated_tokens"]) == ("length", 9)
    assert record["logprobs"][3]["top"] == {str(token): p for token, p in expected.logprobs[3].top.items()}
    assert record["prompt_logprobs"][0] is None
    assert record["prompt_logprobs"][1]["logprob"] == expected.prompt_logprobs[1].logprob


def test_model_flags_reach_the_model(run, monkeypatch):
    seen = {}

    @functools.wraps(LoadedModel.__init__)
    def init(self, config, source):
        seen.update(config.as_dict(), source=source)
        init.__wrapped__(self, config, source=source)

    monkeypatch.setattr(LoadedModel, "__init__", init)
    flags = ("--speculate", 3, "--no-prefix-cache", "--kv-memory", "8MB", "--template", "story")
    record = run("Hello", "--json", *GREEDY, *flags).json
    assert list(record) == ["text", "token_ids", "finish_reason", "stats"]
    assert record["stats"]["prompt_tokens"] == 1
    assert (
        seen.items() >= {"speculate": 3, "prefix_cache": False, "kv_memory": 8e6, "template": "story"}.items()
    )
    assert seen["source"], "the dry run's model is not opened again"


def test_several_samples(run, llm):
    texts = [output.text for output in llm.chat([user("Hi")], n=3, seed=1, max_tokens=5)]
    flags = ("Hi", "--n", 3, "--seed", 1, "--max-tokens", 5)
    assert [output["text"] for output in run(*flags, "--json").json["outputs"]] == texts
    assert run(*flags).out == "\n\n".join(texts) + "\n"


def test_constraints_and_stops(run, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"const": 17}\r\n', encoding="utf-16")
    assert run("Hi", "--json-schema", schema).out == "17"
    assert run("Hi", "--json-schema", ' {"enum": [true]}').out == "true"
    assert run("Hi", "--choice", "yes", "--choice", "no").out in ("yes", "no")
    assert run("Hi", "--regex", "abcdef", "--stop", "zz", "--stop", "de").out == "abc"


@pytest.mark.parametrize(
    ("stdin", "prompt", "content"),
    [
        (b"Add 12\r\n", "34 is the other", "Add 12\n\n34 is the other"),
        (b"Add 12", "34 is the other", "Add 12\n\n34 is the other"),
        (b"Notes\n", "", "Notes"),
        (b" \n", "Hi", "Hi"),
    ],
)
def test_stdin_comes_before_the_prompt(run, llm, stdin, prompt, content):
    record = run(prompt, "--json", "--prompt-logprobs", 0, *GREEDY, stdin=stdin).json
    expected = greedy(llm.chat, [user(content)], prompt_logprobs=0)
    assert [p["logprob"] for p in record["prompt_logprobs"][1:]] == [
        p.logprob for p in expected.prompt_logprobs[1:]
    ]


def test_the_idle_pipe_of_a_launcher_is_not_waited_for(monkeypatch, capsys):
    monkeypatch.setattr(run_command, "joined_size", lambda: 2)
    monkeypatch.setattr(run_command, "_QUIET_WAIT_S", 0)
    ours, launchers = socket.socketpair()
    with ours, launchers, ours.makefile() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert run_command.with_stdin("Hi") == "Hi"
        assert "not read" in capsys.readouterr().err
        launchers.sendall(b"Notes")
        launchers.close()
        assert run_command.with_stdin("Hi") == "Notes\n\nHi"


@pytest.mark.parametrize(
    "stdin",
    [b"caf\xc3\xa9\nbar", codecs.BOM_UTF8 + b"caf\xc3\xa9\r\nbar\r\n", "café\r\nbar\n".encode("utf-16")],
)
def test_stdin_reads_as_the_argument_does(run, llm, stdin):
    record = run("--raw", "--json", "--prompt-logprobs", 0, *GREEDY, stdin=stdin).json
    expected = greedy(llm.generate, "café\nbar", prompt_logprobs=0)
    assert [p["logprob"] for p in record["prompt_logprobs"][1:]] == [
        p.logprob for p in expected.prompt_logprobs[1:]
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "empty"),
        ([" \n"], "empty"),
        ([], "empty"),
        (["a\udcff"], "not valid Unicode"),
        (["x" * 600], "context holds 512"),
        (["x" * 100_000, "--raw"], "context holds 512"),
        (["Hi", "--raw", "--system", "x"], "--system"),
        (["Hi", "--raw", "--template", "story"], "--template"),
        (["Hi", "--template", "stroy"], "no template 'stroy'"),
        (["Hi", "--speculate", "fast"], "auto, off or a depth"),
        (["Hi", "--weights", "int7"], "int7"),
        (["Hi", "--threads", 0], "threads"),
        (["Hi", "--temperature", -1], "temperature"),
        (["Hi", "--top-p", "nan"], "top_p"),
        (["Hi", "--n", 0], "n must be"),
        (["Hi", "--stop", ""], "stop"),
        (["Hi", "--logprobs", 1], "--json"),
        (["Hi", "--logit-bias", "5"], "ID=VALUE"),
        (["Hi", "--logit-bias", "320=1"], "0 to 319"),
        (["Hi", "--regex", "("], "regex"),
        (["Hi", "--regex", "a", "--choice", "b"], "only one"),
        (["Hi", "--json-schema", "missing.json"], "missing.json"),
        (["Hi", "--json-schema", "{"], "not valid JSON"),
        (["Hi", "--input", "a", "--output", "b"], "not both"),
        (["--output", "a"], "needs --input"),
        (["Hi", "--top-k", "many"], "--top-k"),
        (["Hi", "--tempo", 1], "--tempo"),
        (["Hi", "there\nfriend"], "there"),
    ],
)
def test_mistakes_are_one_line_and_come_before_the_load(run, forbid_loading, arguments, cause):
    forbid_loading()
    assert cause in run(*arguments).refusal


def test_other_mistakes(corewise, run, tmp_path, monkeypatch, forbid_loading):
    forbid_loading()
    assert "MODEL" in corewise("run").refusal
    assert "walk" in corewise("walk").refusal
    assert r"[bold]\x1b[2J" in corewise("run", tmp_path / "[bold]\x1b[2J", "Hi").refusal
    assert "no chat template" in corewise("run", write_model(tmp_path, chat_template=None), "Hi").refusal
    assert "not valid UTF-8" in run(stdin=b"caf\xe9").refusal
    monkeypatch.setattr(run_command, "MAX_STDIN_BYTES", 10)
    assert "limit of 10 B" in run(stdin=b"x" * 11).refusal


def test_warnings_go_to_stderr(run, monkeypatch):
    load = ModelFlags.load
    monkeypatch.setattr(
        ModelFlags, "load", lambda *given: logging.getLogger("corewise").warning("Low [b]") or load(*given)
    )
    assert "warning: Low [b]\n" in run("Hi", *GREEDY).err


def test_json_is_strict_and_on_one_line():
    value = {"p": float("-inf"), "text": "é\n\x9b\u2028\ud800"}
    assert json_line(value) == '{"p": null, "text": "é\\n\\u009b\\u2028\\ud800"}\n'


def test_a_profile_goes_to_stderr_or_into_the_json(run, llm):
    status, out, err = run("Hello", "--profile", "--speculate", "off", *GREEDY)
    assert (status, out) == (0, greedy(llm.chat, [user("Hello")]).text)
    assert "matmul 192×64 int5" in err
    assert "Lost at barriers" in err
    assert run("Hello", "--profile", "--json", *GREEDY).json["profile"]["prefill"]["steps"] == 1


def test_tools(corewise, tmp_path):
    model = write_model(tmp_path, max_position_embeddings=2048)
    flags = ("--tools", json.dumps(TOOLS), "--tool-choice", "wait")
    record = corewise("run", model, "Hi", "--json", *flags).json
    (call,) = record["tool_calls"]
    assert (record["finish_reason"], call["name"], json.loads(call["arguments"])) == (
        "tool_calls",
        "wait",
        {},
    )
    assert "Add --json" in corewise("run", model, "Hi", *flags).refusal
    assert "needs messages" in corewise("run", model, "Hi", "--json", "--raw", *flags).refusal
    assert "not in tools" in corewise("run", model, "Hi", "--json", *flags[:3], "rest").refusal


def test_the_templates_variables(run, llm, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("{{ messages[0].content }} {{ reasoning_effort }} {{ tone }}")
    flags = ("--reasoning-effort", "low", "--chat-template-kwargs", '{"tone": "dry"}')
    assert (
        run("Hello", "--template", template, *flags, *GREEDY).out
        == greedy(llm.generate, "Hello low dry").text
    )
    assert "cannot turn reasoning on" in run("Hello", *flags).refusal
    assert "needs messages" in run("Hello", "--raw", *flags).refusal
    assert "--chat-template-kwargs is not JSON" in run("Hello", flags[2], "{tone}").refusal


def test_reasoning_goes_to_stderr(corewise, tmp_path, monkeypatch):
    with thinker(tmp_path) as llm, saying(llm, f"{THOUGHT}\n\nRed."):
        monkeypatch.setattr(ModelFlags, "load", lambda *_: nullcontext(llm))
        _, out, err = corewise("run", tmp_path, "Hi")
        assert (out, err.splitlines()[0]) == ("Red.", "A wall.")
        assert corewise("run", tmp_path, "Hi", "--json").json["reasoning"] == "A wall."
