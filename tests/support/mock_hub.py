"""A small Hugging Face hub on the loopback interface, for the real client to talk to."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

NAME = "owner/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs = {}, {}
        self.requests, self.downloads = [], []
        self.gated, self.serves_ranges, self.lists_sizes = False, True, True
        self.fault = lambda index: None
        """The status, if any, with which to fail the request of that index."""
        self.answering = threading.Event()
        self.answering.set()

    def publish(self, folder, ref="main"):
        commit = f"{len(self.commits) + 1:040x}"
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        self.refs[ref] = commit
        return commit

    def stop(self):
        self.answering.set()
        self.shutdown()
        self.server_close()


@contextmanager
def running_hub(cache, monkeypatch):
    """The hub's client is pointed at it, with `cache` as its cache."""
    hub = Hub()
    url = f"http://127.0.0.1:{hub.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()


@contextmanager
def private_machine(folder, monkeypatch):
    """One with no models: `folder` gets `hub`, `ollama` and `cache`. Only compiled kernels are shared."""
    kernels = Path(os.environ["COREWISE_CACHE"], "kernels")
    for each in (kernels, folder / "cache"):
        each.mkdir(exist_ok=True)
    with suppress(OSError):  # Windows may not allow links
        (folder / "cache" / "kernels").symlink_to(kernels, target_is_directory=True)
    monkeypatch.setenv("COREWISE_CACHE", str(folder / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(folder / "ollama"))
    with running_hub(folder / "hub", monkeypatch) as hub:
        yield hub


def write_ollama_model(store, name, gguf, *other_layers):
    """`name` is `OWNER/MODEL/TAG`."""
    layers, manifest = [], store / "manifests" / "registry.ollama.ai" / name
    for folder in (manifest.parent, store / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    for kind, data in [("model", gguf.read_bytes()), *((kind, b"{}") for kind in other_layers)]:
        (store / "blobs" / f"sha256-{_blob(data)}").write_bytes(data)
        layers.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{_blob(data)}"}
        )
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        hub.answering.wait()
        if status := hub.fault(len(hub.requests) - 1):
            return self.reply(status, {})
        if path.startswith((f"/api/models/{NAME}/revision/", f"/api/models/{NAME}/tree/")):
            revision, file = path.rsplit("/", 1)[1], None
        elif path.startswith(f"/{NAME}/resolve/"):
            revision, file = path.split("/", 5)[4:]
        else:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get(unquote(revision), revision)
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if file is None:
            listing = _tree(files) if "/tree/" in path else _model_info(commit, files, hub.lists_sizes)
            return self.reply(200, {}, json.dumps(listing).encode())
        if hub.gated:
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        data = files[file]
        if (wanted := self.headers["Range"]) and hub.serves_ranges:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self.reply(
                206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
            )
        if self.command == "GET" and not wanted:
            hub.downloads.append(file)
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": _blob(data)}, data)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _blob(data):
    return hashlib.sha256(data).hexdigest()


def _tree(files):
    return [
        {"type": "file", "path": name, "size": len(data), "oid": _blob(data)} for name, data in files.items()
    ]


def _model_info(commit, files, has_sizes):
    details = {
        name: {"size": len(data), "blobId": _blob(data)} if has_sizes else {} for name, data in files.items()
    }
    return {"id": NAME, "sha": commit, "siblings": [{"rfilename": name, **details[name]} for name in files]}
