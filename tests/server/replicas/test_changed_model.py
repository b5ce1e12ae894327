"""All instances of a server have one model, whatever happens to its file."""

import shutil

import psutil
import pytest

from corewise._server.replicas import Supervisor, supervisor
from corewise._server.replicas.supervisor import plan_instances
from support.engine import wait_until
from support.models import write_model
from support.saved_files import save


@pytest.mark.cluster
def test_an_instance_does_not_restart_with_other_weights(tiny_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "MAX_FAILED_STARTS", 1)
    live, new = (
        save(tiny_model, tmp_path / "live"),
        save(write_model(tmp_path / "b", seed=1), tmp_path / "new"),
    )
    with Supervisor(plan_instances({"model": str(live), "threads": 1}, 2, name="tiny")) as fleet:
        survivor = fleet.ready()[0]
        shutil.copyfile(new, live)
        psutil.Process(fleet.pids[1]).kill()
        wait_until(lambda: "given up" in caplog.text or "running again" in caplog.text)
        assert fleet.ready() == [survivor]
    assert "The model has changed" in caplog.text
