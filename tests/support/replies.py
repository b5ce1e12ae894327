"""A tiny model that says what a test tells it to."""

import json
from contextlib import contextmanager

from corewise import LLM
from corewise._engine.api.llm import model_of
from support.engine import engine_of
from support.models import write_model
from support.tokenizer import CHATML

# That it strips earlier reasoning is what marks this as the template of a model that reasons.
THINKING_CHATML = CHATML.replace("message.content", "message.content.split('</think>')[-1]")
_COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}}, "required": ["colour"]}
FUNCTIONS = [{"name": "paint", "parameters": _COLOUR}, {"name": "wait"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
THOUGHT = "<think>\nA wall.\n</think>"
REPLY = (
    f"{THOUGHT}\n\nI will.\n"
    '<tool_call>\n{"name": "paint", "arguments": {"colour": "red"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
)


def call_text(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def thinker(folder):
    model = write_model(folder, chat_template=THINKING_CHATML, max_position_embeddings=2048)
    return LLM(model, speculate="off")


def tokens_of(llm, text):
    return model_of(llm).tokenizer.encode(text, add_special_tokens=False)


@contextmanager
def saying(llm, *texts):
    """Every sample draws the tokens of these texts and then the end token. A grammar still checks them."""
    script = [*(token for text in texts for token in tokens_of(llm, text)), 2]
    runner, scripts = engine_of(llm).runner, {}
    step = runner.step

    def scripted(batch, draws, **keywords):
        step(batch, draws, **keywords)
        return [next(scripts.setdefault(draw.sampler_state, iter(script))) for draw in draws]

    runner.step = scripted
    try:
        yield
    finally:
        del runner.step
