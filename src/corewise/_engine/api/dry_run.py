"""Checks a request against a model's small files, so that no mistake waits for a download or a conversion."""

from collections.abc import Mapping
from typing import Any

from corewise._engine.api.loading import ModelSource
from corewise._engine.api.prompts import Messages, PromptProcessor
from corewise._engine.config import EngineConfig
from corewise._engine.request_options import (
    CHAT_OPTIONS,
    CONSTRAINTS,
    INFILL_OPTIONS,
    REQUEST_OPTIONS,
    check_options,
    picked,
)
from corewise._text import ChatTemplate


def dry_run(config: EngineConfig, keywords: Mapping[str, Any], prompt: str | Messages | None) -> ModelSource:
    """Raises what the loaded model would raise.

    Loading from the result reuses its header, tokenizer and token trie. The tokenizer is parsed here only
    for a prompt that may not fit, or to check images, a constraint, tools or the template's variables.
    """
    source = ModelSource.of(config)
    check_options(picked(keywords, REQUEST_OPTIONS), {}, source.graph.vocab_size)
    template = ChatTemplate.load(source.checkpoint.text, config.template)
    context = config.max_context or source.checkpoint.config.max_positions
    chat_options = picked(keywords, ("tools", *CHAT_OPTIONS, *INFILL_OPTIONS))

    def processor() -> PromptProcessor:
        return PromptProcessor(source.with_vision(config), config.template)

    if isinstance(prompt, str):
        if chat_options or not _surely_fits(prompt, context):
            processor().prompts(prompt, keywords, context)
    elif chat_options or any(not isinstance(message["content"], str) for message in prompt or ()):
        processor().chat(
            prompt or [{"role": "user", "content": "Hi"}], keywords.get("tools"), context, keywords
        )
    elif prompt and not (template and _surely_fits(template.render(prompt), context)):
        processor().chat(prompt, None, context)
    if picked(keywords, CONSTRAINTS):
        processor().grammar(keywords)
    return source


def _surely_fits(text: str, context: int) -> bool:
    """A token covers at least a byte, apart from the few that a tokenizer adds."""
    return len(text.encode()) + 4 < context
