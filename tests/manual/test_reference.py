"""Holds the manual against the product, so that neither has a name that the other lacks."""

import re

import httpx
import typer.main

from dumpd.cli.main import app
from dumpd.comparator.model.options import Options
from dumpd.core.environment import Environment
from dumpd.protocol.settings import Settings
from tests.support.processes import ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text()
MANUAL = "\n".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
FLAGS = {
    name: {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}
    for name, command in typer.main.get_command(app).commands.items()
}


def test_the_reference_has_every_command_setting_and_option():
    names = [*(f"dumpd {command}" for command in FLAGS), *Settings.model_fields, *Options.model_fields]
    assert [name for name in names if not re.search(rf"`{name}[` ]", REFERENCE)] == []


def test_the_manual_has_every_variable():
    assert [name for name in Environment.model_fields if f"`DUMPD_{name.upper()}`" not in MANUAL] == []


def test_the_reference_has_every_route(controller):
    paths = httpx.get(f"{controller.url}/openapi.json").json()["paths"]
    assert paths
    shown = re.sub(r"{\w+}", "{}", REFERENCE)
    assert [path for path in paths if re.sub(r"{\w+}", "{}", path) + "`" not in shown] == []


def test_every_flag_in_a_shown_command_exists():
    shown = re.findall(rf"\bdumpd ({'|'.join(FLAGS)})\b([^`|#\n]*)", MANUAL)
    used = {(command, flag) for command, rest in shown for flag in re.findall(r"--[\w-]+", rest.partition(" -- ")[0])}
    assert len(used) > 20
    assert [(command, flag) for command, flag in used if flag not in FLAGS[command]] == []
