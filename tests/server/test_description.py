"""Requests that schemathesis makes up from the OpenAPI description, valid and not."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.outside

# Left to itself it would name models at random, and nearly every request would end at a 404.
_HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, **_):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "tiny"
"""


def test_no_request_gets_a_server_error(served, tmp_path, monkeypatch):
    (tmp_path / "hooks.py").write_text(_HOOKS)
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", "hooks")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    start = len(served.log)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/openapi.json", "--seed", "1"]
    options = ["--checks", "not_a_server_error", "--phases", "coverage,fuzzing", "--max-examples", "100"]
    done = subprocess.run(
        [*command, *options, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    lines = served.log[start:]
    assert not [line for line in lines if "status=5" in line]  # a stream's failure shows only here
    for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/tokenize", "/detokenize"):
        assert any(f"POST {path} " in line and "status=200" in line for line in lines), path
    assert served.http.get("/health").status_code == 200
