"""Finds the GGUFs that Ollama has on this machine. Its store is only ever read.

manifests/<host>/<owner>/<model>/<tag>   JSON, with the media type and the digest of each layer
blobs/sha256-<digest>                    the layers
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from corewise._errors import CorewiseError
from corewise._files import expand_user, is_file, read_json

_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
"""A user's, and that of the service which Ollama installs on Linux."""
_LAYER = "application/vnd.ollama.image."


class OllamaModel(NamedTuple):
    name: str
    """As Ollama lists it, such as `qwen3:4b`."""
    path: Path
    has_prompt: bool
    """Whether its Modelfile has a system message or other messages, which are no part of the GGUF."""
    projector: str | None = None
    """The name of that blob, which lies beside the model's."""

    @property
    def caveat(self) -> str | None:
        if not self.has_prompt:
            return None
        return f"{self.name} runs without the SYSTEM and MESSAGE lines of its Modelfile. Send them yourself."


def ollama_models() -> Iterator[OllamaModel]:
    """Not those with an adapter, whose GGUF alone is another model."""
    chosen = os.environ.get("OLLAMA_MODELS")
    for store in map(expand_user, [chosen] if chosen else _STORES):
        with suppress(OSError):
            for manifest in sorted(store.glob("manifests/*/*/*/*")):
                with suppress(CorewiseError):
                    if model := _read_manifest(store, manifest):
                        yield model


def projector_blob(model: Path) -> str | None:
    """If `model` is a blob, the one that a manifest pairs it with."""
    models = ollama_models() if model.name.startswith("sha256-") else ()
    return next((each.projector for each in models if each.path == model and each.projector), None)


def _read_manifest(store: Path, manifest: Path) -> OllamaModel | None:
    layers, digests = read_json(manifest).get("layers"), {}
    for layer in layers if isinstance(layers, list) else ():
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if re.fullmatch("sha256:[0-9a-f]+", digest):
                digests[kind.removeprefix(_LAYER)] = digest
    if "model" not in digests or "adapter" in digests:
        return None
    *folders, tag = manifest.parts[-4:]
    name = "/".join(folders).removeprefix("registry.ollama.ai/").removeprefix("library/")
    path = (store / "blobs" / digests["model"].replace(":", "-")).absolute()
    has_prompt = not digests.keys().isdisjoint({"system", "messages"})
    projector = digests["projector"].replace(":", "-") if "projector" in digests else None
    return OllamaModel(f"{name}:{tag}", path, has_prompt, projector) if is_file(path) else None
