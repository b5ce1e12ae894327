"""Starting, restarting and giving up, with a few lines of Python in place of each instance."""

import json
import os
import signal
import sys

import psutil
import pytest

from corewise import CorewiseError, EngineError
from corewise._runtime.processes import ChildProcess
from corewise._server.replicas import Supervisor, supervisor
from corewise._server.replicas.supervisor import ReplicaConfig
from support.engine import wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")

# It notes what it was given in the file that is its model, and fails while that has a neighbour `broken`.
_STAND_IN = """
import json, os, sys, threading, time
(arguments, *_), token, folder = json.loads(input())
shown = [*sys.orig_argv, *os.environ.values()]
given = {"token": token, "folder": folder, "mode": os.stat(folder).st_mode, "shown": shown}
print(json.dumps(given), file=open(arguments["model"], "a"), flush=True)
if os.path.exists(arguments["model"] + ".broken"):
    print(json.dumps(["error", "The model is gone."]))
    sys.exit(1)
def pause_while(suffix):
    while os.path.exists(arguments["model"] + suffix):
        time.sleep(0.001)
def beat():
    while not time.sleep(0.005):
        pause_while(".stuck")
        os.write(1, b'["heartbeat", null]\\n')
pause_while(".loading")
print(json.dumps(["request", "GET /"]), json.dumps(["ready", 1]), sep="\\n", flush=True)
threading.Thread(target=beat, daemon=True).start()
sys.stdin.read()
"""


@pytest.fixture
def orders(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "COMMAND", [sys.executable, "-S", "-c", _STAND_IN])
    monkeypatch.setattr(supervisor, "FIRST_DELAY_S", 0.001)
    return [ReplicaConfig({"model": str(tmp_path / name)}, "tiny", 0) for name in "ab"]


def starts(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_secrets_are_private_and_nothing_is_left(orders, tmp_path, monkeypatch):
    monkeypatch.setenv("COREWISE_API_KEY", "the-key")
    log = []
    with Supervisor(orders, log=log.append) as fleet:
        (given,) = starts(tmp_path / "a")
        assert fleet.ready()[0].token == given["token"] != fleet.ready()[1].token
        assert not [text for text in given["shown"] if "the-key" in text or given["token"] in text]
        assert given["mode"] & 0o777 == 0o700
    assert log == ["GET / instance=0", "GET / instance=1"]
    assert not any(map(psutil.pid_exists, fleet.pids))
    assert not os.access(given["folder"], os.F_OK)


@pytest.mark.parametrize(("number", "was_killed"), [("SIGKILL", True), ("SIGUSR1", False)])
def test_an_instance_that_ends_is_replaced(orders, number, was_killed):
    with Supervisor(orders) as fleet:
        first, second = fleet.ready()
        os.kill(fleet.pids[1], getattr(signal, number))
        wait_until(lambda: fleet.ready()[-1] not in (first, second))
        assert (fleet.ready()[0], fleet.restarts, second.was_killed) == (first, [0, 1], was_killed)


@pytest.fixture
def quick_watchdog(monkeypatch):
    monkeypatch.setattr(supervisor, "HEARTBEAT_S", 0.03)


@pytest.mark.usefixtures("quick_watchdog")
def test_a_stopped_instance_is_killed_and_replaced(orders, caplog):
    with Supervisor(orders) as fleet:
        (first, second), pid = fleet.ready(), fleet.pids[1]
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: fleet.ready()[-1] not in (first, second))
        assert (fleet.restarts, second.was_killed, psutil.pid_exists(pid)) == ([0, 1], False, False)
    assert "It was frozen" in caplog.messages[0]


@pytest.mark.usefixtures("quick_watchdog")
def test_a_silent_instance_gets_no_requests_until_it_recovers(orders, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "FROZEN_BEATS", 10**6)
    with Supervisor(orders) as fleet:
        first, second = fleet.ready()
        (tmp_path / "b.stuck").touch()
        wait_until(lambda: fleet.ready() == [first])
        (tmp_path / "b.stuck").unlink()
        wait_until(lambda: fleet.ready() == [first, second])


@pytest.mark.usefixtures("quick_watchdog")
def test_a_slow_load_is_waited_for_unless_it_is_stopped(orders, tmp_path, monkeypatch):
    looks, is_stopped = [], ChildProcess.is_suspended.fget
    monkeypatch.setattr(ChildProcess, "is_suspended", property(lambda p: looks.append(p) or is_stopped(p)))
    with Supervisor(orders[:1]) as fleet:
        (tmp_path / "a.loading").touch()
        os.kill(fleet.pids[0], signal.SIGKILL)
        wait_until(lambda: fleet.restarts != [0] and len(looks) > 2 * supervisor.FROZEN_BEATS)
        assert fleet.restarts == [1]
        os.kill(fleet.pids[0], signal.SIGSTOP)
        (tmp_path / "a.loading").unlink()
        wait_until(fleet.ready)
        assert fleet.restarts == [2]


@pytest.mark.parametrize("broken", ["a", "b"])
def test_a_first_start_that_fails_ends_all(orders, tmp_path, broken):
    (tmp_path / f"{broken}.broken").touch()
    fleet = Supervisor(orders)
    with pytest.raises(CorewiseError, match=r"cannot start\. The model is gone"), fleet:
        pass
    assert (tmp_path / "b").exists() == (broken == "b")
    assert not any(map(psutil.pid_exists, fleet.pids))


def test_restarts_back_off_and_end(orders, tmp_path, caplog):
    with Supervisor(orders[:1]) as fleet:
        (tmp_path / "a.broken").touch()
        fleet.check()
        os.kill(fleet.pids[0], signal.SIGKILL)
        wait_until(lambda: not fleet.expects_more())
        with pytest.raises(EngineError, match="No instance is left"):
            fleet.check()
    *warnings, last = caplog.messages
    assert [text.split(" in ")[1].split()[0] for text in warnings] == [
        "0.001",
        "0.002",
        "0.004",
        "0.008",
        "0.016",
    ]
    assert last == "Instance 0 is given up after 5 failed starts. The model is gone."


def test_nothing_is_restarted_while_the_server_drains(orders):
    with Supervisor(orders[:1]) as fleet:
        fleet.retire()
        os.kill(fleet.pids[0], signal.SIGTERM)
        wait_until(lambda: not fleet._monitors[0].is_alive())
        fleet.check()
        assert (fleet.ready(), fleet.restarts) == ([], [0])
