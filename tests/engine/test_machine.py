"""Models of one process share a thread team and a ledger of memory."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api import loading
from support.engine import corewise_threads, engine_of
from support.models import write_model

SAMPLED = {"max_tokens": 200, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("other"), seed=1)


def test_models_take_turns_on_one_team_and_the_last_closes_it(tiny_model, other_model):
    before = corewise_threads()
    with LLM(tiny_model, threads=3) as first:
        with LLM(other_model, threads=3) as second:
            assert engine_of(first).runner.team is engine_of(second).runner.team
            assert len(corewise_threads() - before) == 2 + 2  # the workers, and an engine's thread each
            alone = [llm.generate([5], **SAMPLED).token_ids for llm in (first, second)]
            with first.profile(), ThreadPoolExecutor(2) as pool:
                together = pool.map(lambda llm: llm.generate([5], **SAMPLED).token_ids, (first, second))
            assert list(together) == alone
        assert first.generate([5], **SAMPLED).token_ids == alone[0] != alone[1]
    assert corewise_threads() <= before


def test_another_number_of_threads_gets_another_team(tiny_model):
    with LLM(tiny_model, threads=1) as one, LLM(tiny_model, threads=3) as three:
        assert [engine_of(llm).runner.team.size for llm in (one, three)] == [1, 3]


@pytest.fixture
def one_gigabyte(monkeypatch):
    machine = replace(loading.detect_topology(), memory_bytes=10**9)
    monkeypatch.setattr(loading, "detect_topology", lambda: machine)


@pytest.mark.usefixtures("one_gigabyte")
def test_memory_is_promised_to_one_model_at_a_time(tiny_model):
    with LLM(tiny_model, kv_memory="500MB"), pytest.raises(CorewiseError, match="but 500 MB is available"):
        LLM(tiny_model, kv_memory="500MB")
    LLM(tiny_model, kv_memory="500MB").close()


@pytest.mark.usefixtures("one_gigabyte")
def test_a_failed_load_keeps_no_promise(tiny_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loading, "place_in_tiers", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            LLM(tiny_model, kv_memory="500MB")
    LLM(tiny_model, kv_memory="500MB").close()
