"""How long the controller remembers a rank."""

from dumpd.controller.ranks.roster import Roster
from dumpd.protocol.messages import Identity, Status


def status(replica):
    identity = Identity.model_construct(job="job", replica=replica, rank=0)
    return Status.model_construct(identity=identity, leaving=False)


def test_a_frozen_rank_is_remembered_until_its_connection_closes():
    roster = Roster(rank_timeout=10)
    roster.hear("serving", status("a"), 0)
    frozen = roster.hear("frozen", status("b"), 1)
    roster.hear("serving", status("a"), 3600)
    roster.age(3600)
    assert [rank.alive for rank in roster.of_job("job")] == [True, False]
    assert [frozen in roster.to_address(now) for now in (3600, 3601)] == [True, False]

    frozen.connected = False
    roster.age(3602)
    assert [rank.boot_id for rank in roster.of_job("job")] == ["serving"]
