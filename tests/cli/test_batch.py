import json
import sys
from contextlib import closing

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from corewise import _rows
from corewise._engine.api import batch_results
from corewise._engine.api.batch import RowKey
from corewise._engine.api.batch_results import RowLog
from corewise._engine.api.batch_tasks import BatchDefaults, PromptRows
from corewise._engine.runner import LocalRunner
from corewise._errors import CorewiseError
from support.models import write_model
from support.saved_files import FIXTURE

GREEDY = {"temperature": 0, "max_tokens": 6}
THREE = '"One"\n\n{"prompt": "Twö 😀", "id": 2}\n"Three"\n'


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(THREE, encoding="utf-8")
    return path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def batch(run, source, target):
    return lambda *flags: run(
        "--input", source, "--output", target, "--temperature=0", "--max-tokens=6", *flags
    )


def rows(path):
    """Without the figures, which differ from run to run."""

    def without_stats(members):
        return {key: value for key, value in members.items() if key != "stats"}

    lines = path.read_text("utf-8").splitlines()
    return [json.loads(line, object_hook=without_stats, parse_constant=pytest.fail) for line in lines]


def figures(data):
    """They hold times, so two rows have the same only if they are one answer."""
    return [json.loads(line).get("stats") for line in data.splitlines()]


def write(path, *values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))


def chat(*contents):
    roles = ["system", "user"][-len(contents) :]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


def test_each_kind_of_line_gets_what_the_api_gives(batch, source, target, llm):
    write(
        source,
        {"prompt": "Slow", "max_tokens": 60.0, "ignore_eos": True, "id": {"set": "a", "n": 1}},
        "Hello",
        {"prompt": "Hello", "raw": True, "messages": None, "max_tokens": None},
        {"prompt": [5, 6, 7], "id": 0},
        {"messages": chat("Hi")},
        {"messages": chat("Mine", "Hi")},
        {"prompt": "Hi", "system": "Mine"},
        {"prompt": "Hi", "n": 2, "temperature": 1, "seed": 3},
    )
    summary = batch("--system", "Ours", "--json").json
    *single, samples = found = rows(target)
    assert [row["token_ids"] for row in single] == [
        llm.chat(chat("Ours", "Slow"), temperature=0, max_tokens=60, ignore_eos=True).token_ids,
        llm.chat(chat("Ours", "Hello"), **GREEDY).token_ids,
        llm.generate("Hello", **GREEDY).token_ids,
        llm.generate([5, 6, 7], **GREEDY).token_ids,
        llm.chat(chat("Ours", "Hi"), **GREEDY).token_ids,
        *[llm.chat(chat("Mine", "Hi"), **GREEDY).token_ids] * 2,
    ]
    expected = llm.chat(chat("Ours", "Hi"), n=2, temperature=1, seed=3, max_tokens=6)
    assert [output["text"] for output in samples["outputs"]] == [output.text for output in expected]
    assert [row["line"] for row in found] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert [row["id"] for row in found if "id" in row] == [{"set": "a", "n": 1}, 0]
    tokens = sum(len(output["token_ids"]) for output in [*single, *samples["outputs"]])
    assert (summary["rows"], summary["errors"], summary["generated_tokens"]) == (8, 0, tokens)


def test_a_line_displaces_the_constraint_of_the_flags(batch, source, target):
    write(source, "Hi", {"prompt": "Hi", "regex": "b"})
    batch("--choice", "a")
    assert [row["text"] for row in rows(target)] == ["a", "b"]


def test_a_bad_line_spoils_only_itself(batch, source, target, monkeypatch):
    monkeypatch.setattr(_rows, "MAX_LINE_CHARACTERS", 5000)
    bad = {
        b'{"prompt": "a"': "not valid JSON",
        b'"caf\xe9"': "column 5",
        b'"' + b"x" * 20_000 + b'"': "limit of 5,000",
        b"[" * 4000: "not valid JSON",
        b"[1, 2]": "an object",
        b'{"prompt": "a", "x": ' + b"[" * 300 + b"]" * 300 + b"}": "levels deep",
        b'{"prompt": "a", "max_new_tokens": 1}': "Did you mean max_tokens?",
        b'{"prompt": "a", "Prompt": "b"}': "twice",
        b'{"prompt": "a", "max_tokens": "1"}': "max_tokens must",
        b'{"prompt": "a", "system": "b", "raw": true}': "system needs",
        b'{"text": "a"}': "--prompt-template",
        b'{"promt": "a"}': "Did you mean prompt?",
        b'{"prompt": "a", "prompt": "b"}': "twice",
        b'{"prompt": ""}': "empty",
        b'{"prompt": "\\ud800"}': "surrogate",
        b'{"prompt": ["a", "b"]}': "token ids",
        b'{"prompt": [320]}': "0 to 319",
        b'{"prompt": [5], "raw": false}': "template",
        b'{"prompt": "a", "raw": "yes"}': "true or false",
        b'{"prompt": "a", "messages": []}': "both prompt and messages",
        b'{"messages": "a"}': "a list like",
        b'{"messages": [{"role": "cook", "content": "a"}]}': "cook",
        b'{"prompt": "a", "id": 1e999}': "strict JSON",
        b'{"prompt": "' + b"x" * 600 + b'"}': "context holds 512",
        b'{"prompt": "a", "temperature": NaN, "id": "last"}': "temperature",
    }
    source.write_bytes(b"\n".join([b'"Good"', *bad, b'"Good"']))
    status, _, err = batch()
    first, *errors, last = rows(target)
    for number, (row, cause) in enumerate(zip(errors, bad.values(), strict=True), 2):
        assert row["line"] == number
        assert cause in row["error"]
    assert (status, errors[-1]["id"], first["token_ids"]) == (0, "last", last["token_ids"])
    assert f"{len(bad)} errors" in err
    assert "first error is on line 2:" in err


def test_a_batch_with_no_good_line_fails(batch, source):
    source.write_text("id,prompt\n1,Hello\n")
    assert batch().status == 1


def test_csv_cells_are_options_and_other_columns_are_copied(run, tmp_path, llm):
    (source := tmp_path / "prompts.csv").write_text(
        "ID;Prompt;Max tokens;raw;stop;choice;topic\n"
        '007;"Hi; you";2;TRUE;;;pets\n'
        '8;12;;;5;"[""a""]";\n'
        "9;Hi;2,5;;;;\n"
    )
    _, out, err = run("--input", source, "--temperature=0", "--max-tokens=6")
    first, second, third = map(json.loads, out.splitlines())
    assert (first["line"], first["id"], first["columns"]) == (2, "007", {"topic": "pets"})
    assert first["token_ids"] == llm.generate("Hi; you", temperature=0, max_tokens=2).token_ids
    assert (second["text"], third["id"]) == ("a", "9")
    assert "'2,5'" in third["error"]
    assert "only copied to the results: topic." in err


@pytest.mark.parametrize(
    ("key", "cell", "value"),
    [
        *[("top_p", "0,125", 0.125), ("temperature", "1,5", 1.5), ("min_p", "1.000", 1), ("n", "2.0", 2)],
        *[("temperature", "1,000", "1,000"), ("top_k", "2.000", "2.000")],  # which the request will refuse
    ],
)
def test_a_cell_is_a_number_only_if_every_locale_agrees(key, cell, value):
    dialect = PromptRows(BatchDefaults({}, None, False), None, is_csv=True)
    assert dialect.task(_rows.Row(2, "", lambda _: {"prompt": "Hi", key: cell})).request[key] == value


def test_a_csv_header_that_makes_no_prompts_is_refused_at_once(run, forbid_loading):
    forbid_loading()
    assert "with --prompt-template" in run("--input=-", "--input-format=csv", stdin=b"text\nGood\n").refusal
    outcome = run("--input=-", "--prompt-template", "{text} {strs}", stdin=b"text,stars\nGood,5\n")
    assert "needs the column strs" in outcome.refusal


def test_a_template_makes_prompts_of_columns_and_takes_none_for_an_option(run, tmp_path, llm):
    (template := tmp_path / "template").write_text('{{ city }} at {Temperature}: {"a": {"b": 1}} \\{city}\n')
    lines = [{"id": 1, "city": "{temperature}", "temperature": 3000, "seed": "x"}, {"city": "Ulm"}]
    stdin = "\n".join(map(json.dumps, lines)).encode()
    flags = "--input=-", "--output=-", "--prompt-template", template, "--max-tokens=0", "--prompt-logprobs=0"
    _, out, err = run(*flags, "--raw", stdin=stdin)
    filled, lacking = map(json.loads, out.splitlines())
    ids = [each["token_id"] for each in filled["prompt_logprobs"][1:]]
    assert ids == llm.tokenize('{temperature} at 3000: {"a": {"b": 1}} {city}')[1:]
    assert (filled["id"], list(filled["columns"])) == (1, ["city", "temperature", "seed"])
    assert "needs the column Temperature" in lacking["error"]
    assert "only copied to the results: seed." in err
    assert "names no column" in run("--input=-", "--prompt-template", "missing.txt").refusal


def test_plain_lines_reach_stdout_in_order_whichever_finishes_first(run, llm):
    prompts = ["a", "x" * 480, "b"]  # the context soon ends the second
    flags = "--input=-", "--prompt-template={text}!", "--raw", "--temperature=0", "--ignore-eos"
    out = run(*flags, "--max-tokens=90", stdin="\n".join(prompts).encode()).out
    expected = llm.generate([f"{each}!" for each in prompts], temperature=0, ignore_eos=True, max_tokens=90)
    assert [json.loads(line)["token_ids"] for line in out.splitlines()] == [e.token_ids for e in expected]


def openai_line(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}


def test_openai_lines_are_answered_in_openais_shape_and_resume(batch, source, target, llm):
    write(
        source,
        openai_line("chat", messages=chat("Hi"), max_completion_tokens=9),
        openai_line("text", "/v1/completions", prompt="Hi", temprature=1),
        openai_line("response", "/v1/responses", input="Hi"),
        openai_line("long", messages=chat("x" * 100)),
        openai_line("cut", "/v1/completions", prompt=[5] * 60),
        openai_line("bad", messages=chat("Hi"), top_p=7),
        openai_line("elsewhere", "/v1/moderations"),
        "no object",
    )
    outcome = batch("--max-context", 64, "--json")
    assert outcome.json["unfinished_rows"] == 2
    assert "temprature has no effect" in outcome.err
    first = rows(target)
    assert first[3]["response"]["body"]["error"]["code"] == "context_length_exceeded"
    summary = batch("--json").json
    assert (summary["resumed_rows"], summary["errors"], summary["generated_tokens"]) == (3, 3, 33)
    found = rows(target)
    assert found[:3] == first[:3]
    assert [row["custom_id"] for row in found[:3]] == ["chat", "text", "response"]
    assert len({row["id"] for row in found}) == 8
    assert [row["response"]["status_code"] for row in found[:6]] == [200] * 5 + [400]
    assert [(row["response"], bool(row["error"]["message"])) for row in found[6:]] == [(None, True)] * 2
    bodies = [row["response"]["body"] for row in found[:3]]
    answer = ChatCompletion.model_validate(bodies[0]).choices[0].message.content
    assert answer == llm.chat(chat("Hi"), temperature=0, max_tokens=9).text
    assert Completion.model_validate(bodies[1]).choices[0].text == llm.generate("Hi", **GREEDY).text
    assert Response.model_validate(bodies[2]).output_text == llm.chat(chat("Hi"), **GREEDY).text
    assert "--system does not apply" in batch("--system", "Ours").refusal


def test_a_rerun_redoes_only_failed_changed_and_new_rows_and_deletes_no_answer(
    batch, source, target, forbid_loading
):
    same = [{"prompt": "Same", "id": id} for id in (1, 2)]
    original = [*same, "Typo", {"promt": "Broken"}, {"prompt": "Moved", "note": "old"}, "Dropped"]
    write(source, *original)
    batch()
    before = figures(target.read_bytes())
    write(source, "New", {"note": "new", "prompt": "Moved"}, same[1], "Mended", {"prompt": "Broken"})
    summary = batch("--json").json
    assert (summary["resumed_rows"], summary["superseded_rows"], summary["errors"]) == (2, 3, 0)
    assert figures(target.read_bytes())[1:3] == [before[4], before[1]]
    assert [row["line"] for row in rows(target)] == [1, 2, 3, 4, 5]
    assert rows(target)[1]["columns"] == {"note": "new"}
    archive = target.with_name("results.jsonl.superseded")
    assert sorted(map(str, figures(archive.read_bytes()))) == sorted(str(before[row]) for row in (0, 2, 5))
    forbid_loading()
    write(source, *original[:3], *original[4:])
    assert batch("--json").json["superseded_rows"] == 3
    assert figures(target.read_bytes()) == [*before[:3], *before[4:]]
    assert len(figures(archive.read_bytes())) == 3


def test_another_max_tokens_redoes_only_the_rows_that_it_changes(batch, source, target):
    write(source, {"prompt": "Ends", "choice": ["a"]}, {"prompt": "Goes on", "ignore_eos": True})
    batch()
    for limit in (9, 4):
        assert batch("--max-tokens", limit, "--json").json["resumed_rows"] == 1
        assert len(rows(target)[1]["token_ids"]) == limit


def test_a_new_picture_under_the_same_name_is_a_change(tmp_path):
    part = {"type": "image", "image": str(picture := tmp_path / "cat.png")}
    row = _rows.Row(1, json.dumps({"messages": chat([part])}), json.loads)
    dialect, stamps = PromptRows(BatchDefaults({}, None, False), None, is_csv=False), []
    for content in (b"one", b"three"):
        picture.write_bytes(content)
        stamps += [RowKey.of(dialect.task(row)).request for _ in range(2)]
    assert stamps[0] == stamps[1] != stamps[2] == stamps[3]


def test_errors_alone_do_not_tie_a_file_to_its_flags(batch, source):
    write(source, *[{"prompt": "Hi", "system": "Mine"}] * 2)
    assert (batch("--raw").status, batch().status) == (1, 0)


def result(line, error="é"):
    return {"line": line, "stamp": "aaaaaaaaaa-bbbbbbbbbb", "error": error}


def test_a_kill_at_any_byte_keeps_exactly_the_whole_rows(target):
    with closing(RowLog(target)) as log:
        log.append(result(1))
        log.append(result(30, "long " * 20))
    whole = target.read_bytes()
    for size in range(len(whole) + 1):
        target.write_bytes(whole[:size])
        with closing(RowLog(target)) as log:
            log.repair()
            assert len(log.rows) == whole[: size + 1].count(b"\n")
        assert target.read_bytes() == whole[: whole.rfind(b"\n", 0, size + 1) + 1]


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_of_a_rerun_loses_no_answer(batch, source, target, monkeypatch):
    """A run cleans nothing up on its way out, so an exception leaves the files as a kill would."""

    def dying(function):
        def call(*arguments):
            if len(steps) == last:
                raise Killed
            steps.append(function)
            return function(*arguments)

        return call

    def answers():
        return {str(each) for file in target.parent.glob("results*") for each in figures(file.read_bytes())}

    write(source, "Kept", "Dropped")
    batch()
    start = target.read_bytes()
    write(source, "New", "Kept")
    monkeypatch.setattr(RowLog, "_write", dying(RowLog._write))
    monkeypatch.setattr(batch_results, "write_atomically", dying(batch_results.write_atomically))
    for step in range(3):  # the new row, the superseded one, and the replacement of the file
        target.with_name("results.jsonl.superseded").unlink(missing_ok=True)
        target.write_bytes(start)
        steps, last = [], step
        with pytest.raises(Killed):
            batch()
        survivors, last = answers(), None
        assert len(survivors) == 2 + (step > 0)
        assert batch("--json").json["resumed_rows"] == 1 + (step > 0)
        assert survivors <= answers()
        assert [row["line"] for row in rows(target)] == [1, 2]


def test_an_answer_is_stored_while_an_earlier_row_still_runs(batch, source, target, monkeypatch):
    def append_and_stop(log, result):
        append(log, result)
        raise KeyboardInterrupt

    append = RowLog.append
    write(source, {"prompt": "Slow", "max_tokens": 400, "ignore_eos": True}, "Quick")
    with monkeypatch.context() as patch:
        patch.setattr(RowLog, "append", append_and_stop)
        assert batch("--speculate=off").status == 130
    assert [row["line"] for row in rows(target)] == [2]
    assert batch("--json").json["resumed_rows"] == 1
    assert [row["line"] for row in rows(target)] == [1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and POSIX permissions")
def test_a_rerun_keeps_the_results_private_and_linked(batch, source, target):
    (real := target.with_name("real")).touch(0o600)
    target.symlink_to(real)
    batch()
    write(source, "Three")
    batch()
    assert (target.is_symlink(), len(rows(real))) == (True, 1)
    assert [path.stat().st_mode & 0o777 for path in target.parent.glob("results*")] == [0o600] * 2


def test_results_that_an_editor_has_saved_resume(batch, target, forbid_loading):
    batch()
    before = figures(target.read_bytes())
    target.write_bytes(b"\xef\xbb\xbf" + target.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    forbid_loading()
    assert batch().status == 0
    assert figures(target.read_bytes()) == before


UNEVEN = (
    {"prompt": [5] * 8},
    {"prompt": [6] * 100},
    {"prompt": [7] * 8, "max_tokens": 100},
    {"prompt": [8] * 58},
    {"prompt": [9] * 60, "n": 2},
    {"prompt": "x" * 300, "max_tokens": 0},
)
"""A context of 64 refuses the second and the last, and cuts the third and the fifth."""


@pytest.mark.parametrize("short", [("--kv-memory", 13_000), ("--max-context", 64)])
def test_rows_that_a_short_context_refused_or_cut_are_redone(batch, source, target, short, forbid_loading):
    write(source, *UNEVEN)
    batch("--ignore-eos")
    expected = rows(target)
    target.unlink()
    for _ in range(2):
        assert "is not complete" in batch("--ignore-eos", *short).err
        assert [row == good for row, good in zip(rows(target), expected, strict=True)] == [1, 0, 0, 1, 0, 0]
    before = target.read_bytes().splitlines(keepends=True)
    target.write_bytes(b"".join(before[:-1]))
    summary = batch("--ignore-eos", "--json").json
    assert rows(target) == expected
    assert (summary["resumed_rows"], summary["unfinished_rows"], summary["errors"]) == (2, 0, 0)
    assert target.read_bytes().splitlines(keepends=True)[::3] == before[::3]
    forbid_loading()
    assert "is complete" in batch("--ignore-eos", *short).err


def test_a_row_that_fills_the_models_own_context_is_done(batch, source, forbid_loading):
    write(source, {"prompt": [5] * 510})
    batch("--ignore-eos")
    forbid_loading()
    summary = batch("--ignore-eos", "--json").json
    assert (summary["cut_short"], summary["resumed_rows"], summary["unfinished_rows"]) == (1, 1, 0)


def test_the_results_of_the_first_release_resume(corewise, source, target):
    """Its rows are those that 0.1.0 wrote for the saved model, with room for a context of 64."""
    write(source, *UNEVEN)
    stored = FIXTURE.with_name("batch_results.jsonl").read_bytes()
    target.write_bytes(stored)
    flags = "--temperature=0", "--max-tokens=6", "--ignore-eos", "--json"
    summary = corewise("run", FIXTURE, "--input", source, "--output", target, *flags).json
    assert (summary["rows"], summary["resumed_rows"], summary["errors"]) == (6, 2, 0)
    assert figures(target.read_bytes())[::3] == figures(stored)[::3]
    assert len(rows(target)[2]["token_ids"]) == 100
    write(source, *UNEVEN, "One more")
    assert corewise("run", FIXTURE, "--input", source, "--output", target, *flags).json["resumed_rows"] == 6
    target.write_bytes(stored)
    assert "has changed" in corewise("run", FIXTURE, "--input", source, "--output", target, *flags).refusal
    assert target.read_bytes() == stored


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("chat_template.jinja", "Say: {{ messages[-1].content }}"),
        ("additional_chat_templates/tool_use.jinja", "{{ messages[-1].content }}"),
        ("generation_config.json", '{"eos_token_id": [2, 77]}'),
    ],
)
def test_rows_are_not_resumed_once_a_file_that_shapes_them_has_changed(corewise, source, target, file, text):
    model = write_model(target.with_name("model"))
    command = "run", model, "--input", source, "--output", target, "--max-tokens=1", "--weights=fp32"
    assert corewise(*command).status == 0
    (model / file).parent.mkdir(exist_ok=True)
    (model / file).write_text(text)
    assert "another model" in corewise(*command).refusal


def test_resuming_redoes_only_what_is_missing(batch, source, target, forbid_loading):
    batch()
    expected, (first, second, _) = rows(target), target.read_bytes().splitlines(keepends=True)
    target.write_bytes(first + second[:-2])
    source.write_text(THREE, encoding="utf-16", newline="\r\n")
    assert batch("--threads", 1, "--speculate", "off", "--json").json["resumed_rows"] == 1
    assert rows(target) == expected
    finished = target.read_bytes()
    assert finished.startswith(first)
    forbid_loading()
    assert batch("--json").json["resumed_rows"] == 3
    assert target.read_bytes() == finished


def test_resuming_anything_else_is_refused(batch, source, target, forbid_loading):
    batch()
    forbid_loading()
    first, second, third = target.read_bytes().splitlines(keepends=True)

    def refusal(content, *flags):
        target.write_bytes(content)
        message = batch(*flags).refusal
        assert target.read_bytes() == content
        return message

    for flags in (["--seed", 1], ["--raw"], ["--system", ""], ["--kv", "fp16"], ["--template", "story"]):
        assert "other flags" in refusal(first + second[:70], *flags)
    assert "other flags" in refusal(first, "--ranks", 2)
    for content in (first + second[:70] + b"\n", first + second + third + b"x"):
        assert "damaged" in refusal(content)
    for content in (b"My notes", b'{"line": 1}\n', THREE.encode()):
        assert "not the results" in refusal(content)
    write(source, "Four", "Five")
    assert "another input" in refusal(first + second)


def test_files_that_cannot_serve(run, batch, source, target, tmp_path, forbid_loading):
    forbid_loading()
    (tmp_path / "alias").hardlink_to(source)
    assert "same file" in run("--input", source, "--output", tmp_path / "alias").refusal
    assert "not a regular file" in run("--input", source, "--output", tmp_path).refusal
    assert "Cannot write" in run("--input", source, "--output", tmp_path / "no" / "out").refusal
    assert "Cannot read" in run("--input", tmp_path / "missing", "--output", target).refusal
    assert "JSON Lines" in run("--input", source, "--output", tmp_path / "out.csv").refusal
    assert "--json" in run("--input", source, "--json").refusal
    with closing(RowLog(target)):
        assert "Another run" in batch().refusal
    source.write_text("\n \n")
    assert "is empty" in batch().refusal


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_disk_that_fills_is_an_error_and_the_run_resumes(target):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(RowLog(target)) as log:
        log.append(result(1))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises(CorewiseError, match=r"Cannot write .* finished rows are kept"):
                log.append(result(2, "x" * 100))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        log.append(result(3))
    assert [row["line"] for row in rows(target)] == [1, 3]


@pytest.mark.parametrize("line", ["Hi", openai_line("a", messages=chat("Hi"))])
def test_a_failed_engine_is_not_recorded_as_bad_lines(batch, source, target, monkeypatch, line):
    write(source, line)
    monkeypatch.setattr(LocalRunner, "step", lambda *_: 1 / 0)
    status, _, err = batch()
    assert (status, target.read_bytes()) == (2, b"")
    assert err.splitlines()[-1].startswith("error: The engine has failed")
