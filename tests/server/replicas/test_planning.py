from dataclasses import replace

import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api.loading import within_memory
from corewise._engine.config import EngineConfig
from corewise._runtime.topology import detect_topology
from corewise._server.replicas import plan_instances, supervisor
from support.engine import engine_of


@pytest.fixture
def plan(tiny_model, monkeypatch):
    """On this machine's cores, with a given amount of memory."""

    def planned(count, memory_bytes=10**9, **arguments):
        machine = replace(detect_topology(), memory_bytes=memory_bytes)
        monkeypatch.setattr(supervisor, "detect_topology", lambda: machine)
        given = {"model": str(tiny_model), **arguments}
        return [order.arguments for order in plan_instances(given, count, name="tiny")]

    return planned


def test_each_instance_plans_for_its_share_of_memory(plan):
    (alone,), pair = plan(1, 210_000_000), plan(2, 420_000_000)
    assert [each["kv_memory"] for each in pair] == [alone["kv_memory"]] * 2
    assert alone["kv_memory"] < plan(1, 420_000_000)[0]["kv_memory"]
    with pytest.raises(CorewiseError, match=r"each instance of .* but 150 MB is available"):
        plan(2, 300_000_000)


def test_with_room_to_spare_the_plan_is_that_of_a_single_server(tiny_model, llm):
    with LLM(**within_memory(EngineConfig(tiny_model, threads=1), 10**10, "one").as_dict()) as fixed:
        assert fixed.max_context == llm.max_context
        assert engine_of(fixed).runner.pool.size == engine_of(llm).runner.pool.size


def test_other_arguments_apply_to_each_and_too_many_threads_are_warned_of(plan, caplog):
    planned = plan(2, kv="fp16", threads=1000)
    assert [(each["kv"], each["threads"]) for each in planned] == [("fp16", 1000)] * 2
    assert "more threads than cores" in caplog.text


def test_a_context_past_the_models_is_not_taken_for_a_lack_of_memory(plan):
    with pytest.raises(CorewiseError, match="max_context is 1,000,000,000, but"):
        plan(2, max_context=10**9)


def test_ranks_are_refused(plan):
    with pytest.raises(CorewiseError, match="--instances does not go with --ranks"):
        plan(2, ranks=2)
