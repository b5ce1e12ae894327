import pytest

from corewise._cli import foreign_flags
from corewise._cli.app import root_command


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("serve m --max-model-len 4096", "--max-model-len. Use --max-context."),
        ("serve m --max_model_len=4096", "Use --max-context."),
        ("serve m --max_context 4096", "Use --max-context."),
        ("serve m -c 4096", "-c. Use --max-context."),
        ("serve m --temp 0", "Use --temperature."),
        ("run m --ctx-size 4096", "Use --max-context."),
        ("run m -np 4", "-np. Use --max-batch-sequences."),
        ("run m -ngl 99", "No such option: -ngl. "),
        ("serve -m m", "Name the model without a flag."),
        ("serve m --jinja", "Leave it out"),
        ("serve m --prot 80", "--port"),
        ("run m --top-k many -- --temp", "--top-k"),
    ],
)
def test_a_flag_of_another_tool_gets_ours(corewise, command, advice):
    assert advice in corewise(*command.split()).refusal


def test_all_that_is_suggested_exists():
    commands = root_command().commands
    ours = {
        flag
        for name in ("run", "serve")
        for each in commands[name].params
        for flag in each.opts + each.secondary_opts
    }
    assert set(foreign_flags._OURS) <= ours
