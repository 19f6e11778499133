"""Simulated agents, each on a connection of its own."""

import resource

import pytest

from dumpd_client import DumpClient
from tests.support.processes import Controller
from tests.support.swarm import Swarm


@pytest.fixture(params=[48, pytest.param(1024, marks=pytest.mark.soak)])
def count(request):
    """The larger number is more than the usual limit on open files allows, so the controller must raise that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard) if request.param >= 1024 else soft, hard))
    yield request.param
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_every_agent_is_sealed_at_its_replicas_step_and_stopped(tmp_path, pytestconfig, count):
    names = ["c1"] if count >= 1024 and pytestconfig.getoption("--short") else ["c1", "c2"]
    with (
        Controller(tmp_path, "--rank-timeout", "240") as controller,
        DumpClient(controller.url, timeout=240) as client,
        Swarm(controller.address, "many", count) as swarm,
    ):
        assert controller.live_ranks("many") == count
        for name in names:
            (job,) = client.enable(job="many").jobs
            assert (job.enabled, job.capture, job.warnings) == (True, f"many/{name}", [])
            assert [agent.start for agent in swarm.agents] == [number // 8 for number in range(count)]
            assert {window.phase for agent in swarm.agents for window in agent.windows.values()} == {"recording"}

            assert not client.disable(job="many").jobs[0].enabled
            assert {window.phase for agent in swarm.agents for window in agent.windows.values()} == {"done"}
            assert client.get_capture(job.capture).status != "recording"
