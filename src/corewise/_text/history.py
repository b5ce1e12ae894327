"""Ways to rearrange a chat for a template that refuses it or drops part of it. None loses any text.

Each leaves the earlier messages as they were where it can, so that a growing chat keeps its cached prefix.
"""

import re
import secrets
from itertools import groupby, takewhile
from typing import Any

from corewise._text.messages import SYSTEM_ROLES, Chat
from corewise._text.reasoning import REASONING_ENDS, REASONING_FIELDS, reasoning_of
from corewise._text.taint import join, shadow_of, trusted

SPLICED_TRIGGERS = ("[TOOL_CALLS]", "<|tool_call>")
"""What begins a call in Mistral's and Gemma 4's templates, where text must share the turn of its calls."""

_PREAMBLE = str(secrets.randbits(64))  # a field that no caller's message has
_NOTHING = "..."


def with_one_opening_system(chat: Chat) -> Chat:
    opening = list(takewhile(_is_system, chat))
    return [opening[0] | {"content": _joined(opening)}, *chat[len(opening) :]] if opening else chat


def with_late_system_as_user(chat: Chat) -> Chat:
    """In its place, since it is about that point of the chat."""
    start = len(list(takewhile(_is_system, chat)))
    return [*chat[:start], *(each | {"role": "user"} if _is_system(each) else each for each in chat[start:])]


def with_no_system_role(chat: Chat) -> Chat:
    return with_system_in_first_question(with_late_system_as_user(with_one_opening_system(chat)))


def with_system_in_first_question(chat: Chat) -> Chat:
    if not _is_system(chat[0]):
        return chat
    end = 2 if chat[1:] and chat[1]["role"] == "user" else 1
    return [chat[end - 1] | {"role": "user", "content": _joined(chat[:end])}, *chat[end:]]


def with_system_in_last_question(chat: Chat) -> Chat:
    """Older Mistral templates put it there themselves, but only if that question ends the chat."""
    last = max((index for index, message in enumerate(chat) if message["role"] == "user"), default=0)
    if not (last and _is_system(chat[0])):
        return with_system_in_first_question(chat)
    return [*chat[1:last], chat[last] | {"content": _joined([chat[0], chat[last]])}, *chat[last + 1 :]]


def with_results_after_their_calls(chat: Chat) -> Chat:
    """A user may have written while a tool ran."""
    turns: list[Chat] = []  # a message, and a slot for the result of each of its calls
    waiting: dict[str, tuple[Chat, int]] = {}
    for message in chat:
        if is_result(message) and (slot := waiting.pop(str(message.get("tool_call_id")), None)):
            slot[0][slot[1]] = message
            continue
        calls = message.get("tool_calls", ())
        turns.append([message, *({} for _ in calls)])
        waiting |= {str(call.get("id")): (turns[-1], place) for place, call in enumerate(calls, 1)}
    return [message for turn in turns for message in turn if message]


def with_stray_results_as_text(chat: Chat) -> Chat:
    """Results that follow no call become the user's, several in one turn so that roles alternate."""
    arranged: Chat = []
    for are_results, run in groupby(chat, is_result):
        messages = list(run)
        due = len(arranged[-1].get("tool_calls", ())) if arranged else 0
        arranged += [*messages[:due], *_as_user_text(messages[due:])] if are_results else messages
    return arranged


def with_results_as_text(chat: Chat) -> Chat:
    runs = ((are_results, list(run)) for are_results, run in groupby(chat, is_result))
    return [message for are_results, run in runs for message in (_as_user_text(run) if are_results else run)]


def with_repeated_roles_joined(chat: Chat) -> Chat:
    runs: list[Chat] = []
    for message in chat:
        if runs and _can_join(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] if len(run) == 1 else _as_one_message(run) for run in runs]


def with_alternating_roles(chat: Chat) -> Chat:
    """Adds an empty turn wherever one is missing. Calls and results do not end the assistant's turn."""
    arranged, is_users_turn = [], True
    for message in with_results_after_their_calls(chat):
        if not _is_system(message):
            if (message["role"] == "user") != is_users_turn:
                arranged.append({"role": "user" if is_users_turn else "assistant", "content": ""})
            is_users_turn = message["role"] == "assistant" and "tool_calls" not in message
        arranged.append(message)
    return arranged


def with_no_empty_message(chat: Chat) -> Chat:
    return [
        each if each["content"].strip() or "tool_calls" in each else each | {"content": _NOTHING}
        for each in chat
    ]


def with_calls_in_own_messages(chat: Chat) -> Chat:
    """Llama 3's templates show a message's text or its calls, never both."""
    parted = []
    for message in chat:
        if _has_text_and_calls(message):  # gpt-oss's shows reasoning only beside a call
            parted += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            parted.append(message)
    return parted


def with_text_set_aside(chat: Chat) -> Chat:
    """For `spliced` to put back, where the template would drop it or put it after the results."""
    return [
        each | {"content": "", _PREAMBLE: each["content"]} if _has_text_and_calls(each) else each
        for each in chat
    ]


def spliced(prompt: str, chat: Chat) -> str:
    """The prompt of `chat`, with each text that was set aside before the trigger of its calls."""
    callers = [message for message in chat if "tool_calls" in message]
    if not any(_PREAMBLE in message for message in callers):
        return prompt
    triggers = "|".join(map(re.escape, SPLICED_TRIGGERS))
    starts = [match.start() for match in re.finditer(triggers, shadow_of(prompt))]
    texts = []
    for message in callers:  # which has one trigger for all its calls, or one for each
        others = (len(message["tool_calls"]) - 1) * (len(starts) > len(callers))
        texts += [message.get(_PREAMBLE, ""), *[""] * others]
    if len(starts) != len(texts):
        return prompt
    pieces = [prompt[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True)]
    return join(piece for pair in zip(pieces, [*texts, ""], strict=True) for piece in pair)


def is_result(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "tool")


def _is_system(message: dict[str, Any]) -> bool:
    return message["role"] in SYSTEM_ROLES


def _has_text_and_calls(message: dict[str, Any]) -> bool:
    return "tool_calls" in message and bool(message["content"].strip())


def _joined(messages: Chat) -> str:
    return join(filter(None, (message["content"] for message in messages)), "\n\n")


def _as_user_text(results: Chat) -> Chat:
    open, close = trusted("<tool_response>"), trusted("</tool_response>")
    texts = [join([open, message["content"], close], "\n") for message in results]
    return [{"role": "user", "content": join(texts, "\n")}] if results else []


def _can_join(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    """Text cannot come after calls, nor before a think block: templates would take it for reasoning."""
    if earlier["role"] != later["role"] or "tool_calls" in earlier:
        return False
    has_think_block = any(end in later["content"] for end in REASONING_ENDS)
    return bool(later["role"] == "user" or (later["role"] == "assistant" and not has_think_block))


def _as_one_message(run: Chat) -> dict[str, Any]:
    fields = {key: value for each in run for key, value in each.items() if key not in REASONING_FIELDS}
    if reasoning := "\n\n".join(filter(None, map(reasoning_of, run))):
        fields[REASONING_FIELDS[0]] = reasoning
    return fields | {"content": _joined(run)}
