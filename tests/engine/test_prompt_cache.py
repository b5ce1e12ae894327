"""The prompt cache on disk, through whole models. Each `LLM` stands for a new process."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import threading
from collections import namedtuple

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine import page_files, prompt_cache
from corewise._models.convert import WeightLoader
from support.engine import corewise_threads, engine_of, start_watched, wait_until
from support.families import write_variant
from support.models import random_tokens, write_model
from support.server import MODEL, serving

PROMPT = random_tokens(400)
STORED = 384
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs file modes")


def answer(llm, prompt=PROMPT):
    """The cached tokens, and the logits behind the answer."""
    output, logits = start_watched(llm, prompt, max_tokens=3, temperature=0, ignore_eos=True)()
    return output.stats.cached_tokens, np.array(logits).tobytes()


def after_restart(model, folder, prompt=PROMPT, **options):
    with LLM(model, prompt_cache=folder, **options) as llm:
        return answer(llm, prompt)


def files_in(folder):
    """From the first block to the last, of the prefix that was used last."""
    return sorted(folder.glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def bytes_in(folder):
    return sum(path.stat().st_size for path in files_in(folder))


@pytest.fixture(scope="module")
def logits(llm):
    return answer(llm)[1]


@pytest.mark.parametrize("variant", ["gemma3_text", "qwen3_5", "mamba2"])
def test_windows_and_recurrent_states_survive_with_equal_bits(tmp_path, variant):
    model = write_variant(tmp_path / "model", variant, max_position_embeddings=512)
    with LLM(model) as llm:
        _, expected = answer(llm)
    assert [after_restart(model, tmp_path / "kept") for _ in range(2)] == [(0, expected), (STORED, expected)]


def test_a_prefix_is_written_once_and_before_the_model_closes(tiny_model, tmp_path, logits, monkeypatch):
    written, write, threads = [], page_files.PageFiles.write, corewise_threads()
    monkeypatch.setattr(page_files.PageFiles, "write", lambda *given: written.append(1) or write(*given))
    with LLM(tiny_model, prompt_cache=tmp_path) as first, LLM(tiny_model, prompt_cache=tmp_path) as second:
        assert answer(first) == (0, logits)
        wait_until(
            lambda: len(files_in(tmp_path)) == 6 and len({p.stat().st_size for p in files_in(tmp_path)}) == 1
        )
        assert answer(second) == (STORED, logits)
        answer(first, [*PROMPT, *PROMPT[:64]])
    assert len(written) == 7
    assert corewise_threads() <= threads


def test_what_a_killed_process_wrote_serves_the_next(tiny_model, tmp_path, logits):
    script = f"""
import corewise, sys
llm = corewise.LLM({str(tiny_model)!r}, prompt_cache={str(tmp_path)!r})
llm.generate({PROMPT}, max_tokens=1)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as child:
        try:
            wait_until(lambda: len(files_in(tmp_path)) == 6)
        finally:
            child.kill()
    assert after_restart(tiny_model, tmp_path) in [(STORED, logits), (STORED - 64, logits)]


DAMAGE = {
    "flipped": lambda data, other: bytes([data[0] ^ 1]) + data[1:],
    "truncated": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "not a number": lambda data, other: b"\xff" * len(data),
    "another block's": lambda data, other: other,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_computed_and_written_again(tiny_model, tmp_path, logits, kind):
    after_restart(tiny_model, tmp_path)
    first, _, third, *_ = files_in(tmp_path)
    third.write_bytes(DAMAGE[kind](third.read_bytes(), first.read_bytes()))
    assert [after_restart(tiny_model, tmp_path) for _ in range(2)] == [(128, logits), (STORED, logits)]


def test_no_byte_of_a_damaged_file_stays_in_memory(tmp_path):
    files, page = page_files.PageFiles(tmp_path, 10**6), np.full(100, 7, np.uint8)
    files.write(bytes(16), [page], 0, lambda: True)
    (path,) = tmp_path.iterdir()
    path.write_bytes(b"\xff" * path.stat().st_size)
    assert not files.read(bytes(16), [page])
    assert not page.any()


def test_a_slow_disk_holds_up_no_step_and_a_page_reused_meanwhile_is_not_saved(
    tiny_model, tmp_path, logits, monkeypatch
):
    began, resumed, reserve = threading.Event(), threading.Event(), page_files.PageFiles._reserve
    monkeypatch.setattr(
        page_files.PageFiles, "_reserve", lambda *given: (began.set(), resumed.wait(), reserve(*given))
    )
    with LLM(tiny_model, prompt_cache=tmp_path, max_batch_sequences=1) as llm:
        try:
            answer(llm)
            began.wait()
            for tag in range(3, 3 + engine_of(llm).runner.pool.size):
                answer(llm, [tag] * 200)
        finally:
            resumed.set()
    assert not files_in(tmp_path)


def test_whatever_changes_a_bit_changes_the_key(tiny_model, tmp_path, monkeypatch):
    folder, load = tmp_path / "kept", WeightLoader.load
    after_restart(tiny_model, folder)
    assert after_restart(tiny_model, folder, kv="fp32")[0] == 0
    assert after_restart(tiny_model, folder, weights="fp32")[0] == 0
    assert after_restart(write_model(tmp_path / "theta", rope_theta=500.0), folder)[0] == 0

    def calibrated_otherwise(*given):
        weights = load(*given)
        next(iter(weights.arrays.values()))[0] += 1
        return weights

    for change in [(WeightLoader, "load", calibrated_otherwise), (prompt_cache, "source_digest", repr)]:
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert after_restart(tiny_model, folder)[0] == 0
    assert after_restart(tiny_model, folder, threads=1, max_context=448, max_batch_tokens=50)[0] == STORED


def test_the_load_that_converts_and_those_after_it_have_one_key(tmp_path):
    model = write_model(tmp_path / "new", seed=5)
    assert [after_restart(model, tmp_path / "kept")[0] for _ in range(2)] == [0, STORED]


def test_a_draft_model_has_files_of_its_own_and_may_come_and_go(tiny_model, tmp_path, logits):
    drafting = {"draft": tiny_model, "speculate": 1}
    assert after_restart(tiny_model, tmp_path, **drafting) == (0, logits)
    assert len(files_in(tmp_path)) == 2 * 6
    assert [after_restart(tiny_model, tmp_path, **each) for each in ({}, drafting)] == [(STORED, logits)] * 2


def test_rope_stages_share_nothing(tmp_path):
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    model = write_model(tmp_path / "model", rope_scaling=scaling, max_position_embeddings=350)
    prompts = [PROMPT[:330], PROMPT, PROMPT[:330], PROMPT]
    assert [after_restart(model, tmp_path / "kept", each)[0] for each in prompts] == [0, 0, 320, STORED]


def test_tenants_stay_apart_whatever_the_order_of_their_keys(tiny_model, tmp_path):
    def cached(keys, key, **fields):
        with LLM(tiny_model, prompt_cache=tmp_path) as llm, serving(llm, keys=keys) as served:
            body = {"model": MODEL, "prompt": PROMPT, "max_tokens": 1, **fields}
            response = served.http.post(
                "/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}
            )
            return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached(["one", "two"], "one") == 0
    assert cached(["two", "one"], "two") == 0
    assert cached(["two", "one"], "one", user="somebody") == 0
    assert after_restart(tiny_model, tmp_path)[0] == 0
    assert cached(["two", "one"], "one") == STORED


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(tiny_model, tmp_path):
    prompts = [[tag, *PROMPT[:256]] for tag in (3, 4, 5)]
    after_restart(tiny_model, tmp_path, prompts[0])
    limit = 10 * -(-files_in(tmp_path)[0].stat().st_size // 4096) * 4096
    foreign = [tmp_path / "notes.txt", files_in(tmp_path)[0].with_name("notes.kv")]
    for path in foreign:
        path.touch()
        os.utime(path, (0, 0))
    cached = [
        after_restart(tiny_model, tmp_path, prompts[i], prompt_cache_size=limit)[0] for i in (1, 0, 2, 0, 1)
    ]
    assert cached == [0, 256, 0, 256, 128]
    assert bytes_in(tmp_path) <= limit
    LLM(tiny_model, prompt_cache=tmp_path, prompt_cache_size=1).close()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(foreign)


def test_a_prompt_over_the_limit_keeps_its_start(tiny_model, tmp_path, caplog):
    after_restart(tiny_model, tmp_path / "whole")
    limit = 3 * -(-files_in(tmp_path / "whole")[0].stat().st_size // 4096) * 4096
    assert [after_restart(tiny_model, tmp_path, prompt_cache_size=limit)[0] for _ in range(3)] == [
        0,
        192,
        192,
    ]
    assert "prompt_cache_size" in caplog.text


@pytest.mark.parametrize("is_foreseen", [False, True])
def test_a_full_disk_costs_one_warning(tiny_model, tmp_path, logits, monkeypatch, caplog, is_foreseen):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if is_foreseen:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(10**12, 10**8))
    else:
        monkeypatch.setattr(page_files, "_checksum", full)
    assert after_restart(tiny_model, tmp_path, max_batch_tokens=50) == (0, logits)
    assert caplog.text.count("Cannot keep") == 1
    assert not files_in(tmp_path)


def test_the_folder_may_be_emptied_while_in_use(tiny_model, tmp_path, logits):
    with LLM(tiny_model, prompt_cache=tmp_path) as llm:
        shutil.rmtree(tmp_path / "corewise-kv")
        answer(llm)
    assert after_restart(tiny_model, tmp_path) == (STORED, logits)


@posix_only
def test_only_the_user_can_see_the_files(tiny_model, tmp_path):
    tmp_path.chmod(0o755)
    after_restart(tiny_model, tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


@posix_only
@pytest.mark.parametrize("mode", [0o770, 0o1777])
def test_a_folder_that_others_can_write_is_refused_before_loading(tmp_path, mode):
    tmp_path.chmod(mode)
    with pytest.raises(CorewiseError, match="Other users can write in"):
        LLM("no such model", prompt_cache=tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_cache": __file__}, "is not a folder"),
        ({"prompt_cache": True}, "a folder's path"),
        ({"prompt_cache": ""}, "must be a path"),
        ({"prefix_cache": False}, "that is off"),
        ({"ranks": 2}, "cannot be used with ranks"),
        ({"prompt_cache_size": "lots"}, "prompt_cache_size"),
    ],
)
def test_what_cannot_work_is_refused_before_loading(tmp_path, options, message):
    with pytest.raises(CorewiseError, match=message):
        LLM("no such model", **{"prompt_cache": tmp_path} | options)
