"""What a request tells the chat template besides messages and tools, such as how much to reason."""

from collections.abc import Mapping
from typing import Any

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._text.messages import as_json_values
from corewise._text.template import ChatTemplate
from corewise._text.tool_formats import HARMONY, ThinkTags

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = ("low", "medium", "high")
_SWITCH = "enable_thinking"


def template_variables(
    template: ChatTemplate, think: ThinkTags | None, effort: object, given: object
) -> dict[str, Any]:
    """From `reasoning_effort` and `chat_template_kwargs`. What the template would not read is an error."""
    if not isinstance(given, Mapping | None):
        raise check.invalid("chat_template_kwargs", given, f'an object like {{"{_SWITCH}": false}}')
    cleaned = as_json_values(given or {}, "chat_template_kwargs")
    variables = {name: value for name, value in cleaned.items() if value is not None}
    if effort is not None:
        level = check.choice("reasoning_effort", effort, _HARMONY_EFFORTS if think == HARMONY else EFFORTS)
        for name, value in _implied(template, level).items():
            if variables.setdefault(name, value) != value:
                raise CorewiseError(f"reasoning_effort contradicts {name} in chat_template_kwargs. Give one.")
    if _SWITCH in variables:
        wanted = check.flag(_SWITCH, variables[_SWITCH])
        if _SWITCH not in template.variables:
            if wanted != bool(think):
                raise CorewiseError(
                    f"{template.name} cannot turn reasoning {'on' if wanted else 'off'}. "
                    f"Leave out {_SWITCH if effort is None else 'reasoning_effort'}."
                )
            del variables[_SWITCH]  # it asks for what the model does anyway
    for name in variables.keys() - template.variables:
        raise CorewiseError(
            f"{template.name} takes no variable {name!r:.100}. Leave it out of chat_template_kwargs."
        )
    return variables


def _implied(template: ChatTemplate, effort: str) -> dict[str, Any]:
    """Most models have no levels, and either reason or do not."""
    switch = {_SWITCH: effort != "none"}
    both = {"reasoning_effort": effort, **switch}
    return {name: value for name, value in both.items() if name in template.variables} or switch
