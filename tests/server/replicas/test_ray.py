"""`corewise.ray`. Only the last test needs Ray."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from corewise import CorewiseError, EngineError
from corewise._engine.api.llm import model_of
from corewise._engine.config import EngineConfig
from corewise._server.http import Access
from corewise._server.replicas.ray import AsgiResponse, Replica
from corewise.ray import build_app
from support.engine import held, wait_until

ARGS = {"model": "a/model", "threads": 2}


@pytest.fixture
def built(monkeypatch):
    """What `build_app` would hand to Ray: the deployment's options, and the replica's arguments."""
    serve = SimpleNamespace(
        deployment=lambda _, **options: SimpleNamespace(bind=lambda *given: (options, given))
    )
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(serve=serve))
    return build_app


def test_text_from_a_command_line_is_read_as_each_keyword_needs(built):
    given = {"model": "7", "threads": "4", "speculate": "3", "prefix_cache": "false", "kv_memory": "4GiB"}
    options, (config, name, *_) = built(given | {"revision": "123", "deployment": '{"num_replicas": 3}'})
    read = {"threads": 4, "speculate": 3, "prefix_cache": False, "revision": "123"}
    assert config == EngineConfig(**given | read, numa="off")
    assert (name, options["num_replicas"], options["ray_actor_options"]) == ("7", 3, {"num_cpus": 4})


def test_replicas_choose_no_socket_unless_told_to(built):
    assert [built(args)[1][0].numa for args in (ARGS, ARGS | {"numa": "auto"})] == ["off", "auto"]


def test_replicas_get_no_key(built, monkeypatch):
    monkeypatch.setenv("COREWISE_API_KEY", "one,secret")
    *_, access = built(ARGS)[1]
    assert access.key_id("Bearer secret") == Access(keys=["secret"]).key_id("Bearer secret")
    assert "secret" not in repr(vars(access))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"threads": None}, "needs model, and threads"),
        ({"threads": "many"}, "threads must be"),
        ({"treads": 2}, "not 'treads'"),
        ({"ranks": 2}, "ranks"),
        ({"kv": "int3"}, "kv must be"),
        ({"served_model_name": ""}, "served_model_name"),
        ({"allow_origin": [1]}, "allow_origin"),
        ({"deployment": "two"}, "deployment must be"),
        ({"deployment": {"ray_actor_options": 2}}, "ray_actor_options must be"),
    ],
)
def test_mistakes_are_refused_before_anything_is_deployed(built, changes, cause):
    with pytest.raises(CorewiseError, match=cause):
        built(ARGS | changes)


@pytest.mark.skipif(sys.platform != "linux", reason="needs the clock of another thread")
def test_a_replica_whose_engine_is_stuck_fails_its_health_check(llm, monkeypatch):
    def is_healthy():
        with suppress(EngineError):
            asyncio.run(replica.check_health())
            return True
        return False

    context = SimpleNamespace(get_assigned_resources=lambda: {"CPU": 2})
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get_runtime_context=lambda: context))
    monkeypatch.setattr("corewise._server.replicas.ray.LoadedModel", lambda _: model_of(llm))
    monkeypatch.setattr("corewise._server.replicas.ray.limit_gil_holds", lambda: None)
    replica = Replica(EngineConfig(**ARGS), "tiny", 0, Access())
    with held(llm):
        assert is_healthy()
        stream = llm.stream([{"role": "user", "content": "Hi"}], max_tokens=2)
        wait_until(lambda: not is_healthy(), 20)
    list(stream)
    assert is_healthy()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(CorewiseError, match=r"pip install '\.\[ray\]'"):
        build_app(ARGS)


def test_the_application_sees_no_prefix_and_a_cancellation_as_a_hang_up():
    seen = []

    async def app(scope, receive, send):
        seen.extend([scope["path"], (await receive())["type"]])

    async def cancelled():
        scope = {"path": "/llm/health", "root_path": "/llm"}
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(AsgiResponse(app)(scope, asyncio.Event().wait, None), 0.01)

    asyncio.run(cancelled())
    assert seen == ["/health", "http.disconnect"]


# Ray asks cloud metadata addresses where it runs even with its usage reports off. So it gets a network of
# its own, with only loopback, and processes that all end with the first.
_ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


@pytest.mark.cluster
def test_two_replicas_serve_the_openai_client(tiny_model):
    pytest.importorskip("ray")
    if (
        not (shutil.which("unshare") and shutil.which("ip"))
        or subprocess.run([*_ISOLATED, "true"]).returncode
    ):
        pytest.skip("needs unshare, ip and user namespaces")
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this takes loopback for the node's address
        "COREWISE_API_KEY": "one,two",
        "PYTHONPATH": os.pathsep.join(
            [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
        ).rstrip(":"),
    }
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for Ray's sockets
        script = [sys.executable, "-m", "support.ray_cluster", tiny_model, folder]
        command = [*_ISOLATED, "sh", "-c", 'ip link set lo up && "$@"', "sh", *script]
        subprocess.run(command, env=os.environ | variables | {"HOME": folder}, check=True, timeout=300)
        answered = json.loads(Path(folder, "answered.json").read_text())
    print(f"requests answered by each replica: {answered}")
    assert len(answered) == 2
    assert min(answered) > 0
    assert sum(answered) == 30
