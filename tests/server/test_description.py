"""Requests that schemathesis makes up from the OpenAPI description, valid and not."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.outside

# A body of twenty random fields always has a bad one, and the first refusal hides the rest. So most bodies
# become a sound request with just two of their fields.
_HOOKS = """
import random
import schemathesis

draw = random.Random(0)
SOUND = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
    "/tokenize": {"prompt": "Hi"},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3},
    "/api/chat": {"messages": [{"role": "user", "content": "Hi"}], "options": {"num_predict": 3}},
    "/api/generate": {"prompt": "Hi", "options": {"num_predict": 3}},
}

@schemathesis.hook
def before_call(context, case, **_):
    if isinstance(case.body, dict) and case.path in SOUND and draw.random() < 0.8:
        fields = list(case.body.items())
        case.body = SOUND[case.path] | dict(draw.sample(fields, min(2, len(fields))))
"""


def test_no_request_gets_a_server_error(served, tmp_path, monkeypatch):
    (tmp_path / "hooks.py").write_text(_HOOKS)
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", "hooks")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    start = len(served.log)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/openapi.json", "--seed", "1"]
    options = ["--checks", "not_a_server_error", "--phases", "coverage,fuzzing", "--max-examples", "50"]
    done = subprocess.run(
        [*command, *options, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    lines = served.log[start:]
    assert not [line for line in lines if "status=5" in line]  # a stream's failure shows only here
    generating = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/api/chat")
    for path in (*generating, "/tokenize", "/detokenize"):
        assert any(f"POST {path} " in line and "status=200" in line for line in lines), path
    assert served.http.get("/health").status_code == 200
