import socket

import pytest


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", 65_536], "--port"),
        (["--max-queue", -1], "--max-queue"),
        (["--served-model-name", ""], "--served-model-name"),
        (["--api-key", ""], "API key"),
        (["--allow-origin", "example.com"], "origin"),
        (["--kv", "int3"], "kv"),
    ],
)
def test_mistakes_are_refused_before_loading(corewise, tiny_model, forbid_loading, flags, cause):
    forbid_loading()
    assert cause in corewise("serve", tiny_model, *flags).refusal


def test_a_port_in_use_is_refused_before_loading(corewise, tiny_model, forbid_loading):
    forbid_loading()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "another --host or --port"
            in corewise("serve", tiny_model, "--port", taken.getsockname()[1]).refusal
        )


def test_an_empty_key_variable_does_not_open_the_server(corewise, tiny_model, monkeypatch):
    monkeypatch.setenv("COREWISE_API_KEY", "")
    assert "set but empty" in corewise("serve", tiny_model).refusal


def test_a_server_that_strangers_could_use_says_so(corewise, tiny_model, monkeypatch):
    monkeypatch.delenv("COREWISE_API_KEY", raising=False)
    monkeypatch.setattr("corewise._server.run", lambda *_, on_ready: on_ready())
    flags = ("serve", tiny_model, "--port", 0, "--allow-origin", "*")
    assert corewise(*flags).err.startswith("warning: With * allowed and no API key")
    assert corewise(*flags, "--api-key", "secret").err.startswith(
        f"Serving {tiny_model} at http://127.0.0.1:"
    )
