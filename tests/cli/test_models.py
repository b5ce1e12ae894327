"""`pull`, `list`, `rm` and `ps`."""

import shutil
import socket

import pytest

from corewise import Embedder
from corewise._checkpoints import open_checkpoint
from corewise._checkpoints.cached_models import known_name
from support.encoders import write_encoder
from support.gguf_files import write_gguf
from support.mock_hub import NAME, private_machine, write_ollama_model
from support.models import write_model
from support.server import MODEL, serving


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with private_machine(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def listed(corewise):
    return lambda *flags: {each["name"]: each for each in corewise("list", "--json", *flags).json["models"]}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_pulled_model_needs_neither_hub_nor_conversion_and_rm_leaves_nothing(
    corewise, hub, listed, tiny_model, tmp_path
):
    assert "no models" in corewise("list").err
    commit = hub.publish(tiny_model)
    first = corewise("pull", NAME)
    assert "Converting" in first.err
    assert first.out.startswith(f"{NAME} is ready, at commit {commit[:7]}: ")
    assert "is up to date" in corewise("pull", f"hf.co/{NAME}").out
    hub.requests.clear()
    status, _, err = corewise("run", NAME, "Hi", "--max-tokens", 1)
    assert (status, "Converting" in err, hub.requests) == (0, False, [])

    (record,) = listed().values()
    downloaded = sum(len(hub.commits[commit][name]) for name in set(hub.downloads))
    (converted,) = (path.stat().st_size for path in tmp_path.glob("cache/weights/*.weights"))
    facts = [record[key] for key in ("name", "kind", "source", "file_bytes", "converted_bytes", "formats")]
    assert facts == [NAME, "chat", "hub", downloaded, converted, ["int4"]]
    assert corewise("list").out.splitlines()[1].split()[:3] == [NAME, "chat", "hub"]

    removal = corewise("rm", NAME, "--json").json
    assert (removal["download_bytes"], removal["converted_bytes"]) == (downloaded, converted)
    assert (listed("--all"), list(tmp_path.glob("hub/models--*"))) == ({}, [])
    assert "no model" in corewise("rm", NAME).refusal


@pytest.mark.symlinks
def test_pull_updates_and_never_takes_the_cache_for_the_latest(corewise, hub, listed, tiny_model, tmp_path):
    hub.publish(tiny_model)
    corewise("pull", NAME)
    before = listed()[NAME]["file_bytes"]
    commit = hub.publish(write_model(tmp_path / "next", seed=1))
    pulled = corewise("pull", NAME, "--json").json
    assert (pulled["commit"], pulled["is_new"]) == (commit, True)
    assert open_checkpoint(NAME, families=["llama"]).origin["revision"] == commit
    assert listed()[NAME]["file_bytes"] == before + (tiny_model / "model.safetensors").stat().st_size
    hub.fault = lambda index: 401
    assert "HTTP 401" in corewise("pull", NAME).refusal


def test_an_embedding_model_is_offered_only_with_the_files_that_say_how_it_pools(
    corewise, hub, listed, tmp_path
):
    hub.publish(write_encoder(tmp_path / "repo", "bert-pooled"))
    assert "Loading" in corewise("pull", NAME).err
    assert (listed()[NAME]["kind"], listed()[NAME]["source"]) == ("embedding", "hub")
    next(tmp_path.glob("hub/*/snapshots/*/modules.json")).unlink()  # as transformers downloads it
    assert listed("--all")[NAME]["kind"] is None
    corewise("pull", NAME)
    assert listed()[NAME]["kind"] == "embedding"
    hub.requests.clear()
    assert (Embedder(NAME).embed("a").shape, hub.requests) == ((48,), [])


@pytest.mark.symlinks
def test_each_gguf_of_a_repository_is_a_model(corewise, hub, listed, tmp_path):
    (tmp_path / "repo" / "small").mkdir(parents=True)
    write_gguf(tmp_path / "repo" / "small" / "m-Q4_0.gguf", "Q4_0")
    write_gguf(tmp_path / "repo" / "m-Q5_0.gguf", "Q5_0")
    hub.publish(tmp_path / "repo")
    corewise("pull", f"{NAME}:Q4_0")
    hub.publish(tmp_path / "repo")  # the first stays behind at its commit
    corewise("pull", f"{NAME}:q5_0")
    assert list(listed()) == [f"{NAME}:m-Q4_0.gguf", f"{NAME}:m-Q5_0.gguf"]
    assert "Name one of" in corewise("rm", NAME).refusal
    assert corewise("rm", f"{NAME}:Q4_0").status == 0
    (blob,) = tmp_path.glob("hub/models--*/blobs/*")
    assert blob.read_bytes() == (tmp_path / "repo" / "m-Q5_0.gguf").read_bytes()
    assert list(listed()) == [f"{NAME}:m-Q5_0.gguf"]


def test_rm_deletes_only_the_conversion_of_a_folder_even_one_named_as_a_download(
    corewise, hub, listed, tiny_model, tmp_path, monkeypatch
):
    hub.publish(tiny_model)
    corewise("pull", NAME)
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(tiny_model, tmp_path / NAME).resolve()
    before = files_in(folder), files_in(tmp_path / "hub")
    assert "Nothing was deleted" in corewise("rm", NAME).refusal
    assert corewise("pull", NAME, "--json").json["commit"] is None
    assert listed()[str(folder)]["source"] == "local"
    assert corewise("rm", NAME, "--json").json["kept"] == [str(folder)]
    for path in (folder / "model.safetensors", tmp_path, tmp_path / "hub", "."):
        assert "Nothing was deleted" in corewise("rm", path).refusal
    assert (files_in(folder), files_in(tmp_path / "hub")) == before
    assert list(listed()) == [NAME]


@pytest.mark.symlinks
def test_rm_keeps_what_its_user_put_in_the_hubs_cache(corewise, hub, tiny_model, tmp_path):
    commit = hub.publish(tiny_model)
    corewise("pull", NAME)
    snapshot = tmp_path / "hub" / "models--owner--tiny" / "snapshots" / commit
    (tmp_path / "mine").mkdir()
    for path in (snapshot / "notes.txt", tmp_path / "mine" / "tuned.bin"):
        path.write_text("mine")
    (snapshot / "tuned.bin").symlink_to(tmp_path / "mine" / "tuned.bin")
    (snapshot / "linked").symlink_to(tmp_path / "mine", target_is_directory=True)
    kept = corewise("rm", NAME, "--json").json["kept"]
    assert sorted(kept) == sorted(map(str, snapshot.iterdir()))
    assert [(snapshot / name).read_text() for name in ("notes.txt", "tuned.bin", "linked/tuned.bin")] == [
        "mine"
    ] * 3
    assert not list(snapshot.parent.parent.glob("blobs/*"))


def test_what_cannot_run_is_listed_on_request_and_can_be_removed(corewise, hub, listed, tiny_model):
    hub.publish(tiny_model)
    open_checkpoint(NAME, families=["llama"])  # as a download that was interrupted
    assert (listed(), list(listed("--all"))) == ({}, [NAME])
    assert "1 download that" in corewise("list").err
    assert (corewise("rm", NAME).status, listed("--all")) == (0, {})


def test_ollamas_models_are_found_and_left_alone(corewise, hub, listed, tmp_path, caplog):
    store, file = tmp_path / "ollama", write_gguf(tmp_path / "m.gguf")
    write_ollama_model(store, "library/tiny/1b", file, "template", "params")
    write_ollama_model(store, "library/pirate/latest", file, "system")
    write_ollama_model(store, "library/tuned/latest", file, "adapter")
    (store / "manifests/registry.ollama.ai/library/tiny/damaged").write_text('{"layers": 3')
    before = files_in(store)
    assert {name: each["source"] for name, each in listed().items()} == {
        "pirate:latest": "ollama",
        "tiny:1b": "ollama",
    }
    assert open_checkpoint("tiny:1b", families=["llama"]).location.read_bytes() == file.read_bytes()
    assert not caplog.messages
    open_checkpoint("pirate:latest", families=["llama"])
    assert "without the SYSTEM" in caplog.text
    assert "`ollama rm`" in corewise("rm", "pirate").refusal
    assert files_in(store) == before


NAMES = ["a/b", "a/g:m-Q4_K_M.gguf", "a/g:m-Q8_0.gguf", "tiny:latest", "tiny:1b"]


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("a/b:latest", "a/b"),
        ("https://huggingface.co/a/b", "a/b"),
        ("tiny", "tiny:latest"),
        ("a/g", NAMES[1]),
        ("hf.co/a/g:q8_0", NAMES[2]),
        *(
            (other, None)
            for other in ("a/b:Q8_0", "a/g:Q2_K", "hf.co/a/b/tree/v2", "tiny:2b", "b", "", "x://y")
        ),
    ],
)
def test_other_spellings_of_a_name(asked, meant):
    assert known_name(asked, NAMES) == meant


def test_ps(corewise, llm, monkeypatch):
    monkeypatch.delenv("COREWISE_API_KEY", raising=False)
    with serving(llm, keys=["secret"]) as served:
        assert "wants one of its keys" in corewise("ps", "--url", served.url).refusal
        monkeypatch.setenv("COREWISE_API_KEY", "secret,other")
        heading, row = corewise("ps", "--url", f"{served.url}/v1/").out.splitlines()
        (record,) = corewise("ps", "--url", served.url, "--json").json["models"]
        assert "answers 404" in corewise("ps", "--url", f"{served.url}/other").refusal
    assert (heading.split()[0], row.split()[:2]) == ("MODEL", [MODEL, "int4"])
    assert (record["context"], record["expires_at"]) == (llm.max_context, None)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "No server answers" in corewise("ps", "--url", f"127.0.0.1:{closed.getsockname()[1]}").refusal
