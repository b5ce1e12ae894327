"""The bodies of `/api/chat` and `/api/generate`, and the prompts that they make."""

import math
import re
from abc import abstractmethod
from typing import Any, Literal

from pydantic import Field, SkipValidation, TypeAdapter

from corewise import _checks as check
from corewise._engine.api.prompts import EncodedPrompt
from corewise._server.chats import (
    ListOf,
    continuation,
    function_call,
    image_part,
    reasoning_keywords,
    text_part,
    validated,
)
from corewise._server.fields import Integer, Object, RequestFields, unsupported
from corewise._server.http.asgi import ApiError
from corewise._server.http.ignored import IgnoredFields
from corewise._server.openai.protocol import TopLogprobs
from corewise._server.service import GenerationService
from corewise._text import join_parts

_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_UNITS_S)})")
_DURATION = re.compile(f"[+-]?(?:(?P<seconds>{_NUMBER})|(?:{_TERM.pattern}){{1,10}})")
_FOREVER_S = 1e9


def keep_alive_s(given: object) -> float | None:
    """From seconds, or from one of Go's durations such as `1h30m`. Less than 0 is for ever."""
    if given is None or given == "":
        return None
    if isinstance(given, str) and (duration := _DURATION.fullmatch(given)):
        terms = (float(count) * _UNITS_S[unit] for count, unit in _TERM.findall(given))
        seconds = (-1 if given[0] == "-" else 1) * float(duration["seconds"] or sum(terms))
    elif isinstance(given, int | float) and not isinstance(given, bool) and given == given:  # not NaN
        seconds = given
    else:
        raise check.invalid("keep_alive", given, "seconds, or a duration such as 10m or 1h30m")
    return abs(seconds) if 0 <= seconds < _FOREVER_S else math.inf


class ModelRequest(RequestFields):
    model: str | None = None
    keep_alive: SkipValidation[float | str | None] = None


_TypicalP: Any = unsupported("typical sampling", "1", 1)
_PENALTY_WINDOW = 64
"""Ollama's default. Its clients' penalties are chosen for it, and would be far harsher over a chat."""


class Options(RequestFields):
    """The others are for loading, like `num_ctx`, or are ignored by Ollama too, like `mirostat`."""

    num_predict: Integer | None = None
    seed: Integer | None = None
    stop: SkipValidation[list[str] | None] = None
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: _TypicalP = None
    repeat_penalty: float | None = None
    repeat_last_n: Integer | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    def keywords(self) -> dict[str, Any]:
        """Ollama spells "no limit" and "random" as negative numbers."""
        window = self.repeat_last_n
        if window is None and (self.repeat_penalty or self.presence_penalty or self.frequency_penalty):
            window = _PENALTY_WINDOW
        keywords = {
            "max_tokens": _unless_negative(self.num_predict),
            "seed": None if self.seed == -1 else self.seed,
            "stop": [text for text in self.stop if text != ""] if isinstance(self.stop, list) else self.stop,
            "top_k": self.top_k and max(self.top_k, 0),
            "repetition_penalty": self.repeat_penalty or None,
            "penalty_window": _unless_negative(window),
            **self.model_dump(
                include={"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"}
            ),
        }
        return keywords | {"top_p": None, "temperature": 0} if self.top_p == 0 else keywords


def _unless_negative(count: int | None) -> int | None:
    return None if count is None or count < 0 else count


class GenerationFields(ModelRequest):
    """`truncate` and `shift` are not here. Nothing is ever cut to fit the context."""

    stream: bool = True
    options: Options = Options()
    format: SkipValidation[Literal["", "json"] | Object | None] = None
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Whether it only asks to load or unload the model."""

    @abstractmethod
    def encode(self, service: GenerationService, ignored: IgnoredFields) -> EncodedPrompt: ...

    def keywords(self) -> dict[str, Any]:
        return self.options.keywords() | {"logprobs": self.top_logprobs if self.logprobs else None}

    def _constraint(self) -> dict[str, Any]:
        if self.format not in (None, "", "json") and not isinstance(self.format, dict):
            raise check.invalid("format", self.format, '"json" or a JSON Schema')
        return {"json_schema": {"type": "object"} if self.format == "json" else self.format or None}

    def _encode_chat(
        self, service: GenerationService, chat: list[Object], tools: object, ignored: IgnoredFields
    ) -> EncodedPrompt:
        keywords, hints = (
            self._constraint() | reasoning_keywords(self.think) | continuation(chat),
            IgnoredFields(),
        )
        prompt = service.encode_chat(chat, tools, keywords, hints)
        if list(hints) and self.think:
            ignored.add("think")
        return prompt


def _content(text: str, images: list[str], where: str) -> str | list[Object]:
    """Images come before the text, where Ollama puts them."""
    return [*(image_part(data, where) for data in images), text_part(text)] if images else text


class Function(RequestFields):
    index: Integer | None = None
    name: str
    arguments: Object | str = Field(default_factory=dict)


class ToolCall(RequestFields):
    id: str = ""
    function: Function


class Message(RequestFields):
    role: str
    content: str = ""
    thinking: str = ""
    images: ListOf[str] = Field(default_factory=list)
    tool_calls: ListOf[ToolCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""

    def as_chat(self, earlier_thinking: list[str], where: str) -> Object:
        calls = [
            function_call(each.id or None, each.function.name, each.function.arguments)
            for each in self.tool_calls
        ]
        optional = {
            "reasoning_content": join_parts([*earlier_thinking, self.thinking]),
            "tool_calls": calls,
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": self.role.lower(), "content": _content(self.content, self.images, where)}
        return message | {name: value for name, value in optional.items() if value}


_MESSAGES: TypeAdapter[list[Message]] = TypeAdapter(ListOf[Message])


class ChatRequest(GenerationFields):
    messages: SkipValidation[list[Message]] = Field(default_factory=list)
    tools: SkipValidation[list[Object] | None] = None

    @property
    def is_empty(self) -> bool:
        return self.messages == []

    def encode(self, service: GenerationService, ignored: IgnoredFields) -> EncodedPrompt:
        chat, thinking = [], list[str]()
        for index, message in enumerate(validated(_MESSAGES, "messages", self.messages)):
            if message.role == "thinking":  # Continue sends reasoning as a message before the answer
                thinking.append(message.content)
                continue
            is_answer = message.role.lower() == "assistant"
            chat.append(message.as_chat(thinking if is_answer else [], f"messages[{index}]"))
            thinking = []
        return self._encode_chat(service, chat, self.tools, ignored)


_PLAIN_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class GenerateRequest(GenerationFields):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: ListOf[str] = Field(default_factory=list)
    context: ListOf[int] = Field(default_factory=list)  # from an earlier answer

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def encode(self, service: GenerationService, ignored: IgnoredFields) -> EncodedPrompt:
        if self.template and not _PLAIN_TEMPLATE.fullmatch(self.template):
            raise ApiError(
                "template is not supported. Render the prompt yourself, and set raw.", param="template"
            )
        if self.raw and (self.system or self.context):
            raise ApiError("raw cannot go with system or context. Put them in the prompt.", param="raw")
        if self.context and (self.images or self.suffix):
            raise ApiError("context cannot go with images or a suffix. Use /api/chat.", param="context")
        is_plain = self.raw or self.template or not (service.prompts.can_chat or self.system)
        if is_plain or self.suffix:
            prompt = self._encode_plain(service, ignored)
        else:
            chat = [{"role": "user", "content": _content(self.prompt, self.images, "images")}]
            system = [{"role": "system", "content": self.system}] if self.system else []
            prompt = self._encode_chat(service, [*system, *chat], None, ignored)
        return self._after_context(service, prompt) if self.context else prompt

    def _encode_plain(self, service: GenerationService, ignored: IgnoredFields) -> EncodedPrompt:
        """As in Ollama, these have no system message, and a raw prompt holds its own suffix."""
        if self.images:
            raise ApiError("images need the chat template, so they cannot go with a raw prompt or a suffix.")
        suffix = "" if self.raw or self.template else self.suffix
        unused = {"suffix": self.suffix != suffix, "system": self.system, "think": self.think}
        ignored.update(name for name, is_given in unused.items() if is_given)
        return service.encode_prompts(
            self.prompt, self._constraint() | ({"suffix": suffix} if suffix else {})
        )[0]

    def _after_context(self, service: GenerationService, prompt: EncodedPrompt) -> EncodedPrompt:
        """The context has the BOS already."""
        first = service.tokenizer.prefix_ids
        tokens = prompt.tokens[len(first) :] if prompt.tokens[: len(first)] == first else prompt.tokens
        return prompt._replace(tokens=service.prompts.prompt(self.context + tokens, service.context).tokens)
