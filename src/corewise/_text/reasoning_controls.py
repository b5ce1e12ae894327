"""Finds how a model reasons by probing its template, and turns a request's wishes into what that reads."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._text.messages import Chat, as_json_values
from corewise._text.reasoning import HARMONY, RECIPIENTS, RESPONSE_TAGS, THINK_TAGS, ThinkTags
from corewise._text.taint import join
from corewise._text.template import ChatTemplate

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = ("none", "low", "medium", "high")
_LEVELS = ("reasoning_effort", "reasoning_strength")  # the second is Muse Glimmer's
_SWITCH = "enable_thinking"
_OTHER_SWITCH = "thinking"  # DeepSeek V3.1's and Granite 3.3's
_OFF_COMMAND = "/no_think"  # Nemotron Nano 2 looks for it in the messages
_QWEN_3 = "last_query_index"

_USER = {"role": "user", "content": "Hi"}
_THOUGHT, _ANSWER = "Hmm.", "Hello."
_REASONED = {"role": "assistant", "content": _ANSWER, "reasoning_content": _THOUGHT}


class ReasoningSettings(NamedTuple):
    chat: Chat
    variables: dict[str, Any]
    budget: int | None


class ReasoningControls:
    def __init__(self, template: ChatTemplate, is_token: Callable[[str], bool]) -> None:
        self._template, self._is_token = template, is_token

    @cached_property
    def tags(self) -> ThinkTags | None:
        """A model reasons if its template writes or removes the tags. A token for them proves nothing."""
        probe, on = self._template.probe, {self._switch: True} if self._switch else {}
        opening, replayed = probe([_USER], None, **on), probe([_USER, _REASONED], None, **on)
        if HARMONY.open.replace("analysis", "final") + _ANSWER in replayed:
            return HARMONY
        if RECIPIENTS.open + _THOUGHT in replayed:
            return RECIPIENTS
        if not self._switch and _QWEN_3 in self._template.mentions and THINK_TAGS[0].open not in opening:
            return None  # Qwen3-Instruct-2507 kept the template of the hybrids, less their switch
        written = opening + replayed + probe([_USER], None, **dict.fromkeys(on, False))
        for tags in THINK_TAGS:
            inline = {"role": "assistant", "content": tags.open + _THOUGHT + tags.close + _ANSWER}
            if tags.open not in written:
                later = probe([_USER, inline, _USER, {"role": "assistant", "content": "Yes."}, _USER])
                if _THOUGHT in later or _ANSWER not in later:
                    continue
            if replayed.startswith(f"{opening}\n{tags.open}"):
                tags = replace(tags, before_open="\n")
            if _THOUGHT + tags.close in replayed:
                tags = replace(tags, before_close="", after_close="")
            return replace(tags, answer_tags=RESPONSE_TAGS) if "".join(RESPONSE_TAGS) in opening else tags
        return None

    @cached_property
    def tokens_only(self) -> ThinkTags | None:
        """Tags that only the vocabulary has. Most such models never write them, but some fine-tunes do."""
        return next((tags for tags in THINK_TAGS if self._is_token(tags.close)), None)

    def settings(self, chat: Chat, effort: object, budget: object, given: object) -> ReasoningSettings:
        """From `reasoning_effort`, `reasoning_budget` and `chat_template_kwargs`."""
        tokens = None if budget is None else check.integer("reasoning_budget", budget, 0)
        if effort is None and given is None:
            return ReasoningSettings(chat, {}, tokens)
        variables, name = self._variables(effort, given), self._template.name
        wanted = variables.pop(_SWITCH, None)
        if wanted is not None and self._switch:
            _set(variables, self._switch, wanted, _SWITCH if effort is None else "reasoning_effort")
        elif wanted and not self.tags:
            asked = _SWITCH if effort is None else "reasoning_effort"
            raise CorewiseError(f"{name} cannot turn reasoning on. Leave out {asked}.")
        elif wanted is False and _OFF_COMMAND in self._template.mentions:
            chat = _with_command(chat, _OFF_COMMAND)
        elif wanted is False and self.tags:
            tokens = 0
        for unread in variables.keys() - self._template.variables:
            raise CorewiseError(
                f"{name} takes no variable {unread!r:.100}. Leave it out of chat_template_kwargs."
            )
        return ReasoningSettings(chat, variables, tokens)

    def followable(self, effort: object, given: object) -> tuple[object, object, list[str]]:
        """`reasoning_effort` and `chat_template_kwargs` as far as this model has them, and what it lacks."""
        dropped = []
        if effort is not None and (effort := self._nearest_effort(effort)) is None:
            dropped.append("reasoning_effort")
        if isinstance(given, Mapping):
            is_switchable = self._switch or self.tags or not given.get(_SWITCH)
            read = self._template.variables | ({_SWITCH} if is_switchable else set())
            dropped += [f"chat_template_kwargs.{name}" for name in given if name not in read]
            given = {name: value for name, value in given.items() if name in read}
        return effort, given, dropped

    def _nearest_effort(self, effort: object) -> str | None:
        """Of two that are as near, the higher. Some reasoning is never rounded to none."""
        if effort not in EFFORTS:
            return None
        asked = EFFORTS.index(effort)
        alike = [level for level in self._efforts if (level == "none") == (effort == "none")]
        return min(reversed(alike), key=lambda level: abs(EFFORTS.index(level) - asked), default=None)

    @cached_property
    def _efforts(self) -> list[str]:
        """Those that neither `settings` nor the template refuses."""

        def is_taken(effort: str) -> bool:
            try:
                chat, variables, _ = self.settings([_USER], effort, None, None)
            except CorewiseError:
                return False
            return bool(self._template.probe(chat, None, **variables))

        return list(filter(is_taken, EFFORTS))

    def _variables(self, effort: object, given: object) -> dict[str, Any]:
        """Most templates have no levels, only a switch. Here that is always under its usual name."""
        if not isinstance(given, Mapping | None):
            raise check.invalid("chat_template_kwargs", given, f'an object like {{"{_SWITCH}": false}}')
        cleaned = as_json_values(given or {}, "chat_template_kwargs")
        variables = {name: value for name, value in cleaned.items() if value is not None}
        check.flag(_SWITCH, variables.get(_SWITCH, True))
        if effort is None:
            return variables
        level = check.choice(
            "reasoning_effort", effort, _HARMONY_EFFORTS if self.tags == HARMONY else EFFORTS
        )
        mentions = self._template.mentions
        if level == "high" and "xhigh" in mentions and level not in mentions:
            level = "xhigh"  # Qwen3.8 has nothing between this and medium
        levels = [name for name in _LEVELS if name in self._template.variables]
        if level == "none" and level not in mentions:
            levels = []
        for name in levels:
            _set(variables, name, level, "reasoning_effort")
        if self._switch or not levels:
            _set(variables, _SWITCH, level != "none", "reasoning_effort")
        return variables

    @cached_property
    def _switch(self) -> str | None:
        """The variable that turns reasoning on and off. Some templates use the other name for the text."""
        if _SWITCH in self._template.variables:
            return _SWITCH
        if _OTHER_SWITCH not in self._template.variables:
            return None
        on, off = (self._template.probe([_USER], None, **{_OTHER_SWITCH: each}) for each in (True, False))
        return _OTHER_SWITCH if on != off else None


def _set(variables: dict[str, Any], name: str, value: object, cause: str) -> None:
    if variables.setdefault(name, value) != value:
        raise CorewiseError(f"{cause} contradicts {name} in chat_template_kwargs. Give one.")


def _with_command(chat: Chat, command: str) -> Chat:
    last = max((index for index, message in enumerate(chat) if message["role"] == "user"), default=0)
    return [*chat[:last], chat[last] | {"content": join([chat[last]["content"], command])}, *chat[last + 1 :]]
