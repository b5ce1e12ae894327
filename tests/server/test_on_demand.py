"""A server of several models, with real engines."""

import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from corewise import LLM, CorewiseError, EngineError
from corewise._engine.api.kinds import open_model, opener_of
from corewise._engine.config import EngineConfig
from corewise._engine.memory import INTERPRETER_BYTES
from corewise._measure.model_inventory import pull_model, remove_model
from corewise._server import on_demand
from corewise._server.app import create_app
from corewise._server.http import Access
from corewise._server.on_demand import OnDemandPool, PoolConfig, open_pool
from corewise._server.service import ServiceOptions
from support.engine import wait_until
from support.gguf_files import write_gguf
from support.mock_hub import NAME, private_machine, write_ollama_model
from support.models import write_model
from support.server import refusal, serving_app

PATH = "/v1/completions"
SEEDED = {"prompt": "Hello", "max_tokens": 12, "seed": 3, "temperature": 1.0, "ignore_eos": True}


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    return {
        name: str(write_model(tmp_path_factory.mktemp(name), seed=seed)) for seed, name in enumerate("abc")
    }


@pytest.fixture(scope="module")
def alone(named):
    texts = {}
    for name, folder in named.items():
        with LLM(folder, threads=1) as llm:
            texts[name] = llm.generate(**SEEDED).text
    assert len(set(texts.values())) == len(texts)
    return texts


@pytest.fixture(scope="module")
def for_two(named, alone):
    config = EngineConfig(named["a"], kv_memory="1MB")
    size = open_model(opener_of(config), config).plan("a", 10**10).loading_bytes
    return int(INTERPRETER_BYTES + 2.5 * size)


@contextmanager
def serving_pool(named, budget_bytes=None, *, defaults=None, max_queue=256, engine=None, **settings):
    log, config = [], EngineConfig("", **{"kv_memory": "1MB", "threads": 1} | (engine or {}))
    options = ServiceOptions(max_queue, defaults or {})
    with (
        closing(
            OnDemandPool(PoolConfig(named, budget_bytes, **settings), config, options, log.append)
        ) as pool,
        serving_app(create_app(pool, Access(), log=log.append), log) as served,
    ):
        served.pool = pool
        yield served


def text(served, model, **fields):
    response = served.post(PATH, model=model, **SEEDED | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def listed(served):
    return [each["id"] for each in served.http.get("/v1/models").json()["data"]]


def loaded(served):
    return sorted(each["name"] for each in served.http.get("/ps").json()["models"])


def test_three_models_take_turns_in_memory_for_two(named, alone, for_two):
    with serving_pool(named, for_two) as served:
        assert (listed(served), loaded(served)) == (list("abc"), [])
        assert [text(served, name) for name in "ab"] == [alone["a"], alone["b"]]
        first, second = (service.engine.runner for service in served.pool._services())
        assert first.team is second.team
        weights = weakref.ref(first._weights)
        del first, second
        assert (text(served, "c"), loaded(served)) == (alone["c"], ["b", "c"])
        assert weights() is None

        with ThreadPoolExecutor(9) as clients:
            assert list(clients.map(lambda name: text(served, name), "abc" * 6)) == [*alone.values()] * 6
        assert [served.metric("generated_tokens_total", model=name) for name in "abc"] == [7 * 12] * 3
        wait_until(lambda: served.metric("requests_total", model="b", status="200") == 7)
        assert 0 < served.metric("model_memory_bytes") <= for_two - INTERPRETER_BYTES
        assert served.metric("model_loads_total", model="a", outcome="loaded") >= 2


def test_an_idle_model_goes_and_its_counters_stay(named):
    with serving_pool(named, keep_alive_s=0) as served:
        text(served, "a:latest")
        wait_until(lambda: "Unloaded a, since it was idle." in served.log)
        assert (loaded(served), served.metric("generated_tokens_total", model="a")) == ([], 12)


def test_a_request_names_a_served_model_and_nothing_else(named, tiny_model):
    with serving_pool(named) as served:
        for name in (str(tiny_model), named["a"], f"{named['a']}:latest", NAME, "a/../a", "\0", "a" * 10**5):
            error = refusal(served.post(PATH, model=name, prompt="Hi"), 404)
            assert (error["code"], "'a', 'b', 'c'" in error["message"]) == ("model_not_found", True)
        assert refusal(served.post(PATH, prompt="Hi"))["code"] == "missing_required_parameter"
        assert loaded(served) == []


def test_defaults_give_way_to_the_request(named, alone):
    defaults = {"temperature": 0.0, "top_k": 1, "max_tokens": 20}
    with serving_pool({"a": named["a"]}, defaults=defaults) as served:
        greedy = text(served, None, temperature=0)
        assert {text(served, None, temperature=None, seed=seed) for seed in range(3)} == {greedy}
        assert text(served, None, top_k=50) == alone["a"] != greedy
        assert (
            served.post(PATH, model="a", prompt="Hi", ignore_eos=True).json()["usage"]["completion_tokens"]
            == 20
        )


def test_a_failed_load_or_engine_harms_no_other_model(named, alone, tmp_path, caplog, monkeypatch):
    copy = shutil.copytree(named["b"], tmp_path / "secret-place")
    with serving_pool({"a": named["a"], "b": str(copy)}) as served:
        text(served, "a")
        (copy / "model.safetensors").write_bytes(b"damaged")
        for _ in range(2):
            error = refusal(served.post(PATH, model="b", prompt="Hi"), 500)
            assert (error["code"], "secret-place" in error["message"]) == ("model_load_failed", False)
        assert served.metric("model_loads_total", model="b", outcome="failed") == 1
        wait_until(lambda: served.metric("requests_total", model="b", status="500") == 2)
        assert "secret-place" in caplog.text
        shutil.copy(f"{named['b']}/model.safetensors", copy)
        monkeypatch.setattr(on_demand, "RETRY_LOAD_S", 0)
        assert text(served, "b") == alone["b"]

        def fail(*_, **__):
            raise EngineError("It has failed.")

        served.pool._services()[0].engine.runner.step = fail
        assert refusal(served.post(PATH, model="a", prompt="Hi"), 503)["code"] == "engine_stopped"
        assert served.http.get("/health").status_code == 200
        assert [text(served, name) for name in "ba"] == [alone["b"], alone["a"]]
        assert served.metric("model_loads_total", model="b", outcome="loaded") == 1


def test_those_who_wait_for_a_model_are_bounded_and_may_hang_up(named, for_two):
    engine = {"max_batch_sequences": 2}
    with serving_pool(named, for_two, max_queue=0, engine=engine) as served:
        text(served, "a"), text(served, "b")
        with served.pool._services()[0].engine.runner.team._lock:
            busy = [served.send(PATH, model=name, prompt="Hi") for name in "ab"]
            wait_until(lambda: sum(each.requests for each in served.pool.loaded()) == 2)
            waiting = [served.send(PATH, model="c", prompt="Hi") for _ in range(2)]
            wait_until(lambda: served.metric("model_waiting_requests", model="c") == 2)
            refusal(served.post(PATH, model="c", prompt="Hi"), 429)
            for connection in waiting:
                connection.close()
            wait_until(lambda: served.metric("requests_total", model="c", status="499") == 2)
        for connection in busy:
            with connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
        assert loaded(served) == ["a", "b"]


def test_a_named_model_that_could_never_fit_is_refused_at_the_start(named):
    with (
        pytest.raises(CorewiseError, match=r"^a needs .* but 100 MB is available"),
        serving_pool(named, 10**8),
    ):
        pass


def test_a_bad_prompt_cache_is_refused_at_the_start(named, tmp_path):
    (tmp_path / "file").touch()
    config = EngineConfig("", prompt_cache=str(tmp_path / "file"))
    with pytest.raises(CorewiseError, match="prompt_cache"):
        open_pool(PoolConfig(named), config, "", ServiceOptions(), print)


def test_a_budget_beyond_the_machine_gets_a_warning(named, caplog):
    with serving_pool(named, 10**15):
        assert "--max-memory allows" in caplog.text


@pytest.fixture
def hub(named, tmp_path, monkeypatch):
    with private_machine(tmp_path, monkeypatch) as hub:
        hub.publish(shutil.copytree(named["a"], tmp_path / "published"))
        yield hub


def test_with_no_name_all_on_disk_is_served_and_the_hub_is_never_asked(hub, named, alone, tmp_path):
    with serving_pool({}) as served:
        assert listed(served) == []
        refusal(served.post(PATH, model=NAME, prompt="Hi"), 404)
        assert not hub.requests

        LLM(NAME, threads=1).close(), LLM(named["b"], threads=1).close()
        write_ollama_model(tmp_path / "ollama", "library/tiny/1b", write_gguf(tmp_path / "tiny.gguf"))
        other = tmp_path / "hub" / "models--owner--speech" / "snapshots" / ("1" * 40)
        write_model(other, model_type="whisper")
        hub.requests.clear()
        folder = named["b"].rpartition("/")[2].rpartition("\\")[2]
        assert sorted(listed(served)) == sorted([folder, NAME, "tiny:1b"])
        assert [text(served, name) for name in (f"hf.co/{NAME}", folder)] == [alone["a"], alone["b"]]
        assert str(tmp_path) not in served.http.get("/v1/models").text + served.http.get("/ps").text
        refusal(served.post(PATH, model=named["b"], prompt="Hi"), 404)
        assert not hub.requests


def test_a_pull_or_rm_reaches_a_model_that_is_in_memory(hub, named, alone, monkeypatch):
    monkeypatch.setattr(on_demand, "RESCAN_S", 0)
    pull_model(EngineConfig(NAME, threads=1))
    with serving_pool({}) as served:
        assert [text(served, NAME) for _ in range(2)] == [alone["a"]] * 2
        hub.publish(Path(named["b"]))
        pull_model(EngineConfig(NAME, threads=1))
        assert text(served, NAME) == alone["b"]
        assert served.metric("model_loads_total") == 2
        remove_model(NAME)
        refusal(served.post(PATH, model=NAME, prompt="Hi"), 404)
        assert loaded(served) == []


def test_an_allowed_download_is_from_the_hub_even_where_a_folder_has_that_name(
    hub, named, alone, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for folder in (NAME, "owner/private"):
        shutil.copytree(named["b"], folder)
    with serving_pool({}, allows_download=True) as served:
        for name in ("owner/private", "./owner/private", str(tmp_path / "owner/private"), "owner/tiny:../x"):
            refusal(served.post(PATH, model=name, prompt="Hi"), 404)
        with ThreadPoolExecutor(3) as clients:
            assert list(clients.map(lambda name: text(served, name), [NAME] * 3)) == [alone["a"]] * 3
    assert hub.downloads.count("model.safetensors") == 1


def test_a_model_that_would_not_fit_is_not_downloaded(hub):
    with serving_pool({}, 10**8, allows_download=True) as served:
        assert "100 MB is available" in refusal(served.post(PATH, model=NAME, prompt="Hi"), 500)["message"]
    assert "model.safetensors" not in hub.downloads
