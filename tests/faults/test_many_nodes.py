"""Ranks that share no folder with the controller: on hosts of their own, and behind a relay."""

import contextlib
import os
import re

import pytest
import torch

from dumpd_client import ControllerError
from tests.support.cable import Cable
from tests.support.hosts import Host
from tests.support.processes import Controller, run_dumpd, wait_until
from tests.support.servers import Server, inputs, serve, wait_for_steps

pytestmark = pytest.mark.faults

TOKEN = "shared-by-the-three-hosts"
MIB_WIDE = 2**18
ONLY_INPUT = 'name == "input.0"'


def metric(controller, name):
    return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", controller.client.metrics(), re.MULTILINE)))


@pytest.fixture
def cluster(tmp_path):
    """A controller's host with a cable to each of two nodes. Every host has its own disk at the same path."""
    folder = tmp_path / "dumps"
    with contextlib.ExitStack() as stack:
        centre, *nodes = (stack.enter_context(Host()) for _ in range(3))
        ranks = []
        for number, node in enumerate(nodes):
            centre.connect(node, number)
            node.mount(folder)
            with node.network():
                ranks.append(stack.enter_context(Server(mounts=node.pid)))
        stack.enter_context(centre.network())
        refused = run_dumpd("serve", "--dir", folder, "--host", "0.0.0.0", "--port", 0, "--agent-port", 0)
        assert (refused.returncode, "Set DUMPD_TOKEN" in refused.stderr) == (2, True)
        flags = ("--host", "0.0.0.0", "--rank-timeout", "3")
        controller = stack.enter_context(Controller(folder, *flags, DUMPD_TOKEN=TOKEN))
        for number, rank in enumerate(ranks):
            address = controller.address.replace("0.0.0.0", f"10.77.{number}.1")
            rank.join(address, "wide", number, 2, DUMPD_TOKEN=TOKEN, DUMPD_DIR=folder)
        wait_until(lambda: controller.live_ranks("wide") == 2)
        yield controller, nodes, ranks


def test_collection_goes_on_where_a_cut_cable_stopped_it_and_holds_up_no_command(cluster):
    controller, nodes, ranks = cluster
    folder, width = controller.folder / "wide" / "c1", 8 * MIB_WIDE
    nodes[1].run("tc qdisc add dev cable1 root tbf rate 16mbit burst 32kb latency 400ms")
    controller.client.step(3, filter=ONLY_INPUT)
    serve(ranks, 1)
    serve(ranks, 2, 3, width=width)
    partial = folder / "a.rank1" / ".step000001.0.safetensors.partial"
    wait_until(lambda: partial.exists() and partial.stat().st_size > 2**20)

    # The slow cable is full of files, and the rank behind it still answers.
    assert [rank.alive for rank in controller.client.disable().jobs[0].ranks] == [True, True]
    assert controller.client.get_capture("wide").status == "recording"
    wait_until(lambda: partial.stat().st_size > 4 * 2**20)
    nodes[1].run("ip link set cable1 down")
    cut = controller.finished("wide")
    assert (inputs(cut, rank=0), inputs(cut, rank=1, steps=1)) == ([1, 2, 3], [1])
    assert "rank 1: lacks steps 1, 2." in cut.problems
    with pytest.raises(ControllerError, match="rank 1 of 2 is not attached or not answering"):
        controller.client.enable()
    serve(ranks, 4)

    nodes[1].run("tc qdisc del dev cable1 root")
    nodes[1].run("ip link set cable1 up")
    wait_until(lambda: controller.live_ranks("wide") == 2)
    whole = controller.finished("wide")
    assert whole.problems == []
    assert torch.equal(whole.tensor("input.0", step=1, rank=1), torch.arange(width) / width + 2)
    stored = sum(file.stat().st_size for file in folder.glob("*/*"))
    assert metric(controller, "dumpd_collected_bytes_total") == stored
    assert [os.listdir(node.path(controller.folder / ".spool")) for node in nodes] == [[], []]  # noqa: PTH208


def test_a_restarted_rank_delivers_what_its_predecessor_left_to_a_restarted_controller(
    own_controller, servers, tmp_path
):
    spooling = {"DUMPD_SPOOL": "true", "DUMPD_DIR": tmp_path / "node"}
    job, ranks = servers.replica(own_controller, size=1, **spooling)
    own_controller.client.step(5)
    serve(ranks, 1)
    wait_for_steps(own_controller.folder / job / "c1", 1, ranks=1)
    own_controller.kill()
    serve(ranks, 2, 3)
    wait_for_steps(next((tmp_path / "node" / ".spool").iterdir()), 3, ranks=1)
    ranks[0].kill()

    own_controller.start()
    servers.take(1)[0].join(own_controller.address, job, **spooling)
    wait_until(lambda: not any((tmp_path / "node" / ".spool").iterdir()))
    capture = own_controller.finished(job)
    assert (inputs(capture), "did not finish" in capture.problems[0]) == ([1, 2, 3], True)


def test_a_spool_is_measured_and_is_emptied_once_its_capture_is_deleted(own_controller, servers, tmp_path):
    with Cable(own_controller.address) as cable:
        # Only files are held up, so the rank stays alive with its spool full.
        cable.on_request = lambda data: None if b'"ticket"' in data else data
        spooling = {"DUMPD_SPOOL": "true", "DUMPD_DIR": tmp_path, "DUMPD_MAX_BYTES": "1.01MiB"}
        job, ranks = servers.replica(own_controller, size=1, address=cable.address, **spooling)
        for _ in range(2):
            own_controller.client.step(filter=ONLY_INPUT)
            serve(ranks, 1, width=MIB_WIDE)
            wait_until(lambda: not own_controller.job(job).enabled)
        wait_until(lambda: metric(own_controller, "dumpd_rank_spool_bytes") > 2 * 2**20)
        with pytest.raises(ControllerError, match="over DUMPD_MAX_BYTES"):
            own_controller.client.step()

        own_controller.client.delete_capture(f"{job}/c1")
        cable.on_request = lambda data: data
        assert own_controller.finished(f"{job}/c2").status == "complete"
        wait_until(lambda: not any((tmp_path / ".spool").iterdir()))
        assert ranks[0].logged(f"discards its files of {job}/c1")
        assert [each.id for each in own_controller.client.captures()] == [f"{job}/c2"]
        ranks[0].call("detach")
