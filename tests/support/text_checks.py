"""What every tokenizer owes to streams and grammars, whichever file it came from."""

import json
import random

from corewise._text import Grammar, IncrementalDetokenizer, Tokenizer

SAMPLE = "Hello world, é ü € 日本 😀\n\n\tx = 12  # done"


def check_streams_and_grammars(tokenizer: Tokenizer) -> None:
    ids = tokenizer.encode(SAMPLE, add_special_tokens=True)
    stream = IncrementalDetokenizer(tokenizer)
    streamed = "".join(map(stream.push, ids[len(tokenizer.prefix_ids) :])) + stream.flush()
    assert streamed == tokenizer.decode(ids) == SAMPLE

    size, ends = tokenizer.size + 5, tokenizer.eos_token_ids
    values = [{"say": "Hello 猫"}, {"say": "é world"}]
    grammar = Grammar.compile(tokenizer, vocab_size=size, eos_token_ids=ends, json_schema={"enum": values})
    draw = random.Random(0)
    for _ in range(3):
        matcher, output = grammar.matcher(), []
        while not (output and output[-1] in ends):
            output.append(draw.choice([token for token in range(size) if matcher.accepts(token)]))
            matcher.advance(output[-1])
        assert json.loads(tokenizer.decode(output)) in values
