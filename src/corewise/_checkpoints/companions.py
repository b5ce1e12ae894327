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
_NOT_SERIES = re.compile(
    r"(?<![a-z0-9])(mmproj|projector|model|ud|gguf|[it]?q\d\w*|(b?f|fp)(16|32)|mxfp4\w*|\d{5}-of-\d{5})(?![a-z0-9])"
)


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


def projector_for(model: str, files: Iterable[str], models: Iterable[str]) -> str | None:
    """The best of `files` that is the projector of the GGUF `model`. `models` are the GGUFs beside it.

    Among several models, a projector must be named after its own, since another's may fit and be wrong.
    """
    series = _series(model)
    is_alone = all(_series(other) == series for other in models)
    projectors = [file for file in files if file.lower().endswith(".gguf") and by_name(file) == PROJECTOR]
    named = [file for file in projectors if _series(file) and series.startswith(_series(file))]

    def rank(file: str) -> tuple[int, bool, str]:
        return -len(_series(file)), _QUANT_TYPE.search(file.lower()) is not None, file

    return min(named or (projectors if is_alone else []), key=rank, default=None)


def _series(file: str) -> str:
    """What a model's quantizations and its projectors have in common."""
    return re.sub("[^a-z0-9]", "", _NOT_SERIES.sub("", file.lower().rpartition("/")[2]))


def by_architecture(names: Iterable[str]) -> str | None:
    """From a GGUF's `general.architecture`, or a config's `model_type` and `architectures`."""
    draft = re.compile(r"eagle3|causallmeagle|dflash|dspark|draftmodel|[-_](assistant|mtp)$", re.IGNORECASE)
    return DRAFT_HEAD if any(map(draft.search, names)) else None


def not_a_model(name: str, kind: str) -> CorewiseError:
    return CorewiseError(f"{name} is {kind}, not a model. Name the model that it belongs to.")
