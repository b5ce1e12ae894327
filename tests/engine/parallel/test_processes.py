"""How ranks start, idle and end."""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from corewise import LLM, CorewiseError, EngineError
from corewise._engine.api.llm import model_of
from corewise._engine.parallel.launch import START_S
from support.engine import engine_of, wait_until

pytestmark = pytest.mark.cluster

MPIEXEC = [str(Path(sysconfig.get_path("scripts"), "mpiexec")), "-launcher", "fork", "-n", "2"]
FLAGS = ["--weights", "fp32", "--kv", "fp32", "--threads", "1"]
EXACT = {"weights": "fp32", "kv": "fp32", "threads": 1}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def ranks_of(llm):
    return [psutil.Process(seat.pid) for seat in engine_of(llm).runner.driver.rank_infos]


def family_of(llm):
    """The ranks, their proxy and mpiexec."""
    ranks = ranks_of(llm)
    return [*ranks, *ranks[0].parents()[:2]]


def whole_family(process):
    """As soon as a caller has both of its ranks."""
    while len(family := psutil.Process(process.pid).children(recursive=True)) < 4:
        assert process.poll() is None
        time.sleep(0.05)
    return family


def wait_for_the_end(processes):
    wait_until(lambda: not any(map(is_alive, processes)))


@pytest.fixture(scope="module")
def command(tiny_model):
    arguments = ["Hi", "--max-tokens", "12", "--seed", "1", "--json", *FLAGS]
    return [sys.executable, "-m", "corewise", "run", str(tiny_model), *arguments]


@pytest.fixture(scope="module")
def answer(tiny_model):
    with LLM(tiny_model, **EXACT) as llm:
        return llm.chat([{"role": "user", "content": "Hi"}], max_tokens=12, seed=1).token_ids


def finished(command, **options):
    return subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120, **options
    )


@contextmanager
def started(command, **options):
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def with_rank_one(folder, *lines):
    """An environment in which that rank begins by running the lines."""
    body = "".join(f"    {line}\n" for line in lines)
    (folder / "sitecustomize.py").write_text(f"import os\nif os.environ.get('PMI_RANK') == '1':\n{body}")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path}


def test_the_flag_and_a_launcher_give_one_answer(command, answer):
    for each in ([*command, "--ranks", "2"], [*MPIEXEC, *command]):
        result = finished(each)
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["token_ids"] == answer


def test_a_launchers_processes_may_each_work_alone(command):
    assert finished([*MPIEXEC, *command, "--ranks", "1"]).stdout.count('"token_ids"') == 2


def test_a_mistake_under_a_launcher_is_told_once(command):
    result = finished([*MPIEXEC, *command, "--ranks", "3"])
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "3 ranks, but the launcher started 2" in result.stderr


@pytest.mark.usefixtures("answer")  # which has converted the model
def test_a_script_under_a_launcher_goes_on_only_in_rank_zero(tiny_model):
    script = f"""
from corewise import LLM
for _ in range(2):
    with LLM({str(tiny_model)!r}, ranks=2, **{EXACT}) as llm:
        print(len(llm.generate("Hi", max_tokens=3, ignore_eos=True).token_ids))
left_open = LLM({str(tiny_model)!r}, ranks=2, **{EXACT})
"""
    result = finished([*MPIEXEC, sys.executable, "-c", script])
    complaints = [line for line in result.stderr.splitlines() if "more threads than cores" not in line]
    assert (result.returncode, result.stdout.split(), complaints) == (0, ["3", "3"], [])


def test_two_hosts_of_unequal_weight(tiny_model, tmp_path, monkeypatch):
    """Both are this machine, and a stand-in for ssh starts them."""
    ssh = tmp_path / "ssh"
    ssh.write_text('#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nshift\nexec sh -c "$*"\n')
    ssh.chmod(0o755)
    monkeypatch.setenv("HYDRA_LAUNCHER", "ssh")
    monkeypatch.setenv("HYDRA_LAUNCHER_EXEC", str(ssh))
    keywords = {"max_tokens": 12, "seed": 1}
    with LLM(tiny_model, **EXACT) as alone, LLM(tiny_model, **EXACT, nodes="127.0.0.1=1,127.0.0.2=3") as llm:
        assert llm.generate("Hi", **keywords).token_ids == alone.generate("Hi", **keywords).token_ids
        small, large = (
            held - 4 * 320 * 64 for held in model_of(llm).rank_bytes
        )  # each has the whole embedding
        assert 1.5 * small < large
    ssh.write_text("#!/bin/sh\nexit 255\n")
    with pytest.raises(CorewiseError, match="takes ssh without a password"):
        LLM(tiny_model, **EXACT, nodes="127.0.0.1,127.0.0.2")


def is_often_asleep(process):
    """One that spins is always running, or ready to."""
    states = [(time.sleep(0.01), process.status())[1] for _ in range(50)]
    return states.count(psutil.STATUS_SLEEPING) > 10


def test_idle_ranks_sleep_and_closed_ones_are_gone(tiny_model):
    with LLM(tiny_model, **EXACT, ranks=2) as llm:
        llm.generate("Hi", max_tokens=2)
        ranks, family = ranks_of(llm), family_of(llm)
        wait_until(lambda: all(map(is_often_asleep, ranks)))
        assert "mpi4py" not in sys.modules
    assert not any(map(is_alive, family))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_fails_its_requests_and_ends_the_others(tiny_model, victim):
    with LLM(tiny_model, **EXACT, ranks=2) as llm:
        family = family_of(llm)
        family[victim].suspend()
        stream = llm.stream("Hi")
        wait_until(lambda: engine_of(llm).load().running)
        family[victim].kill()
        with pytest.raises(EngineError, match=rf"A rank has died \(process {family[victim].pid} on .*killed"):
            list(stream)
        wait_for_the_end(family)
        with pytest.raises(EngineError, match="A rank has died"):
            llm.generate("Hi")


@pytest.mark.parametrize("victim", [1, -1], ids=["rank", "mpiexec"])
def test_an_idle_engine_learns_of_a_death(tiny_model, victim):
    with LLM(tiny_model, **EXACT, ranks=2) as llm:
        family = family_of(llm)
        family[victim].kill()
        wait_until(lambda: engine_of(llm).failure)
        wait_for_the_end(family)


def test_a_rank_that_raises_in_a_step_ends_the_job_and_is_told_of_once(command, tmp_path):
    lines = (
        "from corewise._engine.parallel.shard_runner import ShardRunner",
        "ShardRunner.step = lambda *_: 1 / 0",
    )
    result = finished([*command, "--ranks", "2"], env=with_rank_one(tmp_path, *lines))
    assert (result.returncode, result.stderr.count("Rank 1 has failed (ZeroDivisionError")) == (2, 1)


def test_ranks_get_no_api_key_and_outlast_a_default_timeout(tiny_model, monkeypatch, caplog):
    monkeypatch.setenv("COREWISE_API_KEY", "secret")
    socket.setdefaulttimeout(0.001)
    try:
        with LLM(tiny_model, **EXACT | {"threads": os.cpu_count()}, ranks=2) as llm:
            assert not any("COREWISE_API_KEY" in process.environ() for process in family_of(llm))
    finally:
        socket.setdefaulttimeout(None)
    assert "more threads than cores" in caplog.text


def test_ranks_with_other_code_than_their_caller_are_refused(tiny_model, monkeypatch):
    monkeypatch.setattr("corewise._engine.parallel.driver.code_digest", lambda: "another")
    with pytest.raises(CorewiseError, match=r"Rank 0 on .* another version of corewise"):
        LLM(tiny_model, **EXACT, ranks=2)


def test_a_rank_that_hangs_ends_the_job(tiny_model):
    with LLM(tiny_model, **EXACT, ranks=2) as llm:
        family = family_of(llm)
        family[1].suspend()
        with pytest.raises(EngineError, match="Rank 1 has not answered for 10 s"):
            llm.generate("Hi")
        wait_for_the_end(family)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_ranks_that_are_starting_end_with_their_caller(command, number, status):
    with started([*command, "--ranks", "2", "--batch-window-ms", "60000"]) as process:
        family = whole_family(process)
        os.kill(process.pid, number)
        assert process.wait(60) == status
        wait_for_the_end(family)
        assert "Traceback" not in process.stderr.read()


def test_a_rank_that_dies_before_mpi_starts_ends_the_others(command, tmp_path):
    seen = tmp_path / "seen"
    waiting = "import time", f"while not os.path.exists({str(seen)!r}): time.sleep(0.05)", "time.sleep(2)"
    with started([*command, "--ranks", "2"], env=with_rank_one(tmp_path, *waiting, "os._exit(1)")) as process:
        try:
            family = whole_family(process)
        finally:
            seen.touch()
        assert process.wait(START_S / 2) == 2
        assert "error: The ranks" in process.stderr.read()
        wait_for_the_end(family)


@pytest.mark.parametrize(
    ("victim", "number", "status"), [(-1, signal.SIGKILL, 1), (0, signal.SIGKILL, -9), (0, signal.SIGINT, 0)]
)
def test_a_server_and_its_ranks_end_together(tiny_model, victim, number, status):
    command = [
        sys.executable,
        "-m",
        "corewise",
        "serve",
        str(tiny_model),
        "--port",
        "0",
        "--ranks",
        "2",
        *FLAGS,
    ]
    with started(command) as process:
        assert any(line.startswith("Serving") for line in process.stderr)
        family = [psutil.Process(process.pid), *whole_family(process)]
        family[victim].send_signal(number)
        assert process.wait(60) == status
        assert process.stderr.read().count("A rank has died") == (status == 1)
        wait_for_the_end(family)


def test_too_many_ranks_are_refused_before_any_starts(tiny_model, monkeypatch):
    monkeypatch.setattr("subprocess.Popen.__init__", lambda *_, **__: pytest.fail("mpiexec was started"))
    with pytest.raises(CorewiseError, match="Use at most 4"):
        LLM(tiny_model, ranks=5)
