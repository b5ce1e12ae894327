"""A draft model that nobody has named."""

import logging
import shutil
import threading

import pytest
from huggingface_hub import constants

from corewise import LLM
from corewise._engine.api import draft_search, loading
from corewise._engine.api.loading import ModelSource, with_draft, within_memory
from corewise._engine.config import EngineConfig
from support.engine import engine_of
from support.gguf_files import WIDE, write_gguf
from support.mock_hub import NAME, Hub
from support.models import BASE, write_model
from support.tokenizer import write_sentencepiece_tokenizer

COMMIT = "c" * 40


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny-9b-chat", num_hidden_layers=6)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Empty caches, limits that suit tiny models, and a hub that counts its downloads."""
    hub = Hub()
    url = f"http://127.0.0.1:{hub.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    monkeypatch.setattr(
        "corewise._models.convert.loading.weights_folder", weights := lambda: tmp_path / "weights"
    )
    monkeypatch.setattr(draft_search, "weights_folder", weights)
    monkeypatch.setattr(draft_search, "_LEAST_WEIGHTS", 1000)
    monkeypatch.setattr(draft_search, "_LARGEST_SHARE", 0.6)
    threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
    yield hub
    hub.stop()


@pytest.fixture
def cached(tmp_path):
    """Makes the folder of a repository's snapshot."""

    def folder_of(repo_id):
        root = tmp_path / "hub" / f"models--{repo_id.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs" / "main").write_text(COMMIT)
        (root / "snapshots" / COMMIT).mkdir(parents=True)
        return root / "snapshots" / COMMIT

    return folder_of


def found(target, **options):
    models = with_draft(ModelSource.open(target), EngineConfig(target, **options))
    return models[1].checkpoint.name if models[1:] else None


def test_the_nearest_name_is_found_past_every_unsuitable_model(target, cached, monkeypatch):
    monkeypatch.setattr("corewise._checkpoints.hub.Snapshot.__init__", None)  # the only way to the hub
    write_model(cached("a/tiny-1b"))
    write_model(cached("z/tiny-1b-chat"))
    write_model(cached("a/tiny-8b-chat"), num_hidden_layers=5, stored_as="float16")
    write_sentencepiece_tokenizer(write_model(cached("b/tiny-1b-chat"), num_hidden_layers=1))
    (write_model(cached("c/tiny-1b-chat"), num_hidden_layers=1) / "config.json").write_text("[")
    (write_model(cached("d/tiny-1b-chat"), num_hidden_layers=1) / "tokenizer.json").unlink()
    (cached("e/tiny-1b-chat") / "tiny-chat.gguf").write_bytes(b"GGUF" + bytes(9999))
    weights = write_model(cached("f/tiny-1b-chat")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    shutil.rmtree(cached("g/tiny-1b-chat"))
    assert found(target) == "z/tiny-1b-chat"


def test_a_gguf_is_found(target, cached):
    path = write_gguf(
        cached("a/tiny-GGUF") / "tiny.gguf", "F16", **{key: BASE[key] for key in WIDE if key in BASE}
    )
    assert found(target) == str(path)


@pytest.mark.parametrize(
    "options", [{"draft": "off"}, {"speculate": "off"}, {"speculate": 3}, {"kv_memory": 10**7}, {"ranks": 2}]
)
def test_none_is_looked_for_under_these_options(target, cached, options):
    write_model(cached("a/tiny"))
    assert found(target, **options) is None


def test_it_is_named_in_the_log_changes_no_token_and_shares_its_converted_weights(target, cached, caplog):
    write_model(cached("a/tiny"))
    keywords = {"seed": 1, "max_tokens": 30}
    with caplog.at_level(logging.INFO, "corewise"), LLM(target) as llm, LLM(target, draft="off") as plain:
        assert llm.weight_bytes > plain.weight_bytes
        assert llm.generate([5, 6], **keywords).token_ids == plain.generate([5, 6], **keywords).token_ids
    assert "drafts with a/tiny" in caplog.text
    constants.HF_HUB_OFFLINE = True
    assert ModelSource.open("a/tiny").loader(EngineConfig("a/tiny")).is_converted


def test_a_long_conversion_needs_consent_or_the_target_s_to_hide_behind(
    target, tmp_path, monkeypatch, cached
):
    monkeypatch.setattr(draft_search, "_QUICK_CONVERSION_WEIGHTS", 0)
    write_model(cached("a/tiny"))
    assert found(target) == "a/tiny"
    LLM(target, draft="off").close()
    assert (found(target), found(target, draft="auto")) == (None, "a/tiny")
    LLM(folder := write_model(tmp_path / "once-run")).close()
    assert found(target) == str(folder.resolve())


def test_one_that_fails_to_load_is_left_out(target, cached, caplog):
    write_model(cached("a/tiny"), edit=lambda tensors: tensors["model.norm.weight"].fill(float("nan")))
    with LLM(target) as llm:
        assert engine_of(llm).core._draft is None
        assert llm.generate([5], max_tokens=3, ignore_eos=True).finish_reason == "length"
    assert "runs without a draft model" in caplog.text


def test_one_that_would_shorten_the_context_is_left_out(target, cached, monkeypatch):
    write_model(cached("a/tiny"))
    alone = within_memory(EngineConfig(target, max_batch_sequences=1), 10**10, "one")
    with LLM(target, draft="auto", kv_memory=alone.kv_memory) as llm:
        assert (engine_of(llm).core._draft, llm.max_context) == (None, alone.max_context)
    monkeypatch.setattr(loading, "_KV_HEADROOM", 1e9)
    with LLM(target) as llm:
        assert engine_of(llm).core._draft is None


def test_only_auto_downloads_the_known_one(target, tmp_path, hub, monkeypatch, caplog):
    assert found(target, draft="auto") is None
    assert "No small model of its series is known" in caplog.text
    hub.publish(write_model(tmp_path / "published"))
    monkeypatch.setattr(draft_search, "KNOWN_DRAFTS", {("llama", 320): NAME})
    assert (found(target), hub.downloads) == (None, [])
    with LLM(target, draft="auto") as llm:
        assert engine_of(llm).core._draft
    assert found(target) == NAME
