"""Drives a grammar's token mask as a model would, with no model."""

import json
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from corewise._text import ChatFormatter, ChatTemplate, Grammar, ParsedReply, Tokenizer
from support.chat_formats import ENDS, MODELS
from support.chat_formats import VOCAB_SIZE as CHAT_VOCAB_SIZE
from support.tokenizer import VOCAB_SIZE, write_tokenizer

END = 2
# Tokens that cross JSON's punctuation, as those of real vocabularies do.
_CROSSING = [
    *('{"', '":', '": "', '",', '","', '", "', '"}', '"},{"', ', "', ' "', '":{"', "},", "],", "1,"),
    *('"a"', 'a"', 'a":', ',"a":', '"":', '\\"', "\\u0061", "ab", "00", "99", "-0", ".0"),
]
# What an edge-seeking walk writes whenever it can.
_LEANINGS = [
    b"",
    b"",
    b"9",
    b"0",
    b"-9",
    b"-0.",
    b"1e",
    b"0.9",
    b'a"',
    b"\\u",
    b"2-9",
    b"6:0",
    b"{[,",
    b"z.@",
]


class Model:
    """A tokenizer and a template that writes calls as `[TOOL_CALLS]name[ARGS]{...}`."""

    def __init__(self, folder: Path) -> None:
        write_tokenizer(folder, chat_template=MODELS["mistral_args"][0])
        spec = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
        spec["added_tokens"] += [
            spec["added_tokens"][0] | {"id": VOCAB_SIZE + index, "content": text, "special": False}
            for index, text in enumerate(_CROSSING)
        ]
        (folder / "tokenizer.json").write_text(json.dumps(spec), encoding="utf-8")
        self.tokenizer = Tokenizer.load(folder)
        self._vocabulary = {"vocab_size": self.tokenizer.size, "eos_token_ids": {END}}
        self.formatter = ChatFormatter(ChatTemplate.load(folder), self.tokenizer, **self._vocabulary)
        self._bytes = [self.tokenizer.token_bytes(token) for token in range(self.tokenizer.size)]
        self._ids = {data: token for token, data in enumerate(self._bytes)}
        self._longest = max(map(len, self._bytes))
        self._closers = [self._made_of(b'"]}'), self._made_of(b'"b@:,')]
        self._leanings = [self._made_of(leaning) for leaning in _LEANINGS]

    def _made_of(self, characters):
        return np.array([set(data) <= set(characters) for data in self._bytes])

    def answer(self, schema=None, **constraint):
        """A matcher at the start of a constrained answer."""
        return Grammar.compile(self.tokenizer, **self._vocabulary, json_schema=schema, **constraint).matcher()

    def call(self, parameters, **fields):
        """A matcher at the start of a call's arguments."""
        tools = [{"name": "f", "parameters": parameters, **fields}]
        turn = self.formatter.prepare(
            [{"role": "user", "content": "Hi"}], tools, tool_choice="required", parallel_tool_calls=False
        )
        matcher = turn.grammar.matcher()
        assert self.write(matcher, "[TOOL_CALLS]f[ARGS]")[1]
        return matcher

    def write(self, matcher, text):
        """Goes as far into `text` as the mask allows. Returns the tokens taken, and if that was all."""
        data, start, taken = text.encode(), 0, 0
        while start < len(data):
            pieces = (data[start : start + length] for length in range(self._longest, 0, -1))
            piece = next((p for p in pieces if p in self._ids and matcher.try_advance(self._ids[p])), None)
            if piece is None:
                return taken, False
            start, taken = start + len(piece), taken + 1
        return taken, True

    def allows(self, matcher, text):
        """Whether an output could be `text` and end there. The matcher stays where it was."""
        taken, whole = self.write(matcher, text)
        ends = whole and matcher.accepts(END)
        matcher.rollback(taken)
        return ends

    def walk(self, matcher, rng, limit=400):
        """A random output, or None if it runs past `limit` tokens. The matcher stays where it was."""
        tokens, leaning, patience = [], rng.choice(self._leanings), rng.choice([8, 30, 60])
        while len(tokens) < limit:
            allowed = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")[: len(self._bytes)] > 0
            if allowed[END] and rng.random() * patience < len(tokens) / 8:
                break
            if rng.random() < 0.1:
                leaning = rng.choice(self._leanings)
            closing = rng.random() * patience < len(tokens) / 3
            wanted = allowed & (rng.choice(self._closers) if closing else leaning)
            wanted = wanted if wanted.any() and rng.random() < 0.95 else allowed
            token = int(rng.choice(np.flatnonzero(wanted)))
            if token == END:
                break
            matcher.advance(token)
            tokens.append(token)
        matcher.rollback(len(tokens))
        return b"".join(self._bytes[token] for token in tokens).decode() if len(tokens) < limit else None


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()


def read(turn, tokens):
    text, parser = turn.detokenizer(), turn.parser()
    deltas = [delta for token in tokens for delta in parser.push(text.push(token))]
    return ParsedReply.of(deltas + parser.push(text.flush()) + parser.flush()), parser.finish_reason("stop")


@cache
def ids_by_bytes(tokenizer):
    ids = defaultdict(list)
    for token in sorted(set(range(CHAT_VOCAB_SIZE)) - ENDS):
        ids[tokenizer.token_bytes(token)].append(token)
    return dict(ids)


def longest(turn, options, data):
    """The token among `options` that covers the most of the start of `data`."""
    ids = ids_by_bytes(turn.tokenizer)
    fitting = (token for end in range(len(data), 0, -1) for token in ids.get(data[:end], ()))
    return next((token for token in fitting if token in options), None)


def say(turn, text):
    """The reply of a model that is set on `text`, or None if the grammar will not have it."""
    matcher, data, tokens = turn.grammar.matcher(), text.encode(), []
    while data:
        if (token := longest(turn, allowed(matcher), data)) is None:
            return None
        matcher.advance(token)
        tokens.append(token)
        data = data[len(turn.tokenizer.token_bytes(token)) :]
    if not set(allowed(matcher)) >= ENDS:
        return None
    reply, _ = read(turn, tokens)
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.calls]


def walk(turn, rng):
    """Random tokens, among which the model now and then tries to write a marker or the head of a call."""
    wishes = [
        *turn.reply_format.markers,
        '{"name": "get", "parameters":',
        '{"name": "a"}',
        "\n</parameter>",
        "</atem:parameter>",
        " to=get",
        "\n",
    ]
    matcher, tokens, wish = turn.grammar.matcher(), [], b""
    while True:
        options = allowed(matcher)
        if not wish and rng.random() < 0.4:
            wish = rng.choice(wishes).encode()
        if wish and (token := longest(turn, options, wish)) is not None:
            wish = wish[len(turn.tokenizer.token_bytes(token)) :]
        elif matcher.accepts(min(ENDS)) and rng.random() < 0.2:
            return read(turn, tokens)
        else:
            wish, token = b"", rng.choice(options)
        if token in ENDS:
            return read(turn, tokens)
        matcher.advance(token)
        tokens.append(token)
