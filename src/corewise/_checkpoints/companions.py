"""Files that are published beside a model and are easily taken for one. Each constant says what one is."""

import re
from collections.abc import Iterable

from corewise._errors import CorewiseError

APPLE_DOUBLE = "the metadata that macOS keeps for the file of the same name without `._`"
IMATRIX = "an importance matrix, which guides quantization"
PROJECTOR = "a projector for images or audio"
DRAFT_HEAD = "an MTP or draft head, which runs only inside another model"
ADAPTER = "an adapter"

_QUANT_TYPE = re.compile(r"(?<![a-z0-9])[it]?q\d")


def is_apple_double(file: str) -> bool:
    return any(part.startswith("._") for part in file.split("/"))


def by_name(file: str) -> str | None:
    """What a path within a repository suggests, if not a model. Only a file's header can prove it.

    Whole models are named `X-MTP-Q4_K_M` if they include a head, and `X-imatrix-Q4_K_M` if made with one.
    """
    path = file.lower()
    *folders, name = path.split("/")
    if is_apple_double(path):
        return APPLE_DOUBLE
    if re.search(r"mmproj|(?<![a-z])projector", path):
        return PROJECTOR
    if re.search(r"^imatrix|\.imatrix(\.|$)", name) or ("imatrix" in path and not _QUANT_TYPE.search(path)):
        return IMATRIX
    if "mtp" in folders or re.search(r"^mtp[-_.]|mtp[-_.](head|only)|dflash|dspark|eagle-?3", name):
        return DRAFT_HEAD
    return None


def by_architecture(names: Iterable[str]) -> str | None:
    """From a GGUF's `general.architecture`, or a config's `model_type` and `architectures`."""
    draft = re.compile(r"eagle3|causallmeagle|dflash|dspark|draftmodel|[-_](assistant|mtp)$", re.IGNORECASE)
    return DRAFT_HEAD if any(map(draft.search, names)) else None


def not_a_model(name: str, kind: str) -> CorewiseError:
    return CorewiseError(f"{name} is {kind}, not a model. Name the model that it belongs to.")
