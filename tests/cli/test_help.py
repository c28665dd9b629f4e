"""The help is short, --help-all has every flag, and the shell completes what is typed."""

import os
import re

import pytest
import typer

from pp_adaptor.cli.commands import app
from pp_adaptor.cli.flags import list_choices
from tests.support import run

COMMANDS = typer.main.get_command(app).commands


def flags_in(text):
    return set(re.findall(r"--\w+", text))


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow
def test_the_help_is_short_and_the_rest_is_in_help_all(name):
    short = run(name, "--help").stdout
    whole = run(name, "--help-all").stdout
    command_flags = set()
    for parameter in COMMANDS[name].params:
        if not parameter.is_eager:
            command_flags |= flags_in(" ".join(parameter.opts))
    assert len(short.splitlines()) <= 48
    assert flags_in(short) - {"--help"} <= command_flags <= flags_in(whole)
    assert "<bool>" not in whole


def test_the_help_of_adapt_fits_one_screen():
    text = run("adapt", "--help", env=os.environ | {"COLUMNS": "80"}).stdout
    lines = text.splitlines()
    assert len(lines) <= 24
    assert max(len(line) for line in lines) < 80
    assert "--help-all" in lines[-1]
    # The page is not made from the options, so it could fall behind them.
    for choice in list_choices("dst_layout") + list_choices("dtype"):
        assert choice in text


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ad", ["adapt"]),
        ("adapt --dst_lay", ["--dst_layout"]),
        ("adapt --dst_layout f", ["fleet", "flex"]),
        ("peek --family qwen3_m", ["qwen3_moe"]),
        ("adapt --src_path sam", []),  # The shell then offers files.
    ],
)
def test_the_shell_completes_commands_flags_and_choices(typed, offered):
    request = dict(COMP_WORDS=f"pp-adapt {typed}", COMP_CWORD=str(len(typed.split())))
    done = run(env=os.environ | request | {"_PP_ADAPT_COMPLETE": "complete_bash"})
    assert done.stdout.split() == offered
