"""The interactive chat. Each turn sends the whole history, and the prefix cache supplies its KV."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from corewise._cli import terminal
from corewise._cli.answer import stream_answer
from corewise._cli.conversation import ChatExchange, Conversation
from corewise._cli.flags import ModelFlags
from corewise._cli.prompts import as_request
from corewise._cli.rehearsal import rehearse
from corewise._engine.api import LLM
from corewise._engine.api.llm import model_of
from corewise._engine.request_options import CHAT_OPTIONS, picked
from corewise._errors import CorewiseError, EngineError

_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)
_FENCE = '"""'
_HELP = f"""\
/clear        Forget the conversation, but not the system message
/undo         Forget the last question and its answer
/system TEXT  Set the system message; with no TEXT, remove it
/exit         Leave, as Ctrl-D does
{_FENCE}           Begin or end a message of several lines
Ctrl-C        Stop an answer, or discard what has been typed"""


def run_chat(flags: ModelFlags, keywords: Mapping[str, Any], system: str | None) -> None:
    rehearse(flags, keywords, as_request("Hi", system=system, raw=False))
    with flags.load() as llm:
        _enable_line_editing()
        terminal.note(f"Chatting with {flags.model}. /help lists the commands; Ctrl-D leaves.")
        chat = Chat(llm, keywords, system)
        while True:
            try:
                terminal.note()
                chat.take(_read_message())
            except EOFError:
                return
            except KeyboardInterrupt:
                terminal.note()
                terminal.note("[Ctrl-D or /exit leaves.]")
            except EngineError:  # every later turn would fail too
                raise
            except CorewiseError as error:
                terminal.note(f"error: {error}")


class Chat:
    def __init__(self, llm: LLM, keywords: Mapping[str, Any], system: str | None) -> None:
        self._llm, self._keywords, self._options = llm, keywords, picked(keywords, CHAT_OPTIONS)
        self.conversation = Conversation(system, llm.max_context, keywords.get("max_tokens"))

    def take(self, text: str) -> None:
        """A command or a question. An error leaves the history as it was, and `EOFError` ends the chat."""
        if command := _COMMAND.fullmatch(text.rstrip()):
            self._obey(*command.groups())
        elif text.strip():
            self._answer(text)

    def _obey(self, name: str, argument: str | None) -> None:
        match name, argument:
            case "exit" | "quit" | "bye", None:
                raise EOFError
            case "help" | "?", None:
                for line in _HELP.splitlines():
                    terminal.note(line)
            case "clear", None:
                self.conversation.turns.clear()
                terminal.note("[The conversation is forgotten.]")
            case "undo", None:
                del self.conversation.turns[-1:]
                terminal.note(f"[{terminal.counted(len(self.conversation.turns), 'turn')} left.]")
            case "system", _:
                self._check_fits(as_request("Hi", system=argument, raw=False))
                self.conversation.system = argument
                terminal.note(f"[The system message is {'set' if argument else 'removed'}.]")
            case _:
                raise CorewiseError(
                    f"/{name} is not a command in this form. See /help, or begin with a space to send it."
                )

    def _answer(self, question: str) -> None:
        conversation = self.conversation
        self._check_fits(conversation.messages(question, dropped=len(conversation.turns)))
        if dropped := conversation.overflow(question, self._count_tokens):
            oldest = "turn" if dropped == 1 else f"{dropped:,} turns"
            terminal.note(f"[The context is full: dropping the oldest {oldest}.]")
        shown: list[str] = []
        try:
            stream_answer(self._llm, conversation.messages(question, dropped), self._keywords, shown)
        except KeyboardInterrupt:
            terminal.note("[Stopped.]")
            if not shown:
                return
        conversation.record(ChatExchange(question, "".join(shown)), dropped)

    def _check_fits(self, messages: object) -> None:
        model_of(self._llm).prompts.chat(messages, None, self._llm.max_context, self._options)

    def _count_tokens(self, messages: object) -> int:
        """With no limit, which is safe because the history and the question have each been held to one."""
        return len(model_of(self._llm).prompts.chat(messages, None, sys.maxsize, self._options).tokens)


def _enable_line_editing() -> None:
    with suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):  # so that pasted lines arrive as one message
            readline.parse_and_bind("set enable-bracketed-paste on")


def _read_message() -> str:
    text = _read_line(">>> ")
    if not text.startswith(_FENCE):
        return text
    text = text.removeprefix(_FENCE)
    while not text.rstrip().endswith(_FENCE):
        text += "\n" + _read_line("... ")
    return text.rstrip().removesuffix(_FENCE).strip("\n")


def _read_line(prompt: str) -> str:
    try:
        if terminal.is_terminal(sys.stdout):
            return input(prompt)
        terminal.note(prompt, end="")  # `input` would put it among the answers
        return input()
    except UnicodeDecodeError as error:
        raise CorewiseError(
            f"That line is not valid {error.encoding}. Check the terminal's encoding."
        ) from None
    except EOFError:
        terminal.note()
        raise
