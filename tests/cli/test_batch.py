import asyncio
import json
import sys

import pytest

from corewise import _rows as json_lines
from corewise._engine.api.batch import WINDOW, map_in_order
from corewise._engine.api.batch_results import RunStamp, open_results
from corewise._engine.runner import LocalRunner
from corewise._errors import CorewiseError
from corewise._rows import Row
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
        llm.chat(chat("Mine", "Hi"), **GREEDY).token_ids,
    ]
    expected = llm.chat(chat("Ours", "Hi"), n=2, temperature=1, seed=3, max_tokens=6)
    assert [output["text"] for output in samples["outputs"]] == [output.text for output in expected]
    assert [row["line"] for row in found] == [1, 2, 3, 4, 5, 6, 7]
    assert [row["id"] for row in found if "id" in row] == [{"set": "a", "n": 1}, 0]
    tokens = sum(len(output["token_ids"]) for output in [*single, *samples["outputs"]])
    assert (summary["rows"], summary["errors"], summary["generated_tokens"]) == (7, 0, tokens)


def test_a_line_displaces_the_constraint_of_the_flags(batch, source, target):
    write(source, "Hi", {"prompt": "Hi", "regex": "b"})
    batch("--choice", "a")
    assert [row["text"] for row in rows(target)] == ["a", "b"]


def test_a_bad_line_spoils_only_itself(batch, source, target, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_LINE_CHARACTERS", 5000)
    bad = {
        b'{"prompt": "a"': "not valid JSON",
        b'"caf\xe9"': "column 5",
        b'"' + b"x" * 20_000 + b'"': "limit of 5,000",
        b"[" * 4000: "not valid JSON",
        b"[1, 2]": "an object",
        b'{"promt": "a"}': "Did you mean prompt?",
        b'{"prompt": "a", "prompt": "b"}': "twice",
        b'{"prompt": ""}': "empty",
        b'{"prompt": "\\ud800"}': "surrogate",
        b'{"prompt": ["a", "b"]}': "token ids",
        b'{"prompt": [320]}': "0 to 319",
        b'{"prompt": [5], "raw": false}': "template",
        b'{"prompt": "a", "raw": "yes"}': "true or false",
        b'{"prompt": "a", "messages": []}': "not both",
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


def opened(target, *numbers):
    return open_results(
        target,
        RunStamp(("a" * 10,), "b" * 10),
        lambda: (Row(number, "", str) for number in numbers),
    )


def test_a_kill_at_any_byte_keeps_exactly_the_whole_rows(target):
    with opened(target, 1, 30) as results:
        results.append(1, {"error": "é"})
        results.append(30, {"error": "long " * 20})
    whole = target.read_bytes()
    for size in range(len(whole) + 1):
        target.write_bytes(whole[:size])
        with opened(target, 1, 30) as results:
            assert results.counts.rows == whole[:size].count(b"\n")
        assert target.read_bytes() == whole[: whole.rfind(b"\n", 0, size) + 1]


def test_a_kill_at_any_byte_of_a_redo_loses_no_row(target):
    draft = target.with_name(f".{target.name}.draft")
    with opened(target, 1, 2, 3) as results:
        for line in (1, 2, 3):
            results.append(line, {"error": "old"})
        before = target.read_bytes()
        with results.revising() as replace:
            replace(2, {"error": "new"})
            written = draft.read_bytes()
    for size in range(len(written) + 1):
        target.write_bytes(before)
        draft.write_bytes(written[:size])
        with opened(target, 1, 2, 3):
            assert [row["error"] for row in rows(target)] == [
                "old",
                "new" if size == len(written) else "old",
                "old",
            ]
        assert not draft.exists()
    target.unlink()
    draft.write_bytes(written)
    with opened(target, 1, 2, 3):
        assert (target.read_bytes(), draft.exists()) == (b"", False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and POSIX permissions")
def test_an_interrupted_redo_keeps_its_work_and_the_file_stays_private_linked_and_locked(target):
    def redo_until_interrupted():
        with results.revising() as replace:
            replace(1, {"error": "new"})
            assert {path.stat().st_mode & 0o777 for path in target.parent.iterdir()} == {0o600}
            raise KeyboardInterrupt

    target.touch(0o600)
    (link := target.with_name("link")).symlink_to(target)
    with opened(link, 1, 2) as results:
        results.append(1, {"error": "old"})
        results.append(2, {"error": "old"})
        with pytest.raises(KeyboardInterrupt):
            redo_until_interrupted()
        with pytest.raises(CorewiseError, match="Another run"), opened(target, 1, 2):
            pass
    assert [row["error"] for row in rows(target)] == ["new", "old"]
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)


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
    assert target.read_bytes().splitlines()[::3] == stored.splitlines()[::3]
    assert len(rows(target)[2]["token_ids"]) == 100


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
    target.write_bytes(first + second[:-1])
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
    for content in (first + third, first + second[:70] + b"\n", first + second + third + b"x"):
        assert "damaged" in refusal(content)
    for content in (b"My notes", b"\n", b'{"line": 1}\n', THREE.encode()):
        assert "not the results" in refusal(content)
    source.write_text(THREE.replace("Three", "Four"), encoding="utf-8")
    assert "input has changed" in refusal(first)


def test_files_that_cannot_serve(run, batch, source, target, tmp_path, forbid_loading):
    forbid_loading()
    (tmp_path / "alias").hardlink_to(source)
    assert "same file" in run("--input", source, "--output", tmp_path / "alias").refusal
    assert "not a regular file" in run("--input", source, "--output", tmp_path).refusal
    assert "Cannot write" in run("--input", source, "--output", tmp_path / "no" / "out").refusal
    assert "Cannot read" in run("--input", tmp_path / "missing", "--output", target).refusal
    with opened(target):
        assert "Another run" in batch().refusal
    source.write_text("\n \n")
    assert "is empty" in batch().refusal


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_disk_that_fills_is_an_error_and_the_run_resumes(target):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with opened(target, 1, 2) as results:
        results.append(1, {"error": "x"})
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises(CorewiseError, match=r"Cannot write .* finished rows are kept"):
                results.append(2, {"error": "x" * 100})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with opened(target, 1, 2):
        assert [row["line"] for row in rows(target)] == [1]


def test_a_failed_engine_is_not_recorded_as_bad_lines(batch, target, monkeypatch):
    monkeypatch.setattr(LocalRunner, "step", lambda *_: 1 / 0)
    status, _, err = batch()
    assert (status, target.read_bytes()) == (2, b"")
    assert err.splitlines()[-1].startswith("error: The engine has failed")


def test_the_window_stays_full_behind_a_slow_item_and_is_bounded():
    in_flight, taken, running, peaks = 3, [], set(), []

    def items():
        for item in range(100):
            taken.append(item)
            yield item

    async def work(item):
        running.add(item)
        peaks.append(len(running))
        for _ in range(1000 if item == 0 else 1):
            await asyncio.sleep(0)
        running.remove(item)
        return len(taken)

    async def collect():
        return [pair async for pair in map_in_order(work, items(), in_flight)]

    results = asyncio.run(collect())
    assert [item for item, _ in results] == list(range(100))
    assert (max(peaks), results[0][1]) == (in_flight, WINDOW * in_flight)
