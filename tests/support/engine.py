"""Looking inside a running engine."""

import threading
import time
from contextlib import contextmanager

from corewise._engine.api.llm import model_of
from corewise._engine.api.prompts import EncodedPrompt
from corewise._engine.api.streams import Stream


def engine_of(llm):
    return model_of(llm).engine


def start_watched(llm, prompt, **keywords):
    """Starts a request. Returns a function that waits for its output and the logits behind each token."""
    rows = {}

    def keep(position, logits):
        assert position not in rows
        rows[position] = logits.copy()

    stream = Stream(model_of(llm).prepare([EncodedPrompt(prompt)], keywords, started=0, on_logits=keep))
    return lambda: (stream._outputs()[0], [rows[position] for position in sorted(rows)])


@contextmanager
def held(llm):
    """Keeps the engine from finishing a step, so that what is submitted meanwhile finds it busy."""
    with engine_of(llm).runner.team._lock:
        yield


@contextmanager
def recorded_steps(llm, monkeypatch):
    """A list that gains each step's batch."""
    batches, runner = [], engine_of(llm).runner
    step = runner.step
    with monkeypatch.context() as patch:
        patch.setattr(
            runner, "step", lambda batch, *rest, **named: batches.append(batch) or step(batch, *rest, **named)
        )
        yield batches


def corewise_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("corewise-")}


def wait_until(condition, patience_s=60):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)
