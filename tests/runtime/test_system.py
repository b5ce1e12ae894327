import re
from pathlib import Path

import pytest

import corewise
from corewise._runtime import system

PACKAGE = Path(corewise.__file__).parent


@pytest.mark.parametrize(
    ("pattern", "home"),
    [(r"sys\.platform|os\.name\b", "_runtime/"), (r"Popen[(\[]|subprocess\.run\b", "_runtime/processes.py")],
)
def test_platform_branches_and_child_processes_have_one_home(pattern, home):
    files = [file for file in PACKAGE.rglob("*.py") if re.search(pattern, file.read_text("utf-8"))]
    names = [file.relative_to(PACKAGE).as_posix() for file in files]
    assert names
    assert [name for name in names if not name.startswith(home)] == []


def test_a_failed_system_call_raises_with_its_name():
    with pytest.raises(OSError, match="perf_event_open: "):
        system.syscall("perf_event_open", 0, 0, -1, -1, 0)


def test_a_file_lock_excludes_others_until_the_file_is_closed(tmp_path):
    with (tmp_path / "a").open("ab", buffering=0) as second:
        with (tmp_path / "a").open("ab", buffering=0) as first:
            assert system.try_lock(first)
            assert not system.try_lock(second)
        assert system.try_lock(second)
