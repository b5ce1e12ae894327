"""A chat turn with tool calls and reasoning: its prompt, its grammar, and the parser of its reply.

    formatter = ChatFormatter(template, tokenizer, vocab_size=vocab_size, eos_token_ids=ends)  # per model
    chat = formatter.prepare(messages, tools, constraint={"json_schema": schema})              # per request
    detokenizer, parser = chat.detokenizer(stop), chat.parser()                                # per sample

    deltas = parser.push(detokenizer.push(token))  # for each token sampled under `chat.grammar`
    deltas += parser.push(detokenizer.flush()) + parser.flush()
    finish_reason = parser.finish_reason(engine_reason)

A server streams each `ReplyDelta`, or joins them with `ParsedReply.of`. Chats without tools take this path
too, since any reply may start with reasoning.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from corewise._errors import CorewiseError
from corewise._text.grammar import Grammar, constraint_source, json_source
from corewise._text.lark import LarkSource
from corewise._text.messages import clean_messages
from corewise._text.reasoning import HARMONY, HARMONY_FINAL, THINK_TAGS, ThinkTags
from corewise._text.schema import SizeLimit
from corewise._text.template import ChatTemplate, template_variables
from corewise._text.tokenizer import IncrementalDetokenizer, Tokenizer
from corewise._text.tools.formats import HERMES, ReplyFormat, reply_rules
from corewise._text.tools.parser import ReplyParser
from corewise._text.tools.prompt import Tool, ToolChoice, ToolPrompter, check_tools


@dataclass(frozen=True)
class PreparedChat:
    """One request's prompt and grammar, which its samples share."""

    prompt: list[int]
    grammar: Grammar | None
    reply_format: ReplyFormat
    tokenizer: Tokenizer
    """The model's, but with the reply's markers as text even where they are special tokens."""
    stop: tuple[str, ...]
    """Stop strings that the template implies."""

    def detokenizer(self, stop: Sequence[str] = ()) -> IncrementalDetokenizer:
        return IncrementalDetokenizer(self.tokenizer, (*stop, *self.stop))

    def parser(self) -> ReplyParser:
        return ReplyParser(self.reply_format)


class ChatFormatter:
    """Prepares one model's chats. Its formats are detected lazily, by probing the template. Thread-safe."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, *, vocab_size: int, eos_token_ids: Collection[int]
    ) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._vocabulary: dict[str, Any] = {"vocab_size": vocab_size, "eos_token_ids": eos_token_ids}
        self._prompter = ToolPrompter(template)
        self._tokenizer_views: dict[frozenset[int], Tokenizer] = {frozenset(): tokenizer}

    def prepare(
        self,
        messages: object,
        tools: object = None,
        *,
        tool_choice: object = None,
        parallel_tool_calls: object = None,
        reasoning_effort: object = None,
        chat_template_kwargs: object = None,
        constraint: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> PreparedChat:
        """`constraint` has `json_schema`, `regex` or `choice`, and binds only the answer.

        `limit` is as for `Tokenizer.encode`: the caller still has the prompt's length to check.
        """
        choice = check_tools(tools, tool_choice, parallel_tool_calls)
        chat, shown = self._prompter.arrange(clean_messages(messages), choice.shown)
        variables = None
        if reasoning_effort is not None or chat_template_kwargs is not None:
            variables = template_variables(
                self._template, self._think_tags, reasoning_effort, chat_template_kwargs
            )
        prompt = self._template.encode(self._tokenizer, chat, tools=shown, variables=variables, limit=limit)
        reply_format = self._reply_format(prompt, choice, constrained=bool(constraint))
        tokenizer = self._tokenizer_showing(reply_format.markers)
        grammar = self._grammar(reply_format, choice.allowed, constraint or {}, tokenizer)
        return PreparedChat(prompt, grammar, reply_format, tokenizer, self._template.stop)

    def _grammar(
        self,
        reply_format: ReplyFormat,
        tools: Sequence[Tool],
        constraint: Mapping[str, Any],
        tokenizer: Tokenizer,
    ) -> Grammar | None:
        answer = constraint_source(**constraint) if constraint else None
        if not tools and not (answer and reply_format.think):
            return answer and Grammar(tokenizer, answer, **self._vocabulary)
        size = SizeLimit()
        parts = {f"arguments_{index}": _arguments(tool, size) for index, tool in enumerate(tools)}
        if answer:
            parts["answer"] = answer
        exact_gap = reply_format.constrained and "json_schema" not in constraint
        return Grammar(tokenizer, reply_rules(reply_format, exact_gap=exact_gap), parts, **self._vocabulary)

    def _reply_format(self, prompt: list[int], choice: ToolChoice, *, constrained: bool) -> ReplyFormat:
        think = self._think_tags
        ending = b"".join(map(self._tokenizer.token_bytes, prompt[-32:])).decode(errors="replace").rstrip()
        return ReplyFormat(
            think=None if think and ending.endswith(think.close) else think,
            thinking=think is not None and ending.endswith(think.open),
            format=self._prompter.format if choice.allowed else HERMES,
            names=tuple(tool.name for tool in choice.allowed),
            required=choice.required,
            parallel=choice.parallel,
            constrained=constrained and not choice.required,
        )

    @cached_property
    def _think_tags(self) -> ThinkTags | None:
        """A model reasons if it has a token for the tag, or its template writes or removes the tags."""
        user = {"role": "user", "content": "Hi"}
        for tags in THINK_TAGS:
            if self._token(tags.close) is not None or tags.open in self._prompter.probe([user]):
                return tags
            answer = {"role": "assistant", "content": f"{tags.open}Hmm.{tags.close}Hello."}
            prompt = self._prompter.probe([user, answer, user])
            if HARMONY_FINAL in prompt:
                return HARMONY
            if "Hello." in prompt and "Hmm." not in prompt:
                return tags
        return None

    def _token(self, text: str) -> int | None:
        """The id of the single token that spells `text`, if there is one."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return next((id for id in ids if self._tokenizer.token_bytes(id) == text.encode()), None)

    def _tokenizer_showing(self, markers: Sequence[str]) -> Tokenizer:
        """A view of the tokenizer in which `markers` are not special, since grammars forbid special tokens.

        Views are cached, because each needs a `TokenTrie` of its own.
        """
        special = self._tokenizer.special_token_ids
        shown = special & set(map(self._token, markers))
        if shown not in self._tokenizer_views:
            view = copy.copy(self._tokenizer)
            view.special_token_ids = special - shown
            self._tokenizer_views.setdefault(shown, view)
        return self._tokenizer_views[shown]


def _arguments(tool: Tool, size: SizeLimit) -> LarkSource:
    """The grammar of a tool's arguments. A fixed order would cost a model any that it writes late."""
    try:
        return json_source(tool.schema, size, any_order=True)
    except CorewiseError as error:
        if tool.function.get("strict") is False:
            return json_source({"type": "object"}, SizeLimit())
        raise CorewiseError(
            f"In the parameters of the tool {tool.name}: {error} "
            "Or set the tool's strict to false, to take any JSON object as its arguments."
        ) from None
