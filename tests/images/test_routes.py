"""Images through each of the server's dialects, by their official clients."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from corewise._engine.api.kinds import open_model, opener_of
from corewise._engine.api.llm import model_of
from corewise._engine.config import EngineConfig
from support.dialects import anthropic_client, ollama_client
from support.server import MODEL, refusal, serving
from support.vision import EXACT, picture, user, write_vision_model

QUESTION = "What is this?"


def encoded(data):
    return base64.b64encode(data).decode()


def url_of(data):
    return f"data:image/png;base64,{encoded(data)}"


def about(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def openai_chat(served, data):
    answer = served.openai.chat.completions.create(
        model=MODEL, messages=about(url_of(data)), max_tokens=6, temperature=0
    )
    return answer.choices[0].message.content


def openai_responses(served, data):
    parts = [{"type": "input_image", "image_url": url_of(data)}, {"type": "input_text", "text": QUESTION}]
    return served.openai.responses.create(
        model=MODEL, input=[{"role": "user", "content": parts}], max_output_tokens=6, temperature=0
    ).output_text


def anthropic_messages(served, data):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    with anthropic_client(served) as client:
        answer = client.messages.create(
            model=MODEL,
            messages=[{"role": "user", "content": parts}],
            max_tokens=6,
            extra_body={"temperature": 0},
        )
    return answer.content[0].text


def ollama_chat(served, data):
    chat = [{"role": "user", "content": QUESTION, "images": [data]}]
    with ollama_client(served) as client:
        return client.chat(MODEL, chat, options={"num_predict": 6, "temperature": 0}).message.content


def ollama_generate(served, data):
    with ollama_client(served) as client:
        options = {"num_predict": 6, "temperature": 0}
        return client.generate(MODEL, QUESTION, images=[data], options=options).response


@pytest.fixture(scope="module")
def served(smolvlm):
    with serving(smolvlm) as served:
        yield served


@pytest.mark.parametrize(
    "ask", [openai_chat, openai_responses, anthropic_messages, ollama_chat, ollama_generate]
)
def test_every_route_answers_as_python_does(served, smolvlm, ask):
    pictures = picture(0), picture(1)
    outputs = smolvlm.chat([[user(each, QUESTION)] for each in pictures], max_tokens=6, temperature=0)
    assert outputs[0].text != outputs[1].text
    assert [ask(served, each) for each in pictures] == [output.text for output in outputs]


def test_clients_learn_that_the_model_takes_images(served):
    assert "vision" in served.http.get("/v1/models").json()["data"][0]["features"]
    assert "vision" in served.post("/api/show", model=MODEL).json()["capabilities"]


def test_no_url_is_fetched_and_no_path_opened(served, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(picture(0))
    by_path = [{"role": "user", "content": [{"type": "image", "image": str(path)}]}]
    for chat in (by_path, *map(about, (str(path), path.as_uri(), f"{served.url}/icon.svg"))):
        assert "fetches no URL" in refusal(served.post("/v1/chat/completions", messages=chat))["message"]


def test_a_damaged_picture_is_refused_before_a_stream_begins(served):
    response = served.post("/v1/chat/completions", messages=about(url_of(picture(6)[:-400])), stream=True)
    assert "damaged" in refusal(response)["message"]


def test_a_photograph_of_ten_megabytes_passes_the_limits(served):
    noise = np.random.default_rng(0).integers(0, 256, (1800, 1900, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "BMP")
    assert openai_chat(served, file.getvalue())


def test_a_shared_budget_counts_the_tower_before_any_image(smolvlm, vision_model, tmp_path):
    def planned_bytes(folder):
        config = EngineConfig(folder, **EXACT)
        return open_model(opener_of(config), config).plan(MODEL, 2**32).resident_bytes

    (write_vision_model(tmp_path, "smolvlm") / "preprocessor_config.json").unlink()
    smolvlm.chat([user(picture(0))], max_tokens=1)
    tower_bytes = model_of(smolvlm).weight_bytes - sum(model_of(smolvlm).rank_bytes)
    assert planned_bytes(vision_model("smolvlm")) - planned_bytes(tmp_path) > tower_bytes > 0
