"""Simulated agents, each on a connection of its own."""

import resource

import pytest

from tests.support.processes import Controller
from tests.support.swarm import Swarm


@pytest.fixture
def usual_file_limit():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[1]), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("count", [48, pytest.param(1024, marks=pytest.mark.soak)])
def test_every_agent_is_sealed_at_its_replicas_step_and_stopped(tmp_path, usual_file_limit, count):
    with Controller(tmp_path, "--rank-timeout", "60") as controller, Swarm(controller.address, "many", count) as swarm:
        assert controller.live_ranks("many") == count
        for name in ("c1", "c2"):
            (job,) = controller.client.enable(job="many").jobs
            assert (job.enabled, job.capture, job.warnings) == (True, f"many/{name}", [])
            assert [agent.start for agent in swarm.agents] == [number // 8 for number in range(count)]
            assert {window.phase for agent in swarm.agents for window in agent.windows.values()} == {"recording"}

            assert not controller.client.disable(job="many").jobs[0].enabled
            assert {window.phase for agent in swarm.agents for window in agent.windows.values()} == {"done"}
            assert controller.client.get_capture(job.capture).status != "recording"
