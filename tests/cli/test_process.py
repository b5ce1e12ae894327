"""What only a real process shows: terminals, signals, pipes and imports."""

import json
import os
import select
import shlex
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pty and POSIX signals")

_PATIENCE_S = 120
"""Only so that a fault ends the test instead of hanging it."""

# The answer waits for its batch to fill, so there is no race between it and the interruption.
_HELD = ("--batch-window-ms", "60000")

_ON_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"


@pytest.fixture
def command(tiny_model, llm):
    """`llm` has filled the cache, so that no process need compile."""
    return [sys.executable, "-m", "corewise", "run", str(tiny_model)]


class Terminal:
    def __init__(self, command, **environment):
        self._master, slave = os.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", _ON_TERMINAL, *command[1:]],
            stdin=slave,
            env=os.environ | {"TERM": "dumb", "INPUTRC": os.devnull} | environment,
        )
        os.close(slave)
        self._unread = b""

    def type(self, keys):
        os.write(self._master, keys)

    def until(self, text):
        """Reads up to and including `text`."""
        while text not in self._unread:
            assert select.select([self._master], [], [], _PATIENCE_S)[0], self._unread
            self._unread += os.read(self._master, 4096)
        before, _, self._unread = self._unread.partition(text)
        return before + text

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._master)


def test_chat_on_a_terminal(command):
    with Terminal([*command, "--choice", "Indeed"]) as terminal:
        terminal.until(b">>> ")
        terminal.type(b"exit\x01/help\x0b\n")  # Ctrl-A and Ctrl-K, which only line editing understands
        terminal.until(b"Forget the conversation")
        terminal.until(b">>> ")
        terminal.type(b'"""one\ntwo"""\n')
        assert b"Indeed\r\n[" in terminal.until(b"tokens/s")
        terminal.until(b">>> ")
        terminal.type(b"More\n")
        assert b" cached)" in terminal.until(b"tokens/s")
        terminal.until(b">>> ")
        terminal.type(b"\x04")
        assert terminal.process.wait(_PATIENCE_S) == 0


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(tiny_model, llm):
    # The answer pauses after its first piece, so there is no race between it and the interruption.
    script = """if True:
        import sys, time
        from corewise._cli import main, terminal
        write = terminal.write
        def pause(text):
            terminal.write = write
            write(text + "<paused>")
            while True:
                time.sleep(0.01)
        terminal.write = pause
        sys.exit(main())
    """
    with Terminal([sys.executable, "-c", script, "run", str(tiny_model), "--regex", "q{20}"]) as terminal:
        terminal.until(b">>> ")
        terminal.type(b"Hello\n")
        terminal.until(b"<paused>")
        terminal.type(b"\x03")
        assert b"[Stopped.]" in terminal.until(b">>> ")
        terminal.type(b"Go on\n")
        assert b"q" * 20 in terminal.until(b">>> ")
        terminal.type(b"/undo\n")
        assert b"[1 turn left.]" in terminal.until(b">>> ")
        terminal.type(b"/exit\n")
        assert terminal.process.wait(_PATIENCE_S) == 0


def test_the_model_cannot_drive_a_terminal_but_a_pipe_gets_every_byte(command):
    text = "\x1b]0;title\x07\x9b2J日é\r\n"
    command += ["Hi", "--choice", text]
    with Terminal(command, PYTHONIOENCODING="latin-1") as terminal:
        assert terminal.until(b"\n") == b"\\x1b]0;title\\x07\\x9b2J?\xe9\r\n"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    piped = subprocess.run(command, input=b"", capture_output=True, env=environment, check=True)
    assert piped.stdout == text.encode()


_ECHOING = ("--raw", "--json", "--max-tokens=0", "--prompt-logprobs=0")


def prompt_ids(stdout):
    return [entry["token_id"] for entry in json.loads(stdout)["prompt_logprobs"][1:]]


def ids_of(llm, text):
    return [
        entry.token_id for entry in llm.generate(text, max_tokens=0, prompt_logprobs=0).prompt_logprobs[1:]
    ]


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_slow_pipe_is_waited_for(command, llm, is_blocking):
    reader, writer = os.pipe()
    os.set_blocking(reader, is_blocking)
    command += ["Summarise:", *_ECHOING]
    with subprocess.Popen(command, stdin=reader, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        with os.fdopen(writer, "wb", buffering=0) as pipe:
            pipe.write(b"The first half, ")
            assert b"Waiting for the end of stdin" in process.stderr.readline()
            pipe.write(b"and the second.\n")
        stdout, _ = process.communicate()
    os.close(reader)
    assert prompt_ids(stdout) == ids_of(llm, "The first half, and the second.\n\nSummarise:")


@pytest.mark.parametrize("redirection", ["< /dev/null", "0> /dev/null", "<&-"])
def test_with_no_stdin_the_prompt_goes_alone(command, llm, redirection):
    line = f"{shlex.join([*command, 'Hello there', *_ECHOING])} {redirection}"
    assert prompt_ids(subprocess.check_output(line, shell=True)) == ids_of(llm, "Hello there")


def test_a_chat_refuses_flags_that_it_would_ignore(command):
    with Terminal([*command, "--json"]) as terminal:
        assert b"--json has no use in a chat" in terminal.until(b"\n")
        assert terminal.process.wait(_PATIENCE_S) == 2


def test_a_closed_pipe_is_quiet(command):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run([*command, "Hi"], stdin=subprocess.DEVNULL, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_ends_a_batch_quietly(command, tmp_path):
    (tmp_path / "in").write_text('"Hello"\n')
    command += ["--input", "in", "--output", "out", *_HELD]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"Answering 1 row...\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert (tmp_path / "out").read_bytes() == b""


def test_parsing_the_command_line_imports_nothing_heavy():
    script = "import sys; from corewise._cli import main; main(['--version']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "corewise._cli.run" in modules
    assert not {"numpy", "llvmlite", "tokenizers", "jinja2", "asyncio"} & set(modules)
