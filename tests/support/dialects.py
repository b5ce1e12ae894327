"""Anthropic's and Ollama's official clients. Neither is left to find a server, or a proxy, by itself."""

import json
from contextlib import contextmanager
from typing import NamedTuple

import anthropic
import ollama

from corewise._engine.api.llm import model_of


def anthropic_client(served, key="secret"):
    """It checks every answer against its own types."""
    return anthropic.Anthropic(
        base_url=served.url,
        api_key=key,
        max_retries=0,
        timeout=60,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def ollama_client(served, key="secret"):
    return ollama.Client(served.url, headers={"authorization": f"Bearer {key}"}, timeout=60, trust_env=False)


def lines(response):
    assert response.headers["content-type"] == "application/x-ndjson", response.text
    assert response.text.endswith("\n")
    return [json.loads(line) for line in response.text.splitlines()]


def ignored(response):
    return set(filter(None, response.headers.get("x-ignored-fields", "").split(", ")))


class Recorded(NamedTuple):
    prompt: str
    keywords: dict


@contextmanager
def recorded_requests(llm):
    """A list that gains each request as it reaches the model."""
    model, requests = model_of(llm), []
    prepare = model.prepare

    def recording(prompts, keywords, **others):
        text = b"".join(map(model.tokenizer.token_bytes, prompts[0].tokens)).decode(errors="replace")
        requests.append(
            Recorded(text, {name: value for name, value in keywords.items() if value is not None})
        )
        return prepare(prompts, keywords, **others)

    model.prepare = recording
    try:
        yield requests
    finally:
        del model.prepare
