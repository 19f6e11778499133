import os
import signal
import subprocess
import sys

import psutil
import pytest

from dumpd_client import DumpClient
from tests.support.processes import has_ended, wait_until


def start_demo(folder, *flags, **environment):
    command = [sys.executable, "-m", "dumpd", "demo", *flags]
    return subprocess.Popen(command, cwd=folder, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True)


def read_until(demo, text):
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(demo.stdout.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


def have_ended(processes):
    return all(map(has_ended, processes))


def test_without_the_hub_it_says_so_finds_the_bug_and_leaves_nothing(tmp_path):
    with start_demo(tmp_path, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path)) as demo:
        output = read_until(demo, "1. Probe")
        children = psutil.Process(demo.pid).children(recursive=True)
        output += demo.stdout.read()

    assert demo.returncode == 0
    assert "so the demo uses a small built-in model" in output
    assert output.index("$ dumpd probe") < output.index("match: ") < output.index("missing reduction")
    assert "return functional.linear(input, self.weight)" in " ".join(output.split())
    assert output.endswith("dumpd found the planted bug: model.layers.2.mlp.down_proj\n")
    assert (len(children) >= 5, have_ended(children), list(tmp_path.glob("dumps"))) == (True, True, [])


def test_keep_leaves_it_up_and_no_child_outlives_even_a_kill(tmp_path):
    with start_demo(tmp_path, "--keep", "--built-in") as demo:
        try:
            url = read_until(demo, "export DUMPD_URL=").rpartition("=")[2].strip()
            assert [len(job.ranks) for job in DumpClient(url).enable(filter="layer_id < 2").jobs] == [3, 1]
            children = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.send_signal(signal.SIGKILL)
    wait_until(lambda: have_ended(children))


@pytest.mark.hub
def test_the_real_model(tmp_path):
    with start_demo(tmp_path) as demo:
        output = demo.stdout.read()
    assert demo.returncode == 0
    assert output.endswith("dumpd found the planted bug: model.layers.15.mlp.down_proj\n")
