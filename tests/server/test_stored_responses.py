"""`previous_response_id`, references to items, and the store behind them."""

import openai
import pytest

from corewise._server.affinity import INSTANCE_VARIABLE, tagged_instance
from corewise._server.openai.store import ResponseStore, StoredResponse
from support.replies import FUNCTIONS, REPLY, saying
from support.server import MODEL, refusal, serving

CHAT = [{"role": "user", "content": "Paint it"}]
TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
SHORT = {"model": MODEL, "max_output_tokens": 1}


def test_a_continued_response_has_the_prompt_of_the_whole_conversation(thinking_server, thinking_llm):
    create = thinking_server.openai.responses.create
    opening = [{"type": "additional_tools", "role": "developer", "tools": TOOLS}, *CHAT]
    with saying(thinking_llm, REPLY):
        first = create(model=MODEL, input=opening, instructions="Not carried over")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
        for call in first.output[2:]
    ]
    with saying(thinking_llm, "Painted."):
        *_, end = create(model=MODEL, input=results, previous_response_id=first.id, stream=True)
    second = end.response
    assert (second.previous_response_id, second.output_text) == (first.id, "Painted.")

    references = [
        [{"type": "item_reference", "id": item.id} for item in each.output] for each in (first, second)
    ]
    whole = create(input=[*CHAT, *first.output, *results, *second.output, *CHAT], tools=TOOLS, **SHORT).usage
    for usage in (
        create(input=CHAT, previous_response_id=second.id, **SHORT).usage,
        create(input=[*opening, *references[0], *results, *references[1], *CHAT], **SHORT).usage,
    ):  # all but the last token comes from the cache only if the prompts are the same
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (
            whole.input_tokens,
            whole.input_tokens - 1,
        )
    assert "named twice" in refusal(thinking_server.post("/v1/responses", input=references[1] * 2))["message"]


def test_retrieving_and_deleting(client):
    first = client.responses.create(input="Hi", **SHORT)
    second = client.responses.create(input="Hi", previous_response_id=first.id, **SHORT)
    unstored = client.responses.create(input="Hi", store=False, **SHORT)
    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    for gone in (first, unstored):
        for call in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                call(gone.id)
    for broken in (first, second, unstored):
        with pytest.raises(openai.BadRequestError) as caught:
            client.responses.create(input="Hi", previous_response_id=broken.id, **SHORT)
        assert caught.value.code == "previous_response_not_found"


def test_a_response_is_private_to_its_key(llm):
    with serving(llm, keys=["mine", "theirs"]) as served:
        mine, theirs = (served.openai.with_options(api_key=key).responses for key in ("mine", "theirs"))
        response = mine.create(input="Hi", **SHORT)
        for attempt in (
            lambda: theirs.retrieve(response.id),
            lambda: theirs.delete(response.id),
            lambda: theirs.create(input="Hi", previous_response_id=response.id, **SHORT),
            lambda: theirs.create(input=[{"type": "item_reference", "id": response.output[0].id}], **SHORT),
        ):
            with pytest.raises(openai.APIStatusError, match="not stored here"):
                attempt()
        assert mine.retrieve(response.id) == response


def test_ids_name_the_instance_that_stores_them(client, monkeypatch):
    monkeypatch.setenv(INSTANCE_VARIABLE, "3")
    response = client.responses.create(input="Hi", **SHORT)
    assert (tagged_instance(response.id), tagged_instance(response.output[0].id)) == (3, 3)
    assert client.responses.create(
        input=[{"type": "item_reference", "id": response.output[0].id}, *CHAT], **SHORT
    ).output


def turn(previous=None):
    return StoredResponse(previous, "x" * 10_000, "", "")


def test_a_full_store_evicts_from_its_largest_owner_and_from_a_conversations_end():
    store = ResponseStore(limit_bytes=int(5.5 * turn().size_bytes))
    store.put("quiet", "only", turn())
    for id, previous in (("a", None), ("b", "a"), ("c", "b"), ("x", None), ("y", "x")):
        store.put("busy", id, turn(previous))
    assert [id for id in "abcxy" if store.conversation("busy", id)] == list("abxy")
    for number in range(100):
        store.put("busy", str(number), turn())
    assert [number for number in range(100) if store.get("busy", str(number))] == [96, 97, 98, 99]
    assert store.get("quiet", "only")
