"""Each `Agreement` on one store stands for one rank."""

import pytest
import torch.distributed as dist

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.agreement import Agreement


@pytest.fixture
def ranks(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(torch_private, "default_store", lambda: store)
    return [Agreement("key") for _ in range(3)]


def test_the_first_proposal_stands(ranks):
    assert ranks[0].read() is None
    assert [ranks[1].propose(b"b"), ranks[2].propose(b"a"), ranks[0].read()] == [b"b"] * 3


def test_a_better_proposal_replaces_the_one_that_stands(ranks):
    def propose_if_lower(rank, own):
        return rank.propose(own, lambda held: own < held)

    assert list(map(propose_if_lower, ranks, [b"5", b"3", b"4"])) == [b"5", b"3", b"3"]
    assert [ranks[0].count_votes(1), ranks[1].count_votes(), ranks[2].count_votes(1)] == [1, 1, 2]
