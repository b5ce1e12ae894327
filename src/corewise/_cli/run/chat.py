"""`corewise run MODEL` on a terminal: a chat."""

import re
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from corewise._cli import terminal
from corewise._cli.flags import ModelFlags
from corewise._cli.run.once import stream_answer
from corewise._errors import CorewiseError, EngineError
from corewise._files import is_file
from corewise._stats import format_count

if TYPE_CHECKING:
    from corewise._engine.api import LLM


_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)
_FENCE = '"""'
_HELP = f"""\
/clear        Forget the conversation, but not the system message
/image FILE   Attach a picture to the next question
/undo         Forget the last question and its answer
/system TEXT  Set the system message; with no TEXT, remove it
/exit         Leave, as Ctrl-D does
{_FENCE}           Begin or end a message of several lines
Ctrl-C        Stop an answer, or discard what has been typed"""


def run_chat(flags: ModelFlags, keywords: Mapping[str, Any], system: str | None, images: list[bytes]) -> None:
    from corewise._engine.api.conversation import build_prompt
    from corewise._engine.api.dry_run import dry_run

    greeting = build_prompt("Hi", system=system, raw=False, images=images)
    with flags.load(dry_run(flags.check(), keywords, greeting)) as llm:
        _enable_line_editing()
        terminal.note(f"Chatting with {flags.model}. /help lists the commands; Ctrl-D leaves.")
        repl = ChatRepl(llm, keywords, system)
        repl.images += images
        while True:
            try:
                terminal.note()
                repl.handle(_read_message())
            except EOFError:
                return
            except KeyboardInterrupt:
                terminal.note()
                terminal.note("[Ctrl-D or /exit leaves.]")
            except EngineError:  # every later turn would fail too
                raise
            except CorewiseError as error:
                terminal.note(f"error: {error}")


class ChatRepl:
    def __init__(self, llm: "LLM", keywords: Mapping[str, Any], system: str | None) -> None:
        from corewise._engine.api.conversation import Conversation
        from corewise._engine.api.llm import model_of

        self._llm, self._keywords = llm, keywords
        self.conversation = Conversation.for_model(model_of(llm).prompts, llm.max_context, keywords, system)
        self.images: list[bytes] = []
        """They go with the next question."""

    def handle(self, text: str) -> None:
        """A command or a question. `EOFError` ends the chat."""
        if command := _COMMAND.fullmatch(text.rstrip()):
            self._run_command(*command.groups())
        elif text.strip():
            self._answer(text)

    def _run_command(self, name: str, argument: str | None) -> None:
        match name, argument:
            case "exit" | "quit" | "bye", None:
                raise EOFError
            case "help" | "?", None:
                for line in _HELP.splitlines():
                    terminal.note(line)
            case "clear", None:
                self.conversation.turns.clear()
                self.images.clear()
                terminal.note("[The conversation is forgotten.]")
            case "undo", None:
                del self.conversation.turns[-1:]
                terminal.note(f"[{format_count(len(self.conversation.turns), 'turn')} left.]")
            case "image", str(name):
                self._attach(name)
            case "system", _:
                self.conversation.set_system(argument)
                terminal.note(f"[The system message is {'set' if argument else 'removed'}.]")
            case _:
                raise CorewiseError(
                    f"/{name} is not a command in this form. See /help, or begin with a space to send it."
                )

    def _attach(self, name: str) -> None:
        """A terminal quotes the path of a file that is dropped on it, or escapes its spaces."""
        from corewise._engine.api.conversation import read_image, with_images

        with suppress(ValueError):
            (name,) = [name] if is_file(name) else shlex.split(name)
        images = [*self.images, read_image(name)]
        self.conversation.turns_to_drop(with_images("", images))  # raises if the model cannot take them
        self.images = images
        terminal.note(f"[The next question has {format_count(len(images), 'picture')}.]")

    def _answer(self, text: str) -> None:
        from corewise._engine.api.conversation import with_images

        question = with_images(text, self.images)
        if dropped := self.conversation.turns_to_drop(question):
            oldest = "turn" if dropped == 1 else f"{dropped:,} turns"
            terminal.note(f"[The context is full: dropping the oldest {oldest}.]")
        shown: list[str] = []
        try:
            stream_answer(self._llm, self.conversation.messages(question, dropped), self._keywords, shown)
        except KeyboardInterrupt:
            terminal.note("[Stopped.]")
            if not shown:
                return
        self.conversation.record(question, "".join(shown), dropped)
        self.images.clear()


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
