import signal
import sys
from subprocess import PIPE

import pytest

from corewise._runtime.processes import ChildProcess, peak_rss_bytes, python_command

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

SLEEPS = "import time; print(flush=True); time.sleep(600)"
IGNORES_SIGTERM = f"import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); {SLEEPS}"


def start(code, **options):
    """Returns once the child has printed a line."""
    child = ChildProcess([sys.executable, "-S", "-c", code], stdout=PIPE, **options)
    child.stdout.readline()
    return child


def test_a_child_that_exits_at_the_end_of_its_input_gets_no_signal():
    with start("import sys; print(flush=True); sys.stdin.read(); sys.exit(3)", stdin=PIPE) as child:
        assert peak_rss_bytes(child.pid) > 1_000_000
    assert str(child.exit_error("It")) == "It exited with status 3."
    assert not child.was_killed


@pytest.mark.parametrize(("code", "number"), [(SLEEPS, 15), (IGNORES_SIGTERM, 9)])
def test_stopping_escalates_only_as_far_as_needed(code, number):
    with start(code, stdin=PIPE, grace_s=0.5) as child:
        assert child.poll() is None
    assert child.was_killed
    assert f"signal {number} ({signal.strsignal(number)})" in child.exit_reason()


def test_an_error_in_the_block_ends_the_child_without_the_grace_period():
    child = start(SLEEPS, stdin=PIPE, grace_s=600)
    with pytest.raises(KeyError), child:
        raise KeyError
    assert child.returncode == -signal.SIGTERM


@pytest.mark.parametrize("detached", [False, True])
def test_a_detached_child_leads_its_own_process_group(detached):
    code = "import os, sys; print(flush=True); sys.exit(os.getpgrp() == os.getpid())"
    with start(code, detached=detached) as child:
        assert child.wait() == detached


def test_the_working_directory_cannot_shadow_a_module(tmp_path):
    (tmp_path / "platform.py").write_text("raise SystemExit(7)")
    with ChildProcess(python_command("platform"), stdout=PIPE, cwd=tmp_path) as child:
        assert child.wait() == 0
