"""Each instance loads and unloads models by itself, so the front joins what they say of them."""

from collections.abc import Callable, Mapping
from typing import Any

Answers = Mapping[int, Any]
"""Each instance's JSON, by its index."""


def _each_copy(answers: Answers) -> Any:
    return {
        "models": [each | {"instance": index} for index, body in answers.items() for each in body["models"]]
    }


def _each_model(answers: Answers) -> Any:
    """Ollama's clients expect a name once. Its size is that of all its copies."""
    models: dict[str, Any] = {}
    for each in (each for body in answers.values() for each in body["models"]):
        models[each["name"]] = each | {"size": each["size"] + models.get(each["name"], {}).get("size", 0)}
    return {"models": list(models.values())}


def _loaded_anywhere(answers: Answers) -> Any:
    loaded = {each["id"] for body in answers.values() for each in body["data"] if each["loaded"]}
    first = next(iter(answers.values()))
    return first | {"data": [each | {"loaded": each["id"] in loaded} for each in first["data"]]}


JOINS: Mapping[str, Callable[[Answers], Any]] = {
    "/ps": _each_copy,
    "/api/ps": _each_model,
    "/v1/models": _loaded_anywhere,
}
