import sys

import pytest

from corewise import LLM
from corewise._server.service import EngineLiveness
from support.engine import engine_of, held, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the clock of another thread")

CHAT = [{"role": "user", "content": "Hi"}]


def test_an_engine_is_stuck_only_while_it_has_requests_and_does_not_run(llm):
    watch, patient = EngineLiveness(engine_of(llm), 0), EngineLiveness(engine_of(llm), 600)
    with held(llm):
        assert not any(watch.is_stuck() for _ in range(1000))
        stream = llm.stream(CHAT, max_tokens=2)
        wait_until(lambda: engine_of(llm).load().running and watch.is_stuck())
        assert not any(patient.is_stuck() for _ in range(2))
    list(stream)
    assert not watch.is_stuck()


def test_an_engine_whose_thread_has_ended_is_stuck(tiny_model):
    with LLM(tiny_model) as llm:
        watch = EngineLiveness(engine_of(llm), 0)
    wait_until(watch.is_stuck)
