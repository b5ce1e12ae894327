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
from functools import partial
from typing import Any

from corewise._errors import CorewiseError
from corewise._text.continuation import Prefill, continued_prompt, is_continued
from corewise._text.errors import RenderLimitError
from corewise._text.grammar import Grammar, constraint_source
from corewise._text.images import AddImage
from corewise._text.messages import Chat, clean_messages
from corewise._text.reasoning import RECIPIENTS, Channels, ThinkTags
from corewise._text.reasoning_controls import ReasoningControls, ReasoningSettings
from corewise._text.template import ChatTemplate
from corewise._text.tokenizer import IncrementalDetokenizer, Tokenizer
from corewise._text.tools.choice import Tool, ToolChoice, check_tools
from corewise._text.tools.formats import HERMES
from corewise._text.tools.parameters import with_parameters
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
    images: Sequence[int] = ()
    """The number of the image that each of the prompt's markers stands for."""

    def detokenizer(
        self, stop: Sequence[str] = (), *, skip_special_tokens: bool = False
    ) -> IncrementalDetokenizer:
        return IncrementalDetokenizer(
            self.tokenizer,
            (*stop, *self.stop),
            skip_special_tokens=skip_special_tokens,
            continues=self.reply_format.continues,
        )

    def parser(self) -> ReplyParser:
        return ReplyParser(self.reply_format)


class ChatFormatter:
    """Prepares one model's chats. Its formats are detected lazily, by probing the template. Thread-safe."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, *, vocab_size: int, eos_token_ids: Collection[int]
    ) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._grammar = partial(Grammar, vocab_size=vocab_size, eos_token_ids=eos_token_ids)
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
        continue_final_message: object = None,
        constraint: Mapping[str, Any] | None = None,
        limit: int | None = None,
        add_image: AddImage | None = None,
    ) -> PreparedChat:
        """`constraint` has `json_schema`, `regex` or `choice`, and binds only the answer.

        `limit` is as for `Tokenizer.encode`: the caller still has the prompt's length to check.
        """
        reserved = ("self", "user") if self._reasoning.tags == RECIPIENTS else ()
        choice = check_tools(tools, tool_choice, parallel_tool_calls, reserved)
        chat, prefill = clean_messages(messages, add_image), None
        if is_continued(chat, continue_final_message):
            prefill = Prefill.of(chat[-1], self._any_think_tags)
            if prefill == ("", ""):  # there is nothing to go on from
                chat, prefill = chat[:-1] or [{"role": "user", "content": ""}], None
        settings = self._reasoning.settings(chat, reasoning_effort, reasoning_budget, chat_template_kwargs)
        text, trimmed = self._prompt(settings, choice.shown, prefill)
        text, images = self._template.images.marked(text) if self._template.images else (text, [])
        prompt = self._tokenizer.encode_chat(text, limit=limit)

        written = (prefill and prefill.answer) or ""
        if written and constraint and not choice.required:  # it has begun an answer, and so makes no call
            choice = ToolChoice()
        # These answers may begin with a newline of their own.
        exact_gap = bool(constraint) and "json_schema" not in (constraint or ()) and not choice.required
        reply_format = self._reply_format(prompt, choice, constrained=bool(constraint), exact_gap=exact_gap)
        if prefill and prefill.answer != "":
            reply_format = self._continued(reply_format, prefill, trimmed)
        tokenizer = self._tokenizer_showing(reply_format.markers)
        compile = partial(self._grammar, tokenizer)

        answer = {"answer": constraint_source(**constraint)} if constraint else {}
        grammar, budget = None, reply_format.budget(settings.budget)
        if reply_format.constrained and (written or reply_format.is_plain):
            grammar = compile(answer["answer"], written=written)
        elif answer or choice.allowed or budget:
            rules = reply_rules(reply_format, exact_gap=exact_gap)
            grammar, parameters = with_parameters(
                choice.allowed,
                reply_format.format.notation,
                lambda arguments: compile(rules, arguments | answer, budget=budget),
            )
            reply_format = replace(reply_format, parameters=parameters)
        return PreparedChat(prompt, grammar, reply_format, tokenizer, self._template.stop, images)

    def followable(self, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """`keywords` less the hints for which `prepare` would refuse them, and the names of those hints."""
        effort, variables, dropped = self._reasoning.followable(
            keywords.get("reasoning_effort"), keywords.get("chat_template_kwargs")
        )
        return {**keywords, "reasoning_effort": effort, "chat_template_kwargs": variables}, dropped

    @property
    def can_reason(self) -> bool:
        return self._reasoning.tags is not None

    def reads(self, field: str) -> bool:
        """Whether the template may read this field of a message."""
        return field in self._template.mentions

    def _prompt(
        self, settings: ReasoningSettings, tools: Sequence[Tool], prefill: Prefill | None
    ) -> tuple[str, str]:
        """As `continued_prompt` gives it."""
        chat, shown = self._prompter.arrange(settings.chat, tools)

        def render(chat: Chat, opens_turn: bool = True) -> str:
            return self._template.traced(chat, shown, settings.variables, add_generation_prompt=opens_turn)

        try:
            return (
                continued_prompt(chat, prefill, self._any_think_tags, render)
                if prefill
                else (render(chat), "")
            )
        except RenderLimitError:
            raise
        except CorewiseError:
            if (flattened := self._prompter.flattened(tools)) is None:
                raise
        return self._prompt(settings, flattened, prefill)

    @property
    def _any_think_tags(self) -> ThinkTags | None:
        return self._reasoning.tags or self._reasoning.tokens_only

    def _continued(self, reply_format: ReplyFormat, prefill: Prefill, trimmed: str) -> ReplyFormat:
        think, thinking = self._any_think_tags, prefill.answer is None
        return replace(
            reply_format,
            think=think if thinking or isinstance(think, Channels) else None,
            thinking=thinking,
            continues=bool(prefill.answer or prefill.reasoning),
            trimmed="" if reply_format.constrained else trimmed,  # a grammar goes on from the whole text
            starts_with_gap=False,
        )

    def _reply_format(
        self, prompt: list[int], choice: ToolChoice, *, constrained: bool, exact_gap: bool
    ) -> ReplyFormat:
        think = self._reasoning.tags
        if not (think or constrained or choice.required):
            think = self._reasoning.tokens_only
        names = tuple(tool.name for tool in choice.allowed)
        ending = b"".join(map(self._tokenizer.token_bytes, prompt[-32:])).decode(errors="replace")
        is_closed = think is not None and ending.rstrip().endswith(think.close)
        return ReplyFormat(
            think=None if is_closed else think,
            thinking=think is not None and ending.rstrip().endswith(think.open),
            starts_with_gap=is_closed and ending == ending.rstrip() and not exact_gap,
            format=self._prompter.format if names else HERMES,
            names=names,
            given_names={
                tool.name: tool.given_name for tool in choice.allowed if tool.name != tool.given_name
            },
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
