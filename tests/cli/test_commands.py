import json
import os

import torch

from dumpd import dump, record, step
from tests.support.captures import dumped
from tests.support.models import mlp
from tests.support.processes import run_dumpd


def test_each_command_against_a_live_controller(controller):
    job = controller.attach(model := mlp())

    def dumpd(*arguments):
        done = run_dumpd(*arguments, DUMPD_URL=controller.url)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert f"{job}: capturing {job}/c1" in dumpd("enable", "--job", job, "--filter", "layer_id < 1", "--ranks", "0")
    model(torch.ones(4))
    assert f"{job}: idle" in dumpd("disable")
    assert f"capturing {job}/named" in dumpd("step", 2, "--name", "named")
    model(torch.ones(4))
    model(torch.ones(4))
    controller.finished(job)

    assert [line.split()[:4] for line in dumpd("ls", "--job", job).splitlines()[1:]] == [
        [f"{job}/c1", "complete", "1", "2"],
        [f"{job}/named", "complete", "2", "4"],
    ]
    assert dumpd("show", job, "--limit", 1).splitlines()[2].split()[:5] == ["0.input.0", "0", "0", "float32", "4"]
    assert "filter='layer_id < 1'" in dumpd("status", "--job", job)
    assert json.loads(dumpd("reset", "--job", job, "--json"))["jobs"][0]["settings"]["filter"] == ""

    refused = run_dumpd("enable", "--filter", "layer_id <", "--url", controller.url)
    assert (refused.returncode, refused.stderr.startswith("dumpd: The filter")) == (2, True)


def test_ls_and_show_read_folders_with_no_controller(tmp_path):
    capture = dumped(tmp_path, {"\x1b[31m[bold]": torch.tensor([1.0, float("nan")]), "lost": object()})
    assert run_dumpd("ls", tmp_path).stdout.splitlines()[1].split()[:2] == [capture.path.name, "incomplete"]
    shown = run_dumpd("show", capture.path).stdout
    assert "problem: rank 0: dropped 1 tensor" in shown
    assert shown.splitlines()[-1].split() == [r"\x1b[31m[bold]", "0", "0", "float32", "2", *"1110110"]


def test_show_tells_tagged_tensors_apart_and_counts_no_nans_in_what_it_cannot_read(tmp_path):
    with record(tmp_path / "c", auto_step=False):
        for _ in range(2):
            dump("x", torch.tensor([3.0, 4.0]), expert=7), dump("loss", 2.5), step()
    cut = max(tmp_path.rglob("*.safetensors"))
    os.truncate(cut, cut.stat().st_size - 4)
    rows = [
        " ".join(line.split()) for line in run_dumpd("show", tmp_path / "c", "--filter", "rank == 0").stdout.split("\n")
    ]
    assert "x (expert 7) 0 0 float32 2 3 4 3.5 0.5 5 0 0" in rows
    assert "loss 0 0 number scalar 2.5 2.5 2.5 0 2.5 0 0" in rows
    assert "x (expert 7) 1 0 float32 2 - - - - - - -" in rows
