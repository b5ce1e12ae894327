import re

import pytest

from corewise._cli.app import root_command


def commands(command, *path):
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, *path, name)


COMMANDS = dict(commands(root_command()))
MAX_UNGROUPED = 4


def sections(text):
    """The first column of each row, by heading."""
    found = re.findall(r"^(\w.*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {heading: re.findall(r"^  (\S+(?: \S+)*)", rows, re.MULTILINE) for heading, rows in found}


@pytest.mark.parametrize("path", COMMANDS, ids=lambda path: " ".join(path) or "corewise")
def test_help_is_grouped_and_whole_and_names_no_python_type(corewise, path):
    status, out, _ = corewise(*path, "--help")
    assert status == 0
    assert not re.findall(r"<[\w\[\]|, ]+>|\bNone\b|\b(?:BOOLEAN|INTEGER|FLOAT)\b|\{[A-Z]+", out)
    rows, command = sections(out), COMMANDS[path]
    assert len(rows["Options"]) <= MAX_UNGROUPED
    assert len(rows.get("Commands", ())) <= MAX_UNGROUPED
    shown = [word.rstrip(",") for section in rows.values() for row in section for word in row.split()]
    flags = [flag for each in command.params if each.param_type_name == "option" for flag in each.opts]
    assert {*flags, *getattr(command, "commands", ())} <= set(shown)


def test_help_tells_switches_from_options_that_take_a_value(corewise):
    out = corewise("quantize", "-h").out
    assert out.startswith("Usage: corewise quantize [OPTIONS] MODEL\n")
    assert sections(out)["Output"] == ["-o, --output FILE", "--force"]
    assert sections(corewise().out)["Measurement"] == ["eval", "bench", "plan"]
