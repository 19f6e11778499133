"""Arm, then seal: starts a capture on the same step of every rank of each replica, or on none of them."""

import asyncio
from collections.abc import Callable

from dumpd.controller.ranks import lockstep
from dumpd.controller.ranks.capture_run import CaptureRun, Member
from dumpd.controller.ranks.hub import Hub
from dumpd.controller.ranks.roster import Rank, by_replica
from dumpd.core.errors import ConflictError, DumpdError, SilentRanksError
from dumpd.core.wording import numbered
from dumpd.protocol.messages import SETTLE_SECONDS
from dumpd.protocol.settings import Settings

_RECHECK_SECONDS = 0.05


def silence_error(silent: list[Rank], remedy: str = "Check that it is running, and try again.") -> SilentRanksError:
    who = "; ".join(
        f"{numbered('rank', [rank.identity.rank for rank in ranks])} of replica {replica} on {ranks[0].identity.host}"
        for replica, ranks in by_replica(silent).items()
    )
    return SilentRanksError(f"No answer came from {who}. {remedy}")


class Arming:
    """Takes a job's ranks through the start of one capture.

    A replica that cannot take part is left out, and the capture's problems name it. If no replica is left, the first
    fault is raised.
    """

    def __init__(self, hub: Hub, job: str, settings: Settings) -> None:
        self._hub = hub
        self._job = job
        self._settings = settings
        self._replicas: dict[str, list[Rank]] = {}
        self._faults: dict[str, DumpdError] = {}
        self._steps_before: dict[str, int] = {}

    async def find_members(self) -> dict[str, Member]:
        """Find the ranks that can take part. It changes nothing, so a running capture survives a refusal."""
        ranks = [rank for rank in self._hub.roster.live(self._job) if self._settings.selects_rank(rank.identity.rank)]
        # A rank whose connection has closed is no longer a member. If it was restarted, its replica is still whole.
        frozen = [rank for rank in await self._hub.sync(ranks) if rank.connected]
        self._replicas = by_replica([rank for rank in ranks if rank.connected])
        self._drop_silent(frozen)
        self._drop(lambda ranks: lockstep.membership_fault(ranks, self._settings))
        self._steps_before = {rank.boot_id: rank.status.step for rank in self._ranks()}
        while waiting := [rank for ranks in self._replicas.values() if self._seems_idle(ranks) for rank in ranks]:
            await asyncio.sleep(_RECHECK_SECONDS)
            self._drop_silent(await self._hub.sync(waiting))
        return {rank.boot_id: Member(replica=rank.identity.replica, rank=rank.identity.rank) for rank in self._ranks()}

    async def arm_and_seal(self, run: CaptureRun) -> None:
        """The hub must already be giving out `run`'s orders."""
        try:
            self._drop_silent(await self._hub.sync(self._ranks()))
            self._drop(lambda ranks: _refusal(ranks, run) or lockstep.counter_fault(ranks, self._steps_before))
            self._leave_out_dropped(run)
            for replica, ranks in self._replicas.items():
                windows = [window for rank in ranks if (window := rank.window(run.token))]
                run.starts[replica] = max(window.first for window in windows)
                run.warnings += (warning for window in windows for warning in window.warnings)
            run.warnings = list(dict.fromkeys(run.warnings))
            self._drop_silent(await self._hub.sync(self._ranks()))
            self._drop(lambda ranks: _refusal(ranks, run))
        finally:
            self._leave_out_dropped(run)
        # Hold the answer until idle ranks have been quiet for SETTLE_SECONDS. Only then can they tell the start of
        # the caller's next request from the end of the previous one.
        still = (rank.status for rank in self._ranks() if rank.status.step == self._steps_before[rank.boot_id])
        await asyncio.sleep(
            max([0, *(SETTLE_SECONDS - each.quiet_seconds for each in still if each.step and each.quiet_seconds)])
        )

    def _ranks(self) -> list[Rank]:
        return [rank for ranks in self._replicas.values() for rank in ranks]

    def _seems_idle(self, ranks: list[Rank]) -> bool:
        return lockstep.is_undecided(ranks) and all(
            rank.status.step == self._steps_before[rank.boot_id] for rank in ranks
        )

    def _drop_silent(self, silent: list[Rank]) -> None:
        for replica, ranks in by_replica(silent).items():
            self._faults[replica] = silence_error(ranks)
        self._drop(lambda ranks: None)

    def _drop(self, fault_of: Callable[[list[Rank]], str | None]) -> None:
        for replica, ranks in list(self._replicas.items()):
            if replica not in self._faults and (fault := fault_of(ranks)):
                self._faults[replica] = ConflictError(f"Replica {replica} cannot be captured: {fault}")
            if replica in self._faults:
                del self._replicas[replica]
        if not self._replicas:
            no_ranks = ConflictError("None of the ranks to capture is live. Start them, or change the `ranks` setting.")
            raise next(iter(self._faults.values()), no_ranks)

    def _leave_out_dropped(self, run: CaptureRun) -> None:
        while self._faults:
            replica, fault = self._faults.popitem()
            run.leave_out(replica, str(fault))


def _refusal(ranks: list[Rank], run: CaptureRun) -> str | None:
    for rank in ranks:
        window = rank.window(run.token)
        if window is None or window.failure:
            return f"rank {rank.identity.rank}: {window.failure if window else 'it did not arm.'}"
    return None
