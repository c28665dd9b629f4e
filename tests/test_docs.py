"""Runs the manual's commands, in a folder that holds the samples.

A `console` block has commands after `$ `, each with what it prints. A `sh` or `python` block must
only succeed. A `yaml` block is saved under the name in its first line.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from pp_adaptor.cli.commands import app
from tests.support import ROOT, SAMPLES
from tools import flag_reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(console|sh|python|yaml)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Times and free space differ from run to run.
VARYING = re.compile(r"[\d.]+ (s\b|\w?B is free)")
# The groups are the path and the anchor of a Markdown link.
LINK = re.compile(r"\]\(([^)#]*)#?([^)]*)\)")


def run_in(folder, *command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.run(command, cwd=folder, env=environment, **output)


def run_console_block(text, folder):
    """Returns what a console block's commands print, as if the folder were /data."""
    commands = re.findall(r"^\$ (.*)", text, re.MULTILINE)
    printed = (f"$ {line}\n{run_in(folder, 'bash', '-c', line).stdout}" for line in commands)
    return "".join(printed).replace(str(folder), "/data")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_commands_work(page, tmp_path):
    shutil.copytree(SAMPLES, tmp_path / "sample_ckpts")
    for language, text in BLOCK.findall(page.read_text()):
        if language == "yaml":
            (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
        elif language == "console":
            assert VARYING.sub("", run_console_block(text, tmp_path)) == VARYING.sub("", text)
        else:
            runner = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
            done = run_in(tmp_path, *runner, text)
            assert done.returncode == 0, f"{text}\n{done.stdout}"


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def list_all_flags():
    flags = set()
    for command in typer.main.get_command(app).commands.values():
        for option in command.params:
            flags.update(option.opts)
    return flags


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_and_flags_exist(page):
    text = page.read_text()
    for link, anchor in LINK.findall(text):
        linked = page.parent / link if link else page
        assert linked.exists(), link
        assert not anchor or anchor in list_anchors(linked), anchor
    flags = list_all_flags()
    for line in re.findall(r"pp-adapt [a-z]+ .*", text):
        assert set(re.findall(r"--[a-z_0-9]+", line)) <= flags, line


def test_the_reference_of_the_flags_is_current():
    assert flag_reference.PAGE.read_text() == flag_reference.page()
