"""Unusual chats through real chat templates: `python -m benchmarks.histories FOLDER [FOLDER ...]`.

Each history goes through each `*.jinja` file, in corewise and in transformers. The outcomes are

exact       transformers shows every text and call, and our prompt is the same
rearranged  transformers refuses the chat or loses part of it, and our prompt has it all
our text    the chat has calls, and the template has no format of ours, so we write them in Hermes form
differs     transformers shows it all, and our prompt is another
lossy       our prompt lacks a part
refused     we raise an error

A template that shows no plain exchange of question and answer is left out: it is for speech or translation.
"""

import argparse
import json
import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.templates import TOOLS, Trial
from corewise import CorewiseError

OUTCOMES = ("exact", "rearranged", "our text", "differs", "lossy", "refused")
CUT_ARGUMENTS = '{"city": "Text99'

HISTORIES = {
    "a system message": "system user assistant user",
    "system and developer": "system developer user",
    "a system message in mid-chat": "system user assistant system user",
    "a system message last": "user assistant user system",
    "only a system message": "system",
    "two user turns": "system user user",
    "two assistant turns": "user assistant assistant user",
    "an assistant turn first": "system assistant user",
    "an empty answer": "user empty user",
    "a call and its result": "system user call result",
    "text beside a call": "system user text+call result assistant user",
    "text, then a call": "user assistant call result",
    "a user turn after a result": "system user call result user",
    "a system message after a result": "system user call result developer",
    "a user turn before a result": "user call user result",
    "a call with no result": "user call user",
    "one result for two calls": "user call+call result user",
    "a result with no call": "system result user",
    "a call cut short": "user cut result user",
    "all at once": "system developer assistant user user text+call result system user cut user",
    "continued": "system user assistant user continued",
    "continued after reasoning": "user thought+continued",
    "continued after a result": "system user call result continued",
}


def history(turns: str) -> list[dict]:
    """Every text and every call's argument is `Text` and a number of its own."""
    chat, ids, texts = [], [], (f"Text{number:02}" for number in range(99))
    for turn in turns.split():
        parts = turn.split("+")
        message = {"role": turn if turn in ("system", "developer", "user") else "assistant", "content": ""}
        if turn == "result":
            message |= {"role": "tool", "name": "forecast", "tool_call_id": ids.pop(0) if ids else "z" * 9}
        if "thought" in parts:
            message["reasoning_content"] = next(texts)
        if set(parts) - {"call", "cut", "empty"}:
            message["content"] = next(texts)
        for part in filter({"call", "cut"}.__contains__, parts):
            ids.append(f"call{len(chat):02}{len(ids):03}")
            arguments = CUT_ARGUMENTS if part == "cut" else {"city": next(texts)}
            call = {
                "id": ids[-1],
                "type": "function",
                "function": {"name": "forecast", "arguments": arguments},
            }
            message.setdefault("tool_calls", []).append(call)
        chat.append(message)
    return chat


def outcome(trial: Trial, turns: str) -> tuple[str, str]:
    """One of `OUTCOMES`, and our prompt or error."""
    chat, uses_tools = history(turns), bool(re.search("call|cut|result", turns))
    tools = TOOLS if uses_tools else None
    continues = {"continue_final_message": True} if turns.endswith("continued") else {}
    texts = set(re.findall(r"Text\d\d", json.dumps(chat)))
    if not trial.formatter.can_reason:  # such a model has no place for reasoning
        texts -= {chat[-1].get("reasoning_content")}
    try:
        ours = trial.prepare(chat, tools, **continues)[1]
    except CorewiseError as error:
        return "refused", str(error)
    if not all(text in ours for text in texts) or (uses_tools and "Does it" not in ours):
        return "lossy", ours
    if not re.search("['\"]developer['\"]", trial.source):  # it is OpenAI's newer name for the same role
        chat = [each | {"role": "system"} if each["role"] == "developer" else each for each in chat]
    theirs = trial.render(chat, tools, **continues)
    if ours == theirs:
        return "exact", ours
    if (
        "cut" in turns
        or not all(text in theirs for text in texts)
        or (uses_tools and "Does it" not in theirs)
    ):
        return "rearranged", ours
    return "our text" if uses_tools and trial.is_fallback else "differs", ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--show", nargs="*", default=OUTCOMES[3:], help="outcomes to list one by one")
    arguments = parser.parse_args()
    counts, left_out = defaultdict(Counter), []
    for path in (path for folder in arguments.folders for path in sorted(folder.glob("*.jinja"))):
        with tempfile.TemporaryDirectory() as folder:
            try:
                trial = Trial(path.read_text(encoding="utf-8"), Path(folder))
            except CorewiseError:
                trial = None
        if not trial or outcome(trial, "user assistant user")[0] != "exact":
            left_out.append(path.stem)
            continue
        for name, turns in HISTORIES.items():
            found, detail = outcome(trial, turns)
            counts[name][found] += 1
            if found in arguments.show:
                print(f"{path.stem}, {name}: {found}: {detail[-300:]!r}", flush=True)
    print(f"\n| History | {' | '.join(OUTCOMES)} |\n{'|---' * (1 + len(OUTCOMES))}|")
    for name, row in {**counts, "All": sum(counts.values(), Counter())}.items():
        print(f"| {name} | {' | '.join(str(row[each]) for each in OUTCOMES)} |")
    print(f"\nLeft out: {', '.join(left_out) or 'none'}")


if __name__ == "__main__":
    main()
