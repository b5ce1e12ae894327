"""Tool calls through real chat templates: `python -m benchmarks.templates FOLDER [FOLDER ...]`.

For each `*.jinja` file, transformers renders a chat in which the assistant reasons and calls tools. What it
adds to the generation prompt is a reply in the trained form. That reply must

1. pass our grammar, under `tool_choice` auto and required;
2. parse to the same reasoning and calls, whole and token by token;
3. replay, with the results, to the very prompt that transformers renders.

The second call's values hold quotes, newlines, backslashes and markup. Where a template shows no calls, the
reply is in the model's documented form, and transformers is handed it as the assistant's text. Where it shows
no tools, transformers is handed our system message, and where it escapes no quote, escaped strings. The
vocabulary has the bytes, and each control token that the template spells.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from corewise import CorewiseError
from corewise._text import ChatFormatter, ChatTemplate, ParsedReply, Tokenizer
from corewise._text.tools.choice import check_tools
from corewise._text.tools.formats import CALL_FORMATS
from corewise._text.tools.prompt import ToolPrompter

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CONTROL_TOKEN = re.compile(
    r'<\|[\w/"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|</?(?:think|tool_call|arg_\w+)>|\[/?[A-Z_]+\]'
)
END_OF_CALLS = r"<\|(call|eom_id|observation)\|>|<\|tool_response>"  # where that is not the end of a turn


def _tool(name, **properties):
    described = {key: schema | {"description": key} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it", "parameters": parameters},
    }


STRING = {"type": "string"}
PLACE = {"type": "object", "properties": {"lat": {"type": "number"}, "name": STRING}}
TOOLS = [
    _tool(
        "forecast",
        city=STRING,
        code=STRING,
        days={"type": "integer"},
        hourly={"type": "boolean"},
        near={"type": "array", "items": PLACE},
    ),
    _tool("write", text=STRING),
]
PLAIN = {"city": "São Paulo", "code": "12", "days": 3, "hourly": True, "near": [{"lat": -1.5, "name": "Sé"}]}
HARD = {"text": 'if a < b:\n    print("it\'s <b>{x}</b>", "C:\\new")\n'}
CASES = {"plain": [("forecast", PLAIN)], "hard": [("write", HARD)], "parallel": [("forecast", PLAIN)] * 2}
QUESTION = [{"role": "user", "content": "Will it rain?"}]
THOUGHT = "I need a tool."


def _json_calls(calls):
    return [json.dumps({"name": name, "arguments": each}, ensure_ascii=False) for name, each in calls]


def _python_call(name, arguments):
    values = (
        each if isinstance(each, bool) else json.dumps(each, ensure_ascii=False)
        for each in arguments.values()
    )
    return f"{name}({', '.join(f'{key}={value}' for key, value in zip(arguments, values, strict=True))})"


def _deepseek_call(name, arguments):
    body = json.dumps(arguments, ensure_ascii=False)
    return f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{body}\n```<｜tool▁call▁end｜>"


DOCUMENTED = {
    "Hermes": lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _json_calls(calls)),
    "Phi-4": lambda calls: f"<|tool_call|>[{', '.join(_json_calls(calls))}]<|/tool_call|>",
    "Granite 3": lambda calls: f"<|tool_call|>[{', '.join(_json_calls(calls))}]",
    "LFM2": lambda calls: (
        f"<|tool_call_start|>[{', '.join(_python_call(*c) for c in calls)}]<|tool_call_end|>"
    ),
    "DeepSeek V3": lambda calls: (
        "<｜tool▁calls▁begin｜>" + "\n".join(_deepseek_call(*call) for call in calls) + "<｜tool▁calls▁end｜>"
    ),
}


class MismatchError(Exception):
    pass


class Trial:
    """One template, in corewise and in transformers."""

    def __init__(self, source: str, folder: Path) -> None:
        self.source = source
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Backend(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([*TOKENS.values(), *sorted(set(CONTROL_TOKEN.findall(source)))])
        backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(TOKENS | {"chat_template": source}))
        self.tokenizer = Tokenizer.load(folder)
        vocabulary = {"vocab_size": self.tokenizer.size, "eos_token_ids": self.tokenizer.eos_token_ids}
        template = ChatTemplate.load(folder)
        self.formatter = ChatFormatter(template, self.tokenizer, **vocabulary)

        turn = self.formatter.prepare(QUESTION, TOOLS)
        self.call_format = turn.reply_format.format
        self.format_name = next(name for name, each in CALL_FORMATS.items() if each == self.call_format)
        # Reasoning is turned on where the template has a switch.
        self.variables = {name: True for name in ("enable_thinking",) if name in source}
        self.shows_tools = "Does it" in self.render(QUESTION, TOOLS)
        self.is_fallback = self.format_name == "Hermes" and "You can call these" in self.prepare(QUESTION)[1]
        chat = [*QUESTION, {"role": "assistant", "content": "Rain"}, *QUESTION]
        answered = self.render(chat, TOOLS) + self.render(chat, None)
        ends = re.findall(r"Rain\s*(<[^<>]+>)", answered)
        self.end_of_turn = "|".join([END_OF_CALLS, *map(re.escape, ends)])
        self.opening, self.tools = QUESTION, TOOLS
        raw = re.search(r"""["'](["'])["'] \+ arg_value \+""", source)
        self.raw_quote = raw and raw[1]
        if not self.shows_tools:  # transformers gets the system message that we write
            self.opening, self.tools = ToolPrompter(template).arrange(QUESTION, check_tools(TOOLS).shown)
            self.shows_tools = "tools" in self.opening[0]

    def render(self, chat, tools, continue_final_message=False):
        """The prompt from transformers, or nothing if the template refuses."""
        given = TOKENS | self.variables | {"chat_template": self.source}
        given["continue_final_message" if continue_final_message else "add_generation_prompt"] = True
        try:
            return render_jinja_template([chat], tools=tools, **given)[0][0]
        except Exception:
            return ""

    def prepare(self, chat, tools=TOOLS, **keywords):
        turn = self.formatter.prepare(chat, tools, chat_template_kwargs=self.variables, **keywords)
        return turn, b"".join(map(self.tokenizer.token_bytes, turn.prompt)).decode()

    def escaped(self, value):
        if not (self.raw_quote and isinstance(value, str)):
            return value
        return re.sub(rf"[\\{self.raw_quote}]", r"\\\g<0>", value)

    def expected(self, calls, ids):
        """The prompt after the results, and the reply that leads to it if the template cannot show calls."""
        reasoning = dict.fromkeys(("reasoning_content", "thinking"), THOUGHT)
        results = [{"role": "tool", "tool_call_id": id, "content": "Rain"} for id in ids]
        calls = [(name, {key: self.escaped(each) for key, each in given.items()}) for name, given in calls]
        contents = [[{"type": "thinking", "thinking": THOUGHT}]] * ("[THINK]" in self.source) + [""]
        for content in contents:
            for encode in (dict, lambda arguments: json.dumps(arguments, ensure_ascii=False)):
                made = [
                    {"id": id, "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
                    for id, (name, arguments) in zip(ids, calls, strict=True)
                ]
                message = {"role": "assistant", "content": content, "tool_calls": made} | reasoning
                prompt = self.render([*self.opening, message, *results], self.tools)
                if calls[0][0] in prompt.partition(QUESTION[0]["content"])[2].partition("Rain")[0]:
                    return prompt, None
        reply = DOCUMENTED[self.format_name](calls)
        message = {"role": "assistant", "content": reply} | reasoning
        return self.render([*self.opening, message, *results], self.tools), reply

    def trained_reply(self, calls):
        turn, prompt = self.prepare(QUESTION)
        if prompt != self.render(self.opening, self.tools):
            raise MismatchError("the first prompt differs")
        whole, reply = self.expected(calls, [letter * 9 for letter in "ab"[: len(calls)]])
        think = turn.reply_format.think
        if reply is None:
            before, after = (text.partition(QUESTION[0]["content"])[2] for text in (prompt, whole))
            start = _common(before, after)
            if not after.startswith(before):  # history lacks the tag that opened the reasoning
                start = after.rfind("<", 0, start + 1) if "<" in after[start - 2 : start + 1] else start
                after = after[:start] + re.sub(r"^(<think>)?\s*</think>", "", after[start:])
            end = re.compile(self.end_of_turn).search(after, after.index(calls[0][0]))
            reply = after[start : end and end.start()]
        if turn.reply_format.thinking and think.close not in reply:
            reply = THOUGHT + think.close + reply
        return reply

    def check(self, calls):
        reply = self.trained_reply(calls)
        for choice in ("required", "auto"):
            turn, _ = self.prepare(QUESTION, tool_choice=choice)
            tokens = self.sample(turn, reply, choice)
            text = turn.detokenizer()
            pieces = [*map(text.push, tokens), text.flush()]
            for cut in (["".join(pieces)], pieces):
                parser = turn.parser()
                parsed = ParsedReply.of(
                    [*(each for piece in cut for each in parser.push(piece)), *parser.flush()]
                )
                found = [(call.name, json.loads(call.arguments)) for call in parsed.calls]
                if (parsed.reasoning, parsed.content, found) != (THOUGHT * (THOUGHT in reply), "", calls):
                    raise MismatchError(f"it parses to {parsed}")
        made = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in parsed.calls]
        message = {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": made}
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in parsed.calls]
        _, ours = self.prepare([*QUESTION, message, *results])
        theirs, _ = self.expected(calls, [call.id for call in parsed.calls])
        if ours != theirs:
            same = _common(ours, theirs)
            raise MismatchError(f"the replay has {ours[same:][:30]!r} for {theirs[same:][:30]!r}")

    def sample(self, turn, reply, choice):
        """The tokens of a model that is set on `reply`, and takes the longest that the mask allows."""
        spelled = list(map(self.tokenizer.token_bytes, range(self.tokenizer.size)))
        matcher, rest, tokens = turn.grammar.matcher(), reply.encode(), []
        while rest:
            allowed = np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little"))
            fitting = [int(token) for token in allowed if rest.startswith(spelled[token])]
            if not fitting:
                raise MismatchError(
                    f"under {choice}, the grammar stops at {rest.decode(errors='replace')[:30]!r}"
                )
            tokens.append(max(fitting, key=lambda token: len(spelled[token])))
            matcher.advance(tokens[-1])
            rest = rest[len(spelled[tokens[-1]]) :]
        if not matcher.accepts(min(self.tokenizer.eos_token_ids)):
            raise MismatchError(f"under {choice}, the grammar does not let it end")
        return tokens


def _common(one: str, other: str) -> int:
    """The length of the start that two texts share."""
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(min(one, other))
    )


def verdict(path: Path) -> tuple[str, str, str]:
    """A template's format, its outcome, and the reason for that."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            trial = Trial(path.read_text(encoding="utf-8"), Path(folder))
        except CorewiseError as error:
            return "", "refused", str(error)[:120]
    if trial.is_fallback:
        cause = (
            "its format is not one of ours" if trial.shows_tools else "the template has no place for tools"
        )
        return "Hermes", "fallback", cause
    for name, calls in CASES.items():
        try:
            if trial.call_format.link or len(calls) == 1:
                trial.check(calls)
        except (MismatchError, CorewiseError) as error:
            return trial.format_name, "differs", f"{name}: {error}"[:200]
    shown = {"tools": trial.shows_tools, "calls": trial.expected(CASES["plain"], ["a" * 9])[1] is None}
    if missing := [name for name, is_shown in shown.items() if not is_shown]:
        return trial.format_name, "exact with our text", f"the template shows no {' or '.join(missing)}"
    if trial.raw_quote:
        return trial.format_name, "exact with our text", "the template escapes no quote"
    return trial.format_name, "exact", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    paths = [path for folder in parser.parse_args().folders for path in sorted(folder.glob("*.jinja"))]
    outcomes = Counter()
    print("| Template | Format | Outcome | Why |\n|---|---|---|---|")
    for path in paths:
        format_name, outcome, reason = verdict(path)
        outcomes[outcome] += 1
        print(f"| {path.stem} | {format_name} | {outcome} | {reason} |", flush=True)
    print(
        f"\n{len(paths)} templates: " + ", ".join(f"{count} {name}" for name, count in outcomes.most_common())
    )


if __name__ == "__main__":
    main()
