import pytest

from dumpd.comparator.measure import jobs, rounds
from tests.support.measuring import varied_pair


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return varied_pair(tmp_path_factory.mktemp("varied"))


@pytest.fixture
def run_here(monkeypatch):
    """The jobs that this process ran. Each is a batch of its own."""
    ran, run = [], jobs.MeasureJob.run
    monkeypatch.setattr(jobs.MeasureJob, "run", lambda job: ran.append(job) or run(job))
    monkeypatch.setattr(rounds, "BATCH_SECONDS", 0)
    return ran
