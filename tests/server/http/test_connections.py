"""A small application in a process of its own, which may open 128 files, before clients that stall."""

import select
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import httpx
import pytest

from support.server import refusal

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals and limits")

_SERVER = """
import os, resource, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
sys.modules["uvloop"] = None
from corewise._server.http import Access, Guard, asgi, listening

async def app(scope, receive, send):
    body = (await receive())["body"]
    if scope["path"] == "/stream":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"begun", "more_body": True})
        await asgi.hang_up(receive)
    else:
        await asgi.respond(send, 200, {}, bytes(2**23) if scope["path"] == "/large" else body)

exec(sys.argv[1])
listener = listening.bind("127.0.0.1", 0)
url = listening.listen(listener)
server = listening.HttpServer(Guard(app, Access(), open_paths={"/health"}))
listening.run(server, listener, on_ready=lambda: print(url, flush=True))
"""
FAST_CLOCK = "time.monotonic = lambda: 100 * time.perf_counter()"
FILES_IN_USE = "files = [os.dup(0) for _ in range(96)]"
UVLOOP = "del sys.modules['uvloop']"

HALF_A_HEADER = b"GET /health HTTP/1.1\r\nhost: localhost\r\nx: "
WHOLE = HALF_A_HEADER + b"y\r\n\r\n"
HALF_A_BODY = b"POST / HTTP/1.1\r\nhost: localhost\r\ncontent-length: 1000000\r\n\r\n{"
REFUSED_BODY = HALF_A_BODY.replace(b"localhost", b"other.example")
STREAM = b"GET /stream HTTP/1.1\r\nhost: localhost\r\n\r\n"


class Running:
    def __init__(self, process, log, stack):
        self.process, self.log, self._stack = process, log, stack
        self.url = httpx.URL(process.stdout.readline().strip())

    def connect(self, data):
        connection = self._stack.enter_context(socket.create_connection((self.url.host, self.url.port), 30))
        connection.sendall(data)
        return connection

    def request(self, method, path, **options):
        return httpx.request(method, self.url.join(path), timeout=30, trust_env=False, **options)


@pytest.fixture
def start(tmp_path):
    @contextmanager
    def started(setup=""):
        command, log = [sys.executable, "-c", _SERVER, setup], tmp_path / "log"
        with (
            log.open("w") as stderr,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process,
            ExitStack() as stack,
        ):
            stack.callback(process.kill)
            yield Running(process, log, stack)

    return started


def is_closed(connection, drip=b""):
    """Reads to the end, for at most 200 pauses of 50 ms, after each of which it sends `drip`."""
    connection.settimeout(0.05)
    for _ in range(200):
        try:
            connection.sendall(drip)
            if not connection.recv(65_536):
                return True
        except TimeoutError:
            pass
        except ConnectionError:
            return True
    return False


def is_still_streaming(connection):
    has_begun = b"begun" in connection.recv(65_536)
    return has_begun and not select.select([connection], [], [], 0)[0]


@pytest.mark.parametrize(
    ("sent", "drip"),
    [(b"", b""), (HALF_A_HEADER, b"y"), (WHOLE + HALF_A_HEADER, b"y"), (REFUSED_BODY, b" ")],
    ids=["nothing", "a header", "a second header", "a refused body"],
)
def test_a_client_that_sends_no_request_times_out_and_one_that_waits_does_not(start, sent, drip):
    with start(FAST_CLOCK) as server:
        stream = server.connect(STREAM)
        assert is_closed(server.connect(sent), drip)
        assert is_still_streaming(stream)


@pytest.mark.parametrize(
    ("setup", "sent"),
    [
        ("", b""),
        ("", WHOLE),
        ("", HALF_A_BODY),
        (FILES_IN_USE, b""),
        pytest.param(UVLOOP, b"", marks=pytest.mark.skipif(not find_spec("uvloop"), reason="needs uvloop")),
    ],
    ids=["silent", "kept alive", "half a body", "files run out first", "uvloop"],
)
def test_more_idle_connections_than_files_keep_nobody_out(start, setup, sent):
    with start(setup) as server:
        stream = server.connect(STREAM)
        for _ in range(150):
            server.connect(sent)
        assert server.request("GET", "/health").status_code == 200
        assert server.request("POST", "/", content=b"hello").content == b"hello"
        assert is_still_streaming(stream)
        (warning,) = server.log.read_text().splitlines()
        assert "ulimit -n" in warning


def test_clients_that_read_nothing_keep_nobody_out(start):
    with start("resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))") as server:
        for _ in range(24):
            server.connect(STREAM.replace(b"stream", b"large") * 2)
        assert server.request("GET", "/health").status_code == 200


def test_requests_in_progress_leave_room_for_health_and_refusals(start):
    with start() as server:
        statuses = [server.connect(STREAM).recv(12)[-3:] for _ in range(130)]
        assert statuses == [b"200"] * 56 + [b"429"] * 74
        assert server.request("GET", "/health").status_code == 200
        assert "connections" in refusal(server.request("POST", "/"), 429)["message"]


def test_the_soft_limit_on_files_is_raised(start):
    with start("resource.setrlimit(resource.RLIMIT_NOFILE, (32, 128))") as server:
        assert {server.connect(STREAM).recv(12) for _ in range(40)} == {b"HTTP/1.1 200"}


def test_a_half_sent_body_does_not_hold_up_sigterm_and_one_that_ends_soon_is_answered(start):
    with start() as server:
        _, ending, idle = (server.connect(sent) for sent in (HALF_A_BODY, HALF_A_BODY, b""))
        server.request("GET", "/health")
        server.process.send_signal(signal.SIGTERM)
        assert is_closed(idle)
        ending.sendall(b" " * 999_999)
        assert ending.recv(12) == b"HTTP/1.1 200"
        assert is_closed(ending)
        assert server.process.wait(30) == 0
        assert server.log.read_text() == ""


def test_a_malformed_body_after_a_refusal_logs_no_traceback(start):
    with start("sys.modules['httptools'] = None") as server:
        connection = server.connect(b"POST / HTTP/1.1\r\nhost: a.b\r\ntransfer-encoding: chunked\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 403"
        connection.sendall(b"not a chunk\r\n")
        assert is_closed(connection)
        assert "Traceback" not in server.log.read_text()
