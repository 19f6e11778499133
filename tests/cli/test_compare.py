import json
import os
import pty
import subprocess
import sys

import pytest

from dumpd.cli import compare as command
from dumpd.cli import reporting
from tests.support.captures import recorded
from tests.support.models import llama, prompt
from tests.support.processes import run_dumpd


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, broken = tmp_path_factory.mktemp("c"), llama()
    broken.model.layers[1].mlp.up_proj.weight.data *= 1.01
    return {
        "baseline": recorded(root, llama(), prompt()).path,
        "match": recorded(root, llama(), prompt()).path,
        "diverged": recorded(root, broken, prompt()).path,
        "incomplete": recorded(root / "job", llama(), prompt(), settings={"filter": "layer_id < 2"}).path.parent,
    }


@pytest.mark.parametrize(("verdict", "code"), [("match", 0), ("diverged", 1), ("incomplete", 2)])
def test_the_report_leads_with_the_verdict_fits_a_screen_and_is_plain_when_piped(folders, verdict, code):
    done = run_dumpd("compare", folders["baseline"], folders[verdict], COLUMNS="80")
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (code, "")
    assert lines[0].startswith("diverged at model.layers.1.mlp.up_proj" if code == 1 else verdict)
    assert len(lines) <= 24
    assert "\x1b" not in done.stdout


def test_a_terminal_gets_colour(folders):
    ours, theirs = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    arguments = [sys.executable, "-m", "dumpd", "compare", folders["baseline"], folders["match"]]
    subprocess.run(arguments, stdout=theirs, env=environment, check=True)
    assert os.read(ours, 100).startswith(b"\x1b[1;32mmatch")


def test_long_work_shows_progress_on_stderr(folders, monkeypatch, capsys):
    monkeypatch.setattr(reporting, "_LOG_EVERY_SECONDS", 0)
    with pytest.raises(command.typer.Exit):
        command.compare(
            str(folders["baseline"]), str(folders["match"]), flags=command.CompareFlags(), output=command.ReportFlags()
        )
    printed = capsys.readouterr()
    assert printed.err.splitlines()[-1] == "Comparing: 100%"
    assert "Comparing" not in printed.out


def test_json_lines(folders):
    done = run_dumpd("compare", folders["baseline"], folders["diverged"], "--output-format", "json")
    config, *records, summary = map(json.loads, done.stdout.splitlines())
    assert [record["type"] for record in records[:4]] == ["rank_info", "input_ids"] * 2
    assert records[1]["rows"][0]["input_ids"] == prompt()[0].tolist()
    records = records[4:]
    assert (config["type"], summary["type"], summary["total"]) == ("config", "summary", len(records))
    weight, first, *_ = (record for record in records if record["status"] == "failed")
    assert (weight["type"], weight["name"]) == ("comparison_statistics", "model.layers.1.mlp.up_proj.weight")
    assert (first["type"], first["location"]["step"], first["diff"]["passed"]) == ("comparison_tensor", 0, False)
    assert weight["name"] == summary["cause"]["name"]


def test_comparing_right_after_the_last_request_waits_for_its_files(controller, folders):
    job = controller.attach(model := llama())
    controller.client.step(job=job)
    model(prompt())
    with pytest.raises(command.typer.Exit) as ended:
        command.compare(
            str(folders["baseline"]),
            str(controller.folder / job),
            flags=command.CompareFlags(),
            output=command.ReportFlags(),
        )
    assert ended.value.exit_code == 0


def test_a_wrong_folder_exits_2_with_a_message(folders, tmp_path):
    done = run_dumpd("compare", folders["baseline"], tmp_path)
    assert (done.returncode, done.stderr.startswith(f"dumpd: {tmp_path} holds no capture")) == (2, True)
