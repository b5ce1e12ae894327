"""Tries a request on a model's small files, so that no mistake waits for a download or a conversion."""

from collections.abc import Mapping
from typing import Any

from corewise._cli.flags import ModelFlags
from corewise._cli.prompts import message
from corewise._engine.api.loading import ModelSource
from corewise._engine.api.prompts import Messages, PromptProcessor
from corewise._engine.request_options import CHAT_OPTIONS, CONSTRAINTS, Keywords, check_options, picked
from corewise._text import ChatTemplate


def rehearse(flags: ModelFlags, keywords: Mapping[str, Any], prompt: str | Messages | None) -> ModelSource:
    """Raises what the loaded model would raise.

    `LLM` reads the tokenizer again, which can take a tenth of a second. So it is read here only for a request
    that is in doubt, or to check a constraint, tools or the template's variables.
    """
    model = ModelSource.open(flags.model, flags.revision)
    checkpoint, tools = model.checkpoint, keywords.get("tools")
    check_options(picked(keywords, Keywords.__annotations__), {}, model.graph.vocab_size)
    template = ChatTemplate.load(checkpoint.text, flags.template)
    context = flags.max_context or checkpoint.config.max_positions
    about_chat = picked(keywords, ("tools", *CHAT_OPTIONS))

    if isinstance(prompt, str):
        if about_chat or not _surely_fits(prompt, context):
            PromptProcessor(model, flags.template).prompts(prompt, keywords, context)
    elif about_chat:
        PromptProcessor(model, flags.template).chat(
            prompt or [message("user", "Hi")], tools, context, keywords
        )
    elif prompt and not (template and _surely_fits(template.render(prompt), context)):
        PromptProcessor(model, flags.template).chat(prompt, None, context)
    if picked(keywords, CONSTRAINTS):
        PromptProcessor(model, flags.template).grammar(keywords)
    return model


def _surely_fits(text: str, context: int) -> bool:
    """A token covers at least a byte, apart from the few that a tokenizer adds."""
    return len(text.encode()) + 4 < context
