"""The installed wheel in a Windows Python, under wine."""

import json
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from corewise import LLM
from corewise._cli import main

pytestmark = pytest.mark.platforms

PROMPT = "Name three cities in Japan, and write one in kanji."
GREEDY = "--temperature", 0, "--max-tokens", 128


def corewise(windows, *arguments, **keywords):
    return windows.run("-m", "corewise", *arguments, **keywords)


@contextmanager
def serving(windows, *arguments):
    """Yields a client. Afterwards Ctrl-C must end the server quietly."""
    with windows.start("-m", "corewise", "serve", *arguments, "--port", 0) as server:
        try:
            line = next(line for line in server.stderr if line.startswith(b"Serving "))
            with httpx.Client(base_url=line.split()[-1].decode().removesuffix("/v1"), timeout=120) as client:
                yield client
        finally:
            server.send_signal(signal.SIGINT)  # which wine makes a console's Ctrl-C
            _, err = server.communicate(timeout=60)
    assert b"Traceback" not in err


def answer(client, **fields):
    body = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": 128}
    response = client.post("/v1/chat/completions", json=body | fields)
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def test_doctor(windows):
    facts = json.loads(corewise(windows, "doctor", "--json"))
    assert (facts["passed"], facts["system"][:7]) == (True, "Windows")


def test_smollm2_gives_linuxs_text_from_the_command_line_and_the_server(windows, tmp_path):
    """From one file, since calibration uses NumPy's math, whose last bits differ between systems."""
    saved = tmp_path / "135M.cw"
    assert main(["quantize", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", str(saved)]) == 0
    with LLM(saved) as llm:
        expected = llm.chat([{"role": "user", "content": PROMPT}], temperature=0, max_tokens=128).text
    assert len(expected) > 100
    assert corewise(windows, "run", saved, PROMPT, *GREEDY).decode().removesuffix("\n") == expected
    with serving(windows, saved) as client:
        assert answer(client) == expected


def test_a_file_in_use_can_be_replaced_and_pruned_at_a_long_path(windows, tiny_model, tmp_path):
    """Wine 8 cannot resolve a path beyond 260 characters, so here only those of partial files are longer."""
    folder = Path(f"{tmp_path}/päth ".ljust(220, "x"))
    folder.mkdir()
    saved = folder / "tiny.cw"
    corewise(windows, "quantize", tiny_model, "-o", saved)
    with serving(windows, saved) as from_file, serving(windows, tiny_model, "--instances", 2) as from_cache:
        before = answer(from_file)
        corewise(windows, "quantize", tiny_model, "-o", saved, "--force", "--weights", "int8")
        assert json.loads(corewise(windows, "cache", "prune", tiny_model, "--json"))["weights"]
        assert answer(from_file) == answer(from_cache) == before
    assert corewise(windows, "run", saved, "Hi", *GREEDY)


def test_pipes_carry_utf8_whatever_the_code_page(windows, llm, tiny_model):
    text = "Grüße, 世界"
    expected = llm.generate(text, temperature=0, max_tokens=128).text
    for page in ("cp1252", "cp932"):
        out = corewise(
            windows, "run", tiny_model, "--raw", *GREEDY, stdin=text.encode(), PYTHONIOENCODING=page
        )
        assert out.decode().removesuffix("\n") == expected.removesuffix("\n")
    assert b"--gpu-layers" in corewise(windows, "run", "--help", PYTHONIOENCODING="ascii")


def test_a_closed_pipe_ends_a_command_quietly(windows):
    with windows.start("-m", "corewise", "cache", "list") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


_STALLED = """
import sys, threading
from corewise import LLM
from corewise._engine.api.llm import model_of

llm, resume = LLM(sys.argv[1]), threading.Event()
runner = model_of(llm).engine.runner
step = runner.step
runner.step = lambda *given, **named: (print(flush=True), resume.wait(), step(*given, **named))[-1]
try:
    llm.generate("Hi")
except KeyboardInterrupt:
    resume.set()
    print("interrupted")
"""


def test_ctrl_c_reaches_a_caller_that_waits_for_its_first_token(windows, tiny_model):
    with windows.start("-c", _STALLED, tiny_model) as process:
        try:
            process.stdout.readline()
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert b"interrupted" in process.communicate(timeout=30)[0]
        finally:
            process.kill()


def test_the_portable_part_of_the_suite(windows):
    cache = str(windows.cache_folder / "kernels")
    out = windows.run(
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        COREWISE_TEST_CACHE=cache,
    )
    assert int(out.split(b" passed")[0].split()[-1]) > 400
