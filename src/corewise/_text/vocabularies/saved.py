"""The tokenizer and the chat templates of a saved model: a tokenizer.json, and settings for the rest."""

from collections.abc import Mapping
from typing import Any

from corewise._errors import CorewiseError
from corewise._text.backend import SETTINGS, named_tokens
from corewise._text.vocabularies.vocabulary import Json, Replacement, TokenizerSpec, reporting_errors

_MAX_REPLACEMENT_CHARACTERS = 100


def is_saved(source: Mapping[str, Any]) -> bool:
    """Tells a saved file's settings from a GGUF's metadata, which holds no dicts."""
    return isinstance(source.get("settings"), dict)


def settings_of(spec: TokenizerSpec, templates: Mapping[str, str], tokens: Mapping[str, str]) -> Json:
    """Only what we read of a config: the rest often names paths on its author's machine."""
    config = {key: spec.config[key] for key in SETTINGS if key in spec.config}
    rewrite = spec.rewrite
    assert rewrite is None or isinstance(rewrite, Replacement)
    return {
        "config": config | named_tokens(spec.config),
        "ends": sorted(spec.ends),
        "markers": sorted(spec.markers),
        "replace": [rewrite.old, rewrite.new] if rewrite else None,
        "templates": dict(templates),
        "template_tokens": dict(tokens),
    }


def read_spec(source: Mapping[str, Any]) -> TokenizerSpec:
    name = f"the tokenizer in {source['name']}"
    with reporting_errors(name):
        match {"markers": []} | source["settings"]:
            case {"config": dict(config), "ends": [*ends], "markers": [*markers], "replace": pair}:
                if _are_texts([*ends, *markers]):
                    text = source["tokenizer"].decode()
                    return TokenizerSpec(name, text, config, ends, _replacement(pair), markers)
        raise ValueError("its settings are incomplete")


def templates(source: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """The Jinja by variant, and the tokens that it may name."""
    match source["settings"]:
        case {"templates": dict(jinja), "template_tokens": dict(tokens)}:
            if _are_texts([*jinja.values(), *tokens.values()]):
                return jinja, tokens
    raise CorewiseError(f"The chat template in {source['name']} is damaged. Fetch it again.")


def _replacement(pair: object) -> Replacement | None:
    match pair:
        case None:
            return None
        case [str(old), str(new)] if old and len(new) <= _MAX_REPLACEMENT_CHARACTERS:
            return Replacement(old, new)
    raise ValueError("its replacement is not a pair of short texts")


def _are_texts(values: list[Any]) -> bool:
    """A lone surrogate, which JSON can spell, is no text."""
    return all(isinstance(value, str) and value == value.encode(errors="ignore").decode() for value in values)
