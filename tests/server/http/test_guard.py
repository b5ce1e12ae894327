import asyncio
import json
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corewise import CorewiseError
from corewise._server.http import Access, BodyLimits, Guard
from corewise._server.http import body as json_body
from corewise._server.http.body import json_shape, loads_yielding
from corewise._server.http.static import StaticSite

HANG_UP = {"type": "http.disconnect"}
LISTED = "https://app.example.com"


@dataclass
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


async def echo(scope, receive, send):
    seen = {"state": scope["state"], "body": (await receive())["body"].decode("latin-1")}
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(seen).encode()})


def chunk(body, more=False):
    return {"type": "http.request", "body": body, "more_body": more}


def call(app, path="/v1/x", method="POST", *, messages=None, receive=None, repeated=(), **headers):
    """One request, in process. None if nothing was answered."""
    fields = [*({"host": "localhost:8000"} | headers).items(), *repeated]
    encoded = [(name.replace("_", "-").encode(), value.encode()) for name, value in fields]
    scope = {"type": "http", "method": method, "path": path, "headers": encoded, "state": {"kept": 1}}
    waiting, sent = iter([chunk(b"")] if messages is None else messages), []

    async def scripted():
        return next(waiting)

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, receive or scripted, send))
    if not sent:
        return None
    start, body = sent
    return Reply(start["status"], {k.decode(): v.decode() for k, v in start["headers"]}, body["body"])


def guard(address="127.0.0.1", limits=None, **rules):
    return Guard(echo, Access(address, **rules), open_paths={"/health"}, limits=limits)


@pytest.mark.parametrize(
    ("host", "on_loopback", "on_network"),
    [
        *[
            (host, 200, 200)
            for host in ("localhost", "LocalHost.:1", "a.localhost", "127.0.0.2:80", "[::1]:9")
        ],
        *[(host, 200, 200) for host in ("chat.example.com:8443", "a.b.example.org")],
        *[
            (host, 403, 200)
            for host in ("192.0.2.7:8000", "[2001:db8::1]", "llm:8000", "llm.svc.cluster.local")
        ],
        *[(host, 403, 403) for host in ("example.net", "localhost.example.net", "127.0.0.1.example.net")],
        *[(host, 403, 403) for host in ("example.org", "notexample.org", "a.chat.example.com")],
        *[(host, 403, 403) for host in ("", ".", "localhost/health?", "a@localhost", "localhost:x", "é")],
    ],
)
def test_hosts(host, on_loopback, on_network):
    hosts = ["Chat.example.com", "*.example.org"]
    assert call(guard("::1", hosts=hosts), host=host).status == on_loopback
    assert call(guard("0.0.0.0", hosts=hosts), host=host).status == on_network


def test_a_star_allows_every_host_and_origin():
    reply = call(guard(hosts=["*"], origins=["*"]), host="example.net", origin=LISTED)
    assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, LISTED)


def test_a_second_host_header_is_refused():
    assert call(guard(), repeated=[("host", "example.net")]).status == 403


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("http://localhost:8000", "localhost:8000", 200),
        ("https://localhost", "localhost:443", 200),
        ("http://localhost:3000", "localhost:8000", 403),
        ("http://app.example.com", "localhost", 403),
        (f"{LISTED}.example.net", "localhost", 403),
        ("null", "localhost", 403),
    ],
)
@pytest.mark.parametrize("method", ["POST", "OPTIONS"])
def test_of_unlisted_origins_only_our_own_passes(origin, host, status, method):
    reply = call(guard(origins=[LISTED]), method=method, origin=origin, host=host)
    assert reply.status == status
    assert "access-control-allow-origin" not in reply.headers


def test_a_listed_origin_gets_a_preflight_and_can_read_refusals():
    app = guard(keys=["k"], origins=["https://App.example.com:443/"])
    preflight = call(app, method="OPTIONS", origin=LISTED, access_control_request_headers="authorization")
    assert (preflight.status, preflight.body) == (200, b"")
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    refused = call(app, origin=LISTED)
    assert refused.status == 401
    assert {reply.headers["access-control-allow-origin"] for reply in (preflight, refused)} == {LISTED}


def test_the_application_learns_which_key_was_used():
    app = guard(keys=["first", "second\n"])
    first, second = (
        call(app, authorization=each).json["state"] for each in ("Bearer first", "bearer  second")
    )
    assert first["kept"] == 1
    assert first["key_id"] != second["key_id"] == Access(keys=["second"]).key_id("Bearer second")
    assert call(app, "/health", "GET").json["state"]["key_id"] is None
    assert call(guard(), authorization="Bearer unused").json["state"]["key_id"] is None


@pytest.mark.parametrize(
    "offered", ["", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer é"]
)
def test_a_wrong_key_is_refused_before_the_body_is_read(offered):
    reply = call(guard(keys=["secret"]), authorization=offered, messages=[])
    assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    assert reply.json["error"]["code"] == "invalid_api_key"
    assert b"secre" not in reply.body


@pytest.mark.parametrize(
    "request_line", ["GET /", "GET /health/", "GET /health/../x", "POST /health", "OPTIONS /x"]
)
def test_only_reading_an_open_path_needs_no_key(request_line):
    method, path = request_line.split()
    assert call(guard(keys=["k"]), path, method).status == 401


@pytest.mark.parametrize(
    "rules",
    [
        {"keys": [""]},
        {"keys": ["two words"]},
        {"hosts": ["https://example.com"]},
        {"hosts": ["*example.com"]},
        {"origins": ["example.com"]},
        {"origins": ["https://example.com/chat"]},
    ],
)
def test_rules_that_could_never_match_are_errors(rules):
    with pytest.raises(CorewiseError, match="must be"):
        Access(**rules)


def test_an_open_server_without_a_key_warns():
    assert all("--api-key" in Access(address).warning() for address in ("0.0.0.0", "::", "", "192.0.2.7"))
    assert "any web page" in Access(origins=["*"]).warning()
    assert not any(Access(address).warning() for address in ("127.0.0.1", "::1", "localhost"))
    assert Access("0.0.0.0", keys=["k"]).warning() is None


def test_size_is_limited_as_declared_and_as_counted():
    app = guard(limits=BodyLimits(max_bytes=4))
    assert call(app, content_length="4", messages=[chunk(b"ab", True), chunk(b"cd")]).json["body"] == "abcd"
    assert call(app, content_length="5", messages=[]).status == 413
    assert call(app, content_length="9" * 5000, messages=[]).status == 413
    assert call(app, messages=[chunk(b"abc", True), chunk(b"de", True)]).status == 413


def test_the_body_of_a_request_that_needs_no_key_is_not_read():
    assert call(guard(keys=["k"]), "/health", "GET", content_length="9", messages=[]).json["body"] == ""


def test_a_body_may_take_half_of_what_others_leave_until_they_are_answered():
    statuses = []

    async def with_others_meanwhile(scope, receive, send):
        if scope["path"] == "/first":
            for size in (4, 3, 0):
                other = await asyncio.to_thread(call, app, messages=[chunk(b"", True), chunk(b"x" * size)])
                statuses.append((other.status, other.headers.get("retry-after")))
        await echo(scope, receive, send)

    app = Guard(with_others_meanwhile, Access(), limits=BodyLimits(is_json=False, memory_bytes=10))
    assert call(app, "/first", messages=[chunk(b"ab", True), chunk(b"cd")]).status == 200
    assert statuses == [(429, "1"), (200, None), (200, None)]
    assert call(app, messages=[chunk(b"abc", True), HANG_UP]) is None
    assert call(app, messages=[chunk(b"abcd", True), chunk(b"ef")]).status == 429
    assert call(app, messages=[chunk(b"abcde")]).status == 200


def test_json_counts_for_what_it_takes_once_parsed():
    app = guard(limits=BodyLimits(memory_bytes=10_000))
    text, arrays = (json.dumps(value).encode() for value in (["a" * 400], [[]] * 100))
    assert [call(app, messages=[chunk(body)]).status for body in (text, arrays)] == [200, 429]


def test_a_trickle_times_out():
    async def trickle():
        await asyncio.sleep(0.001)
        return chunk(b" ", True)

    reply = call(guard(limits=BodyLimits(timeout_s=0.05)), receive=trickle)
    assert (reply.status, reply.headers["connection"]) == (408, "close")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
def test_nesting_is_limited_in_every_encoding_that_json_reads(encoding):
    def nested(depth):
        return [chunk(('\n["∀",' + "[" * (depth - 1) + "]" * depth).encode(encoding))]

    assert call(guard(), messages=nested(64)).status == 200
    assert (
        call(guard(), messages=nested(65), content_type="image/png").json["error"]["code"] == "json_too_deep"
    )


def test_nesting_is_not_limited_where_no_json_is_parsed():
    assert call(guard(limits=BodyLimits(is_json=False)), messages=[chunk(b"[" * 65)]).status == 200


def shape_of(value):
    if isinstance(value, str):
        return 0, 0, 1, sum(map(value.count, "[{,"))
    if not isinstance(value, list | dict):
        return 0, 0, 0, 0
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    depths, values, nodes, quoted = zip((0, 0, 0, 0), *map(shape_of, parts), strict=True)
    return 1 + max(depths), max(len(value), 1) + sum(values), 1 + sum(nodes), sum(quoted)


TEXT = st.text('[]{},"\\a', max_size=6)
VALUES = st.recursive(
    TEXT | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=12,
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(VALUES, max_size=3), st.integers(1, 50))
def test_the_shape_is_that_of_the_parsed_value_wherever_chunks_end(value, chunk_bytes):
    body = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_CHUNK_BYTES", chunk_bytes)
        assert json_shape(body) == shape_of(value)
    assert repr(loads_yielding(body.ljust(2**15))) == repr(value)


def test_depth_of_what_is_not_json():
    assert json_shape(b"\x89PNG" + b"[" * 100).depth == json_shape(b"").depth == 0
    assert json_shape(b"[" * 10**6).depth == 10**6
    assert json_shape(b'["' + b'\\"[' * 10**6).depth == 1


def test_a_disconnect_reaches_the_application_unless_the_body_is_unfinished():
    received = []

    async def listen(scope, receive, send):
        received.extend([await receive(), await receive()])

    call(Guard(listen, Access()), messages=[chunk(b"{", True), HANG_UP])
    assert received == []
    call(Guard(listen, Access()), messages=[chunk(b"{}"), HANG_UP])
    assert received == [chunk(b"{}"), HANG_UP]


def test_lifespan_passes_and_websockets_do_not():
    events = []

    async def record(event, *_):
        events.append(event["type"])

    for kind in ("lifespan", "websocket"):
        asyncio.run(Guard(record, Access())({"type": kind}, None, record))
    assert events == ["lifespan", "websocket.close"]


def test_a_site_serves_its_own_files_and_nothing_else(tmp_path):
    for name in ("index.html", "app.js", "notes.txt"):
        (tmp_path / name).write_text(name)
    site = StaticSite(echo, tmp_path)
    app = Guard(site, Access(keys=["k"]), open_paths=site.paths)
    page, script = call(app, "/", "GET"), call(app, "/app.js", "HEAD")
    assert (page.body, page.headers["x-content-type-options"]) == (b"index.html", "nosniff")
    assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert (script.body, script.headers["content-length"]) == (b"", "6")
    assert script.headers["content-type"].startswith("text/javascript")
    assert call(app, "/", "GET", if_none_match=page.headers["etag"]).status == 304
    assert call(app, "/", "GET", if_none_match=script.headers["etag"]).status == 200
    statuses = [call(app, path, "GET", origin=LISTED).status for path in ("/app.js", "/", "/other.js")]
    assert statuses == [200, 403, 403]
    for path in ("/notes.txt", f"/../{tmp_path.name}/app.js"):
        assert "state" in call(app, path, "GET", authorization="Bearer k").json
