"""What mpiexec is given to send on to the ranks."""

from corewise._engine.parallel.launch import _environment
from corewise._engine.rank_layout import check_layout

CREDENTIALS = {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "OPENAI_API_KEY", "db_password"}
SETTINGS = {"HF_HOME", "HF_TOKEN_PATH", "TOKENIZERS_PARALLELISM", "UCX_IB_PKEY", "SSH_AUTH_SOCK"}


def test_credentials_do_not_leave_this_machine(monkeypatch):
    for name in CREDENTIALS | SETTINGS:
        monkeypatch.setenv(name, "value")
    assert _environment(check_layout(None, "a,b")).keys() & (CREDENTIALS | SETTINGS) == SETTINGS
    assert _environment(check_layout(2, None)).keys() >= CREDENTIALS | SETTINGS
