import io
import json
import sys
from typing import NamedTuple

import pytest

from corewise._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def refusal(self):
        """The message of a user's mistake, which is one line with status 2 and no result."""
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self
        return self.err


@pytest.fixture
def corewise(capsysbinary, monkeypatch):
    """Runs a command in this process."""

    def invoke(*arguments, stdin=b""):
        capsysbinary.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *(data.decode() for data in capsysbinary.readouterr()))

    return invoke


@pytest.fixture
def run(corewise, tiny_model):
    return lambda *arguments, **keywords: corewise("run", tiny_model, *arguments, **keywords)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "tiny.cw"


@pytest.fixture
def quantize(corewise, tiny_model, out):
    return lambda *flags, model=tiny_model, to=out: corewise(
        "quantize", model, "-o", to, "--threads", 1, *flags
    )


@pytest.fixture
def forbid_loading(monkeypatch):
    return lambda: monkeypatch.setattr(
        "corewise._engine.api.model.start_in_process", lambda *_: pytest.fail("the weights were loaded")
    )
