import socket

import pytest

from corewise import EngineError


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", 65_536], "--port"),
        (["--max-queue", -1], "--max-queue"),
        (["--served-model-name", ""], "--served-model-name"),
        (["--api-key", ""], "API key"),
        (["--allow-origin", "example.com"], "origin"),
        (["--kv", "int3"], "kv"),
        (["--instances", 0], "--instances"),
        (["--instances", "two"], "--instances"),
        (["--temperature", -1], "temperature"),
        (["--keep-alive", "soon"], "--keep-alive"),
        (["--max-memory", "much"], "--max-memory"),
        (["--max-memory", "100MB"], "100 MB is available"),
        (["--allow-download"], "only if you name none"),
        (["other", "--served-model-name", "one"], "for each model"),
        (["other", *["--served-model-name", "one"] * 2], "Two models"),
        (["other", "--template", "story"], "--template belongs to one model"),
        (["other", "--ranks", 2], "on ranks"),
        (["/no/such/model"], "no folder"),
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


def test_a_dead_engine_ends_the_server(corewise, tiny_model, monkeypatch):
    def fail(engine):
        raise EngineError("It has failed.")

    monkeypatch.setattr("corewise._engine.engine.Engine.check", fail)
    monkeypatch.setattr("corewise._server.http.listening.limit_gil_holds", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    status, _, err = corewise("serve", tiny_model, "--port", 0, "--threads", 1)
    assert status == 1
    assert err.endswith("error: The engine has failed, so this process ends. The log has the cause.\n")


def test_a_server_that_strangers_could_use_says_so(corewise, tiny_model, monkeypatch):
    monkeypatch.delenv("COREWISE_API_KEY", raising=False)
    monkeypatch.setattr("corewise._server.http.listening.run", lambda *_, on_ready: on_ready())
    flags = ("serve", tiny_model, "--port", 0, "--allow-origin", "*")
    assert corewise(*flags).err.startswith("warning: With * allowed and no API key")
    assert corewise(*flags, "--api-key", "secret").err.startswith(
        f"Serving {tiny_model} at http://127.0.0.1:"
    )
