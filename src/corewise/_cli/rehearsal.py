"""Tries a request on a model's small files, so that no mistake waits for a download or a conversion."""

from collections.abc import Mapping
from typing import Any

from corewise._api.assembly import Model
from corewise._api.options import check_options
from corewise._api.prompts import Encoder, Messages
from corewise._cli.model_flags import ModelFlags
from corewise._text import ChatTemplate, Grammar


def rehearse(flags: ModelFlags, keywords: Mapping[str, Any], prompt: str | Messages | None) -> Model:
    """Raises what the loaded model would raise.

    `LLM` reads the tokenizer again, which can take a tenth of a second. So it is read here only for a request
    that is in doubt, or to compile a constraint.
    """
    model = Model.open(flags.model, flags.revision)
    vocab_size, checkpoint = model.graph.vocab_size, model.checkpoint
    options = check_options({name: value for name, value in keywords.items() if name != "n"}, {}, vocab_size)
    template = ChatTemplate.load(checkpoint.text, flags.template)
    context = flags.max_context or checkpoint.config.max_positions

    if isinstance(prompt, str):
        if not _surely_fits(prompt, context):
            Encoder(model, flags.template).prompt(prompt, context)
    elif prompt and not (template and _surely_fits(template.render(prompt), context)):
        Encoder(model, flags.template).chat(prompt, None, context)
    if options.constraint:
        end_tokens = checkpoint.generation.eos_token_ids | model.tokenizer.eos_token_ids
        Grammar.compile(
            model.tokenizer, vocab_size=vocab_size, eos_token_ids=end_tokens, **options.constraint
        )
    return model


def _surely_fits(text: str, context: int) -> bool:
    """A token covers at least a byte, apart from the few that a tokenizer adds."""
    return len(text.encode()) + 4 < context
