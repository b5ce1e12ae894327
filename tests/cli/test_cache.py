import os
import shutil
import time
from pathlib import Path

import pytest

from corewise._cache import roofline_file, sweeps_folder
from corewise._checkpoints.container import ContainerWriter
from corewise._runtime.atomic import write_atomically

HEX = "0123456789abcdef"


def age(path, days):
    os.utime(path, (time.time() - days * 86_400,) * 2)


def names(folder):
    return {path.name for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Weights of two models, two kernels, and a conversion that was killed."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("COREWISE_CACHE", str(folder))
    for digit, model, format, days in [("a", "owner/[new]", "int4", 1), ("b", "owner/old", "bf16", 40)]:
        path = folder / "weights" / f"{digit * 16}-{format}.weights"
        with write_atomically(path) as file:
            ContainerWriter(
                file, {"a": ("U8", (1024,))}, {"model": model, "weights": format, "key": "key"}
            ).finish(1)
        age(path, days)
    (folder / "kernels").mkdir()
    for name, days in [
        (f"kernels/matmul-{HEX * 2}.o", 2),
        (f"kernels/store_kv-{HEX * 2}.o", 50),
        (f"weights/{HEX}-int8.weights.{HEX * 2}.partial", 3),
    ]:
        (folder / name).write_bytes(bytes(100))
        age(folder / name, days)
    return folder


def test_list(corewise, folder):
    (folder / "weights" / f"{HEX}-fp32.weights").write_bytes(b"damaged")
    report = corewise("cache", "list", "--json").json
    described = [(entry["model"], entry["format"]) for entry in report["weights"]]
    assert described == [(None, None), ("owner/[new]", "int4"), ("owner/old", "bf16")]
    assert (report["kernels"], report["partial"]) == ({"files": 2, "bytes": 200}, {"files": 1, "bytes": 100})
    assert report["bytes"] == sum(path.stat().st_size for path in folder.glob("*/*"))
    day = time.strftime("%Y-%m-%d", time.localtime(Path(report["weights"][1]["path"]).stat().st_mtime))
    table = corewise("cache", "list").out.splitlines()
    assert table[2].split()[:5] == ["owner/[new]", "int4", "5.1", "kB", day]


def test_all_that_a_load_writes_is_recognised(corewise, llm, tiny_model, cache_folder, tmp_path, monkeypatch):
    copy = shutil.copytree(cache_folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.partial"))
    monkeypatch.setenv("COREWISE_CACHE", str(copy))
    monkeypatch.chdir(tiny_model)
    assert {entry["model"] for entry in corewise("cache", "prune", ".", "--json").json["weights"]} == {
        str(tiny_model)
    }
    assert corewise("cache", "prune", "--json").json["kernels"]["files"] > 5
    assert {Path(name).suffix for name in names(copy)} <= {".lock"}


def test_prune_filters(corewise, folder):
    before = names(folder)
    assert "Would free 10." in corewise("cache", "prune", "--dry-run").out
    assert corewise("cache", "prune", "owner/[new]", "--older-than", 2, "--json").json["bytes"] == 0
    assert "no weights of owner/other" in corewise("cache", "prune", "owner/other").refusal
    assert "--older-than" in corewise("cache", "prune", "--older-than", -1).refusal
    assert names(folder) == before
    corewise("cache", "prune", "--older-than", 30)
    assert before - names(folder) == {f"{'b' * 16}-bf16.weights", f"store_kv-{HEX * 2}.o"}
    before = names(folder)
    corewise("cache", "prune", "owner/[new]")
    assert before - names(folder) == {f"{'a' * 16}-int4.weights"}


@pytest.mark.symlinks
def test_prune_spares_what_is_not_ours_or_is_being_written(corewise, folder, tmp_path):
    others = [
        "notes.txt",
        "weights/yolo.weights",
        "weights/a.partial",
        "kernels/main.o",
        f"weights/{HEX}.lock",
    ]
    for name in others:
        (folder / name).write_text("mine")
    (tmp_path / "precious").write_text("mine")
    (folder / "weights" / f"{HEX}-fp32.weights").symlink_to(tmp_path / "precious")
    converting = folder / "weights" / f"{HEX}-int4.weights"
    with write_atomically(converting):
        assert corewise("cache", "prune").status == 0
    assert names(folder) == {*(Path(name).name for name in others), f"{HEX}-fp32.weights", converting.name}
    assert (tmp_path / "precious").read_text() == "mine"


@pytest.mark.symlinks
def test_prune_does_not_follow_a_linked_folder(corewise, folder, tmp_path):
    elsewhere = (folder / "weights").rename(tmp_path / "elsewhere")
    (folder / "weights").symlink_to(elsewhere)
    assert "left alone" in corewise("cache", "prune").err
    assert len(names(elsewhere)) == 3


@pytest.mark.symlinks
def test_measurements_are_listed_and_pruned_even_through_a_link_to_the_cache(
    corewise, folder, tmp_path, monkeypatch
):
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path / "link"))
    for path in (roofline_file(), sweeps_folder() / f"{HEX}.json", sweeps_folder() / "mine.json"):
        with write_atomically(path) as file:
            file.write(b"{}")
    assert "(2 measurements)" in corewise("cache", "list").out
    assert corewise("cache", "prune", "--json").json["measurements"] == {"files": 2, "bytes": 4}
    assert names(folder) == {"mine.json"}


def test_a_cache_that_does_not_exist_is_empty(corewise, tmp_path, monkeypatch):
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path / "none"))
    assert corewise("cache", "list").out == f"0 B in {tmp_path / 'none'}\n"
    assert corewise("cache", "prune", "--json").json["bytes"] == 0
    assert not (tmp_path / "none").exists()
