"""A file that replaces another keeps its permissions, and a killed writer leaves nothing for good."""

import errno
import os
import signal
import stat
import struct
import subprocess
import sys

import pytest

from corewise._measure.evaluate import budget
from corewise._runtime.atomic import write_atomically

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="modes, ACLs and O_TMPFILE")

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


@pytest.fixture(params=["unnamed", "named"])
def _either_way(request, monkeypatch):
    """Without its own bit, O_TMPFILE fails as it does on NFS."""
    if request.param == "named":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)  # noqa: PTH116 (it may be a descriptor)


def rewrite(path):
    with write_atomically(path) as file:
        file.write(b"new")
        return mode(file.fileno())


def test_quantize_keeps_a_private_file_private(quantize, out):
    out.touch(0o600)
    assert quantize("--force").status == 0
    assert (mode(out), out.stat().st_size > 0) == (0o600, True)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("old", [0o600, 0o640, 0o444, 0o664])
def test_the_mode_is_kept_through_a_link_and_never_exceeded(out, old):
    out.touch()
    out.chmod(old)
    (link := out.with_name("link")).symlink_to(out)
    assert not rewrite(link) & 0o077
    assert (link.is_symlink(), out.read_bytes(), mode(out)) == (True, b"new", old)


@pytest.mark.usefixtures("_either_way")
def test_a_new_file_follows_the_umask(out):
    assert (rewrite(out), mode(out), [*out.parent.iterdir()]) == (0o644, 0o644, [out])


def test_the_owner_and_group_are_kept(out):
    if os.geteuid():
        pytest.skip("only root may give a file away")
    out.touch()
    os.chown(out, 1234, 5678)
    rewrite(out)
    assert (out.stat().st_uid, out.stat().st_gid) == (1234, 5678)


def test_another_group_gains_nothing(out, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    out.touch()
    out.chmod(0o660)
    monkeypatch.setattr(os, "fchown", refuse)
    rewrite(out)
    assert mode(out) == 0o600


def test_an_acl_is_kept_and_none_is_added(out):
    owner, user, group, mask, other = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e) for e in (owner, user, group, mask, other))
    (plain := out.with_name("plain")).touch(0o640)
    out.touch()
    try:
        os.setxattr(out, ACL, acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    rewrite(out)
    os.setxattr(out.parent, DEFAULT_ACL, acl)
    rewrite(plain)
    assert (os.getxattr(out, ACL), ACL in os.listxattr(plain)) == (acl, False)


KILLED = """
import os, signal, sys
from corewise._cli import main
from corewise._models.convert import conversion
if sys.argv[1] == "named":
    os.O_TMPFILE = os.O_DIRECTORY
conversion.pack_matrix = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main(["quantize", *sys.argv[2:], "--threads", "1"])
"""


@pytest.mark.parametrize("way", ["unnamed", "named"])
def test_a_killed_quantize_leaves_nothing_for_good(quantize, tiny_model, out, way):
    command = [sys.executable, "-c", KILLED, way, tiny_model, "-o", out]
    assert subprocess.run(command, capture_output=True, check=False).returncode == -signal.SIGKILL
    assert len([*out.parent.iterdir()]) == (way == "named")
    assert (quantize().status, [*out.parent.iterdir()]) == (0, [out])


def test_a_budget_keeps_the_mode_and_removes_a_killed_run(quantize, tiny_model, out, monkeypatch):
    out.touch(0o600)
    command = [sys.executable, "-c", KILLED, "unnamed", tiny_model, "-o", out, "--force", "--max-kl", "5"]
    assert subprocess.run(command, capture_output=True, check=False).returncode == -signal.SIGKILL
    monkeypatch.setattr(budget, "sensitivities", lambda *_: {})
    assert (quantize("--force", "--max-kl", 5).status, mode(out), [*out.parent.iterdir()]) == (
        0,
        0o600,
        [out],
    )


@pytest.mark.usefixtures("_either_way")
def test_a_writer_at_work_and_other_files_are_left_alone(out):
    others = {out.with_name(name) for name in (f"{out.name}.partial", f"{out.name}2.{'0' * 32}.partial")}
    for path in others:
        path.touch()
    with write_atomically(out) as slower:
        rewrite(out)
        slower.write(b"last")
    assert (out.read_bytes(), {*out.parent.iterdir()}) == (b"last", {out, *others})
