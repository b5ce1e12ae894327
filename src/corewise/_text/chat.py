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
from dataclasses import dataclass, replace
from typing import Any

from corewise._errors import CorewiseError
from corewise._text.grammar import Grammar, constraint_source
from corewise._text.messages import clean_messages
from corewise._text.reasoning import RECIPIENTS
from corewise._text.reasoning_controls import ReasoningControls
from corewise._text.schema import SizeLimit
from corewise._text.template import ChatTemplate
from corewise._text.tokenizer import IncrementalDetokenizer, Tokenizer
from corewise._text.tools.choice import ToolChoice, check_tools
from corewise._text.tools.formats import HERMES
from corewise._text.tools.parser import ReplyParser
from corewise._text.tools.prompt import ToolPrompter
from corewise._text.tools.reply import ReplyFormat, reply_rules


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

    def detokenizer(
        self, stop: Sequence[str] = (), *, skip_special_tokens: bool = False
    ) -> IncrementalDetokenizer:
        stops = (*stop, *self.stop)
        return IncrementalDetokenizer(self.tokenizer, stops, skip_special_tokens=skip_special_tokens)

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
        self._reasoning = ReasoningControls(template, lambda text: self._token(text) is not None)
        self._tokenizer_views: dict[frozenset[int], Tokenizer] = {frozenset(): tokenizer}

    def prepare(
        self,
        messages: object,
        tools: object = None,
        *,
        tool_choice: object = None,
        parallel_tool_calls: object = None,
        reasoning_effort: object = None,
        reasoning_budget: object = None,
        chat_template_kwargs: object = None,
        constraint: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> PreparedChat:
        """`constraint` has `json_schema`, `regex` or `choice`, and binds only the answer.

        `limit` is as for `Tokenizer.encode`: the caller still has the prompt's length to check.
        """
        choice = check_tools(tools, tool_choice, parallel_tool_calls)
        chat, shown = self._prompter.arrange(clean_messages(messages), choice.shown)
        chat, variables, tokens = self._reasoning.settings(
            chat, reasoning_effort, reasoning_budget, chat_template_kwargs
        )
        prompt = self._template.encode(self._tokenizer, chat, tools=shown, variables=variables, limit=limit)
        # These answers may begin with a newline of their own.
        exact_gap = bool(constraint) and "json_schema" not in (constraint or ()) and not choice.required
        reply_format = self._reply_format(prompt, choice, constrained=bool(constraint), exact_gap=exact_gap)
        tokenizer = self._tokenizer_showing(reply_format.markers)

        size, notation = SizeLimit(), reply_format.format.notation
        compiled = {tool.name: tool.compile(notation, size) for tool in choice.allowed}
        reply_format = replace(
            reply_format, parameters={name: values for name, (values, _) in compiled.items()}
        )
        parts = {f"arguments_{index}": source for index, (_, source) in enumerate(compiled.values())}
        if constraint:
            parts["answer"] = constraint_source(**constraint)
        grammar, budget = None, reply_format.budget(tokens)
        if constraint and not (compiled or reply_format.think or reply_format.starts_with_gap):
            grammar = Grammar(tokenizer, parts["answer"], **self._vocabulary)
        elif parts or budget:
            rules = reply_rules(reply_format, exact_gap=exact_gap)
            grammar = Grammar(tokenizer, rules, parts, budget=budget, **self._vocabulary)
        return PreparedChat(prompt, grammar, reply_format, tokenizer, self._template.stop)

    def followable(self, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """`keywords` less the hints for which `prepare` would refuse them, and the names of those hints."""
        effort, variables, dropped = self._reasoning.followable(
            keywords.get("reasoning_effort"), keywords.get("chat_template_kwargs")
        )
        return {**keywords, "reasoning_effort": effort, "chat_template_kwargs": variables}, dropped

    def reads(self, field: str) -> bool:
        """Whether the template may read this field of a message."""
        return field in self._template.mentions

    def _reply_format(
        self, prompt: list[int], choice: ToolChoice, *, constrained: bool, exact_gap: bool
    ) -> ReplyFormat:
        think = self._reasoning.tags
        if not (think or constrained or choice.required):
            think = self._reasoning.tokens_only
        names = tuple(tool.name for tool in choice.allowed)
        for name in {"self", "user"}.intersection(names) if think == RECIPIENTS else ():
            raise CorewiseError(f"This model keeps the name {name} for its own messages. Rename that tool.")
        ending = b"".join(map(self._tokenizer.token_bytes, prompt[-32:])).decode(errors="replace")
        is_closed = think is not None and ending.rstrip().endswith(think.close)
        return ReplyFormat(
            think=None if is_closed else think,
            thinking=think is not None and ending.rstrip().endswith(think.open),
            starts_with_gap=is_closed and ending == ending.rstrip() and not exact_gap,
            format=self._prompter.format if names else HERMES,
            names=names,
            required=choice.required,
            parallel=choice.parallel,
            constrained=constrained and not choice.required,
        )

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
