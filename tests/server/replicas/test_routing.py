import json
from collections import Counter
from contextlib import ExitStack

import pytest

from corewise._server.replicas import routing
from corewise._server.replicas.routing import LOAD_COST, MAX_LEAD, Router, hints_of


class Instance:
    pass


A, B = BOTH = [Instance(), Instance()]


def prefix_of(body, tenant, by_model=False):
    return hints_of(body, "/", tenant, by_prefix=True, by_model=by_model).prefix


def chat(*texts, tenant=None, **fields):
    messages = [{"role": "user", "content": text} for text in texts]
    return prefix_of(json.dumps({"messages": messages, **fields}).encode(), tenant)


def routed(router, prefix, among=BOTH):
    with router.route(prefix, among) as instance:
        return instance


def test_a_longer_conversation_begins_with_the_blocks_of_a_shorter():
    first, second = chat("a" * 1000), chat("a" * 1000, "b" * 1000, temperature=0)
    assert len(first) == 4
    assert second[:4] == first
    assert not set(first) & set(chat("b" + "a" * 999))


def test_the_spelling_of_the_json_does_not_matter():
    spelled = json.dumps({"messages": [{"content": "é" * 500, "role": "user"}]}, ensure_ascii=False, indent=2)
    assert prefix_of(spelled.encode("utf-8-sig"), None) == chat("é" * 500) != []


def test_callers_share_no_block():
    callers = [{}, {"tenant": 0}, {"tenant": 1}]
    callers += [{name: value} for name in ("user", "safety_identifier", "cache_salt") for value in "ab"]
    assert len({block for caller in callers for block in chat("a" * 1000, **caller)}) == 4 * len(callers)
    assert chat("a" * 1000, user=None) == chat("a" * 1000)


def shared(first, second):
    return len(set(first) & set(second))


def test_part_of_a_secret_is_not_confirmed_wherever_it_lies():
    for offset in range(600):
        known = "x" * offset + " My PIN is "
        secret = chat(f"{known}4821 and mine alone" + "y" * 300)
        for right, wrong in (("4~~~", "5~~~"), ("48~~", "49~~"), ("482~", "483~")):
            guesses = [chat(f"{known}{guess} and mine alone" + "y" * 300) for guess in (right, wrong)]
            assert shared(secret, guesses[0]) == shared(secret, guesses[1]), offset


def completion(prompt):
    return prefix_of(json.dumps({"prompt": prompt}).encode(), None)


def test_token_ids_match_only_by_whole_pages():
    ids = list(range(10_000, 10_192))
    counts = [shared(completion(ids), completion(ids[:known] + [99_999] * 64)) for known in range(192)]
    assert counts == [0] * 64 + [1] * 64 + [3] * 64


@pytest.mark.parametrize("sentence", ["It is a day. ", "It is a day\n", "这是一天。"])
def test_questions_on_one_document_share_its_blocks(sentence):
    for prefix in (chat, completion):
        first, second = (prefix(sentence * 400 + question) for question in ("Why?", "When?"))
        assert shared(first, second) >= len(first) - 1 >= 16


def test_a_prompt_past_what_is_compared_keeps_its_start():
    assert 2040 < len(chat("It is a day. " * 100_000)) <= 2048


@pytest.mark.parametrize("body", [b"", b"{", b"[1]", b"\xff", b'{"prompt": "\\ud800"}', b"9" * 5000])
def test_a_body_without_a_prompt_has_no_prefix(body):
    assert prefix_of(body, None) == []


def test_idle_instances_take_turns():
    router = Router()
    assert [routed(router, []) for _ in range(4)] == [A, B, A, B]


def test_the_less_busy_instance_is_chosen():
    router = Router()
    with router.route([], BOTH):
        assert [routed(router, []) for _ in range(3)] == [B, B, B]


def test_a_conversation_stays_where_it_is_cached_behind_a_prompt_that_all_have():
    router, system = Router(), "s" * 20_000
    for instance in BOTH:
        routed(router, chat(system), [instance])
    routed(router, chat(system, "b" * 2000), [B])
    with router.route([], [B]):
        assert routed(router, chat(system, "b" * 2000, "more")) is B


def test_a_popular_prefix_spreads():
    router, prefix = Router(), chat("s" * 20_000)
    with ExitStack() as held:
        chosen = [held.enter_context(router.route(prefix, BOTH)) for _ in range(20)]
    assert chosen.index(B) == MAX_LEAD
    assert Counter(chosen) == {A: 10, B: 10}


def test_the_oldest_prompt_is_forgotten_from_its_end(monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED_BLOCKS", 6)
    router, old = Router(), chat("a" * 1000)
    routed(router, old, [A])
    routed(router, chat("b" * 1000), [A])
    assert router._records[A].shared_blocks(old) == 2


def test_a_system_prompt_counts_without_claude_codes_nonce():
    def system(nonce, text):
        return [
            {"type": "text", "text": each} for each in (f"x-anthropic-billing-header: cch={nonce};", text)
        ]

    first = chat("Hi", system=system(1, "a" * 1000))
    assert first == chat("Hi", system=system(2, "a" * 1000)) != []
    assert not shared(first, chat("Hi", system=system(1, "b" * 1000)))


def test_models_on_demand_share_no_prefix():
    x, again, y = (
        prefix_of(json.dumps({"model": name, "prompt": "a" * 1000}).encode(), None, True) for name in "xxy"
    )
    assert x == again != []
    assert not shared(x, y)


@pytest.mark.parametrize(
    ("path", "body", "instance"),
    [
        ("/v1/responses", {"previous_response_id": "resp_5f_i12"}, 12),
        ("/v1/responses/resp_5f_i0/input_items", {}, 0),
        ("/v1/responses", {"input": [5, {"id": "a_i0"}, {"type": "item_reference", "id": "msg_0_5f_i1"}]}, 1),
        ("/v1/responses/", {}, None),
        ("/v1/responses", {"previous_response_id": "resp_5f"}, None),
        ("/v1/responses", {"previous_response_id": ["_i1"]}, None),
    ],
)
def test_a_stored_response_names_its_instance(path, body, instance):
    assert (
        hints_of(json.dumps(body).encode(), path, None, by_prefix=False, by_model=False).instance == instance
    )


def test_only_a_busy_model_is_loaded_again_wherever_its_prefix_once_was():
    router, prefix = Router(), chat("s" * 20_000)
    routed(router, prefix, [B])
    with ExitStack() as held:
        chosen = [held.enter_context(router.route(prefix, BOTH, cold=[B])) for _ in range(20)]
    assert LOAD_COST <= chosen.index(B) <= LOAD_COST + MAX_LEAD
