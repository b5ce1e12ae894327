"""Chat templates: the model's own, a file's, or a built-in one for models that have none."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from corewise._errors import CorewiseError
from corewise._files import read_text
from corewise._text import history
from corewise._text.backend import named_tokens, read_config
from corewise._text.dropped_messages import Repair, render_without_loss
from corewise._text.images import ImageMarkup, ImageRenderer
from corewise._text.messages import Chat, clean_messages, clean_tools
from corewise._text.reasoning import unmasked, with_reasoning, with_think_tags
from corewise._text.taint import plain, trusted
from corewise._text.tokenizer import Tokenizer
from corewise._text.vocabularies import TokenizerSource, gguf, implied_template, read_spec, saved

if TYPE_CHECKING:
    from corewise._text.sandbox import SandboxedTemplate

MAX_TEMPLATE_BYTES = 200_000  # the longest in use are about a tenth of this

_INSTRUCTION = """\
{% if messages[0].role != "system" %}
Each instruction below is followed by a response that carries it out.

{% endif %}
{% for message in messages %}
    {% if message.role == "user" %}
### Instruction:
    {% elif message.role == "assistant" %}
### Response:
    {% elif message.role != "system" %}
        {{ raise_exception("it has no place for a message from a " + message.role) }}
    {% endif %}
{{ message.content | trim }}

{% endfor %}
### Response:

"""

# One running text: the model continues the last words, and each later request opens a paragraph.
_STORY = """\
{% for message in messages %}
    {% if message.role == "tool" %}
        {{ raise_exception("it has no place for a message from a tool") }}
    {% elif message.role != "assistant" and loop.previtem and loop.previtem.role != "system" %}
        {{- "\n\n" -}}
    {% endif %}
    {{- message.content + ("\n\n" if message.role == "system" else "") -}}
{% endfor %}
"""

_BUILT_IN = {"instruction": (_INSTRUCTION, ("\n### Instruction", "\n### Response")), "story": (_STORY, ())}


class ChatTemplate:
    """Renders messages as the prompt for the assistant's next turn, as transformers does."""

    def __init__(
        self, sources: Mapping[str, str], tokens: Mapping[str, str], name: str, stop: tuple[str, ...] = ()
    ) -> None:
        """`sources` has Jinja under `default` and maybe `tool_use`; `tokens` has `bos_token` and the like."""
        self.name = name
        self.stop = stop  # where a base model would go on to write the next turn itself
        self._sources = sources
        self._tokens = tokens
        self._compiled: dict[str, SandboxedTemplate] = {}
        self.images: ImageRenderer | None = None

    def show_images(self, markup: ImageMarkup) -> None:
        """For a model that takes them. `traced` then leaves a slot for each, which `images.marked` fills."""
        self.images = ImageRenderer(markup, self._render_bare)

    @classmethod
    def load(cls, source: TokenizerSource, override: str | os.PathLike[str] | None = None) -> Self | None:
        """The template that `override` names, else the model's own, else None."""
        if override is None:
            sources, tokens = _own_template(source)
            return cls(sources, tokens, "The model's chat template") if sources else None
        tokens = template_tokens(source)
        if isinstance(override, str) and override in _BUILT_IN:
            jinja, stop = _BUILT_IN[override]
            return cls({"default": jinja}, tokens, f"The {override} template", stop)
        if not isinstance(override, str | os.PathLike) or not os.path.isfile(override):  # noqa: PTH113
            raise CorewiseError(
                f"There is no template {str(override)!r:.200}. "
                f"Use {', '.join(_BUILT_IN)} or the path of a Jinja file."
            )
        template = cls(
            {"default": read_text(override, MAX_TEMPLATE_BYTES)}, tokens, f"The template {override}"
        )
        template._compile("default")  # a slip in the user's own file should not wait for the model to load
        return template

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template reads and a caller may set."""
        read = (
            self._compile(variant).variables for variant in self._sources.keys() & {"default", "tool_use"}
        )
        return frozenset().union(*read) - {"messages", "tools", "add_generation_prompt", *self._tokens}

    @cached_property
    def mentions(self) -> frozenset[str]:
        """The variables, attributes and strings in the template."""
        variants = self._sources.keys() & {"default", "tool_use"}
        return frozenset().union(*(self._compile(variant).mentions for variant in variants))

    def probe(self, chat: Chat, tools: Chat | None = None, **variables: object) -> str:
        """The prompt for `chat` with its messages in their roles, or nothing if the template refuses that."""
        try:
            return plain(self._render(chat, tools, variables, [self._text_beside_calls]))
        except CorewiseError:
            return ""

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt. What the template cannot be made to show is an error.

        `variables` are from `ReasoningControls`.
        """
        return plain(self.traced(messages, tools, variables))

    def encode(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        return tokenizer.encode_chat(self.traced(messages, tools, variables), limit=limit)

    def traced(
        self,
        messages: object,
        tools: object,
        variables: Mapping[str, Any] | None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """The prompt as `Traced` text, in which what the template wrote is trusted."""
        repairs = [
            history.with_one_opening_system,
            history.with_late_system_as_user,
            history.with_results_after_their_calls,
            history.with_stray_results_as_text,
            history.with_repeated_roles_joined,
            history.with_alternating_roles,
            history.with_no_empty_message,
            self._text_beside_calls,
            self._without_system,
        ]
        return self._render(messages, tools, variables, repairs, add_generation_prompt)

    def traced_turns(self, turns: Sequence[tuple[str, str]]) -> str:
        """For roles that no chat has, such as a reranker's `query`. Only the roles are trusted."""
        tokens = {name: trusted(token) for name, token in self._tokens.items()}
        messages = [{"role": trusted(role), "content": text} for role, text in turns]
        return self._compile("default").render(
            tokens | {"messages": messages, "add_generation_prompt": False}
        )

    def _text_beside_calls(self, chat: Chat) -> Chat:
        sources = self._sources.values()
        if any(trigger in source for trigger in history.SPLICED_TRIGGERS for source in sources):
            return history.with_text_set_aside(chat)
        return history.with_calls_in_own_messages(chat)

    def _without_system(self, chat: Chat) -> Chat:
        if chat[-1]["role"] != "user" and self._takes_system:
            return history.with_system_in_last_question(chat)
        return history.with_no_system_role(chat)

    @cached_property
    def _takes_system(self) -> bool:
        return bool(self.probe([{"role": role, "content": "Hi"} for role in ("system", "user")]))

    def _render(
        self,
        messages: object,
        tools: object,
        variables: Mapping[str, Any] | None,
        repairs: Sequence[Repair],
        add_generation_prompt: bool = True,
    ) -> str:
        chat, tools = clean_messages(messages), clean_tools(tools)
        template = self._compile("tool_use" if tools and "tool_use" in self._sources else "default")
        if tools and "tools" not in template.mentions:
            raise CorewiseError(
                f"{self.name} does not support tools. Leave them out or use another template."
            )
        has_calls = any("tool_calls" in message for message in chat)
        if has_calls and "tool_calls" not in template.mentions:
            raise CorewiseError(
                f"{self.name} cannot show tool_calls. Leave them out or use another template."
            )
        if "developer" not in template.mentions:  # OpenAI's newer name for the system role
            chat = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in chat]

        tokens = {name: trusted(token) for name, token in self._tokens.items()}
        given = {"documents": None, **(variables or {}), **tokens}
        given |= {"tools": tools, "add_generation_prompt": add_generation_prompt}

        def run(chat: Chat) -> str:
            # Roles have been checked, and some templates build their control tokens of them.
            return template.render(given | {"messages": [m | {"role": trusted(m["role"])} for m in chat]})

        def render(chat: Chat) -> str:
            chat = [with_reasoning(m, template.mentions) if m["role"] == "assistant" else m for m in chat]
            chat = list(map(_with_arguments_as_json, chat)) if has_calls and self._takes_json_text else chat
            return self.images.render(chat, run) if self.images else run(chat)

        return unmasked(render_without_loss(list(map(with_think_tags, chat)), render, repairs, self.name))

    @cached_property
    def _takes_json_text(self) -> bool:
        """Whether a call's arguments must be given as text, as DeepSeek's templates need."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
        chat: Chat = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        as_text = list(map(_with_arguments_as_json, chat))
        return not self._render_bare(chat) and '{"a": "b"}' in self._render_bare(as_text)

    def _render_bare(self, chat: Chat) -> str:
        """By the template alone. Nothing, if it fails."""
        try:
            return self._compile("default").render({**self._tokens, "messages": chat})
        except CorewiseError:
            return ""

    def _compile(self, variant: str) -> "SandboxedTemplate":
        from corewise._text.sandbox import SandboxedTemplate  # raw prompts never pay for importing Jinja

        if variant not in self._compiled:
            source = self._sources.get(variant)
            if source is None:
                raise CorewiseError(
                    f"{self.name} has no variant named {variant}. Pass a template of your own."
                )
            if len(source) > MAX_TEMPLATE_BYTES:
                raise CorewiseError(f"{self.name} is over {MAX_TEMPLATE_BYTES:,} characters. Pass another.")
            self._compiled[variant] = SandboxedTemplate(source, self.name)
        return self._compiled[variant]


def saved_text(folder: Path) -> tuple[bytes, dict[str, Any]]:
    """The `tokenizer` and the `settings` with which a file reads as this folder does."""
    spec, (sources, tokens) = read_spec(folder), _own_template(folder)
    return spec.text.encode(), saved.settings_of(spec, sources, template_tokens(folder) | tokens)


def template_tokens(source: TokenizerSource) -> dict[str, str]:
    if not isinstance(source, Mapping):
        return named_tokens(read_config(source))
    return saved.templates(source)[1] if saved.is_saved(source) else gguf.named_tokens(source)


def _own_template(source: TokenizerSource) -> tuple[dict[str, str], dict[str, str]]:
    """A model's Jinja by variant, and the tokens that it may name."""
    if isinstance(source, Mapping):
        if saved.is_saved(source):
            return saved.templates(source)
        return gguf.chat_templates(source), gguf.named_tokens(source)
    config = read_config(source)
    if sources := _sources_in_files(source) or _sources_in_config(config, source):
        return sources, named_tokens(config)
    jinja, tokens = implied_template(source, config)
    return {"default": jinja} if jinja else {}, tokens


def _sources_in_files(folder: Path) -> dict[str, str]:
    paths = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    return {variant: read_text(path, MAX_TEMPLATE_BYTES) for variant, path in paths.items() if path.exists()}


def _sources_in_config(config: Mapping[str, Any], folder: Path) -> dict[str, str]:
    stored = config.get("chat_template") or []
    sources = {}
    for entry in stored if isinstance(stored, list) else [{"name": "default", "template": stored}]:
        match entry:
            case {"name": str(variant), "template": str(source)}:
                sources[variant] = source
            case _:
                raise CorewiseError(
                    f"chat_template in {folder / 'tokenizer_config.json'} must be a string or a list of "
                    "named templates. Correct it or pass a template of your own."
                )
    return sources


def _with_arguments_as_json(message: dict[str, Any]) -> dict[str, Any]:
    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        function = function | {"arguments": json.dumps(function.get("arguments") or {}, ensure_ascii=False)}
        return call | ({"function": function} if "function" in call else function)

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(encoded, calls))} if calls else message
