"""The ranks that the controller has heard from. Plain data, with the time passed in."""

from dataclasses import dataclass

from dumpd.protocol.messages import HEARTBEAT_SECONDS, Identity, Status, WindowReport

_RECONNECT_SECONDS = 3 * HEARTBEAT_SECONDS
_FORGET_SECONDS = 600.0
_PROBE_SECONDS = 300.0


@dataclass(eq=False)
class Rank:
    """One agent's latest status, and whether it can still be reached."""

    boot_id: str
    """Its socket's id, which a restarted rank does not share with its predecessor."""
    status: Status
    heard_at: float
    joined_at: float
    addressed_at: float = 0.0
    connected: bool = True
    silent: bool = False
    gone: bool = False
    """It has been away for too long to wait for."""

    @property
    def alive(self) -> bool:
        return self.connected and not self.silent

    @property
    def identity(self) -> Identity:
        return self.status.identity

    @property
    def open_windows(self) -> list[WindowReport]:
        return [window for window in self.status.windows if window.phase != "done"]

    def window(self, token: str) -> WindowReport | None:
        return next((window for window in self.status.windows if window.token == token), None)


class Roster:
    """Notes when each rank was last heard, marks the silent ones, and forgets those that have been replaced."""

    def __init__(self, rank_timeout: float) -> None:
        self.rank_timeout = rank_timeout
        self.ranks: dict[str, Rank] = {}
        self._by_job: dict[str, dict[str, Rank]] = {}
        """The same ranks. Without it, each pass over the jobs would take quadratic time."""

    def hear(self, boot_id: str, status: Status, now: float) -> Rank:
        is_new = boot_id not in self.ranks
        rank = self.ranks.setdefault(boot_id, Rank(boot_id, status, now, now))
        if rank.identity.job != status.identity.job:
            self._forget(rank)
        self.ranks[boot_id] = self._by_job.setdefault(status.identity.job, {})[boot_id] = rank
        rank.status, rank.heard_at, rank.silent = status, now, False
        rank.connected, rank.gone = not status.leaving, status.leaving
        if is_new and not all(other.alive for other in self.ranks.values()):
            self._forget_replaced([other for other in self.ranks.values() if not other.alive])
        return rank

    def age(self, now: float) -> None:
        for rank in list(self.ranks.values()):
            silence = now - rank.heard_at
            rank.silent = silence > self.rank_timeout
            rank.gone |= not rank.alive and silence > _RECONNECT_SECONDS
            # A frozen rank keeps its connection. We never forget such a rank, or its job would look healthy.
            if silence > _FORGET_SECONDS and not rank.connected:
                self._forget(rank)
        # A successor may have come while the rank still passed for alive.
        self._forget_replaced([rank for rank in self.ranks.values() if rank.gone])

    def to_address(self, now: float) -> list[Rank]:
        """The live ranks, and now and then a silent one, since only sending shows that a connection has closed."""
        due = [rank for rank in self.ranks.values() if rank.alive or now - rank.addressed_at > _PROBE_SECONDS]
        for rank in due:
            rank.addressed_at = now
        return [rank for rank in due if rank.connected]

    def discount_pause(self, seconds: float, now: float) -> None:
        """Moves each rank's last heartbeat forward by `seconds`, for which the controller itself was held up."""
        for rank in self.ranks.values():
            rank.heard_at = min(now, rank.heard_at + seconds)

    def of_job(self, job: str) -> list[Rank]:
        ranks = self._by_job.get(job, {}).values()
        return sorted(ranks, key=lambda rank: (rank.identity.replica, rank.identity.rank))

    def live(self, job: str) -> list[Rank]:
        return [rank for rank in self.of_job(job) if rank.alive]

    def stoppable(self, job: str) -> list[Rank]:
        """The live ranks, and silent ones that were capturing when last heard."""
        return [
            rank
            for rank in self.of_job(job)
            if rank.alive or (rank.connected and any(window.phase != "flushing" for window in rank.open_windows))
        ]

    def forget_job(self, job: str) -> None:
        for rank in self.of_job(job):
            self._forget(rank)

    def _forget_replaced(self, dead: list[Rank]) -> None:
        """A dead rank stays listed until its place is taken, or its whole replica has a successor."""
        by_job: dict[str, list[Rank]] = {}
        for rank in dead:
            by_job.setdefault(rank.identity.job, []).append(rank)
        for job, its_dead in by_job.items():
            if not (live := self.live(job)):
                continue
            places = {(rank.identity.replica, rank.identity.rank) for rank in live}
            replicas = {replica for replica, _ in places}
            newest = max(rank.joined_at for rank in live)
            for rank in its_dead:
                replica = rank.identity.replica
                if (replica, rank.identity.rank) in places or (replica not in replicas and newest >= rank.heard_at):
                    self._forget(rank)

    def _forget(self, rank: Rank) -> None:
        del self.ranks[rank.boot_id], self._by_job[job := rank.identity.job][rank.boot_id]
        if not self._by_job[job]:
            del self._by_job[job]


def by_replica(ranks: list[Rank]) -> dict[str, list[Rank]]:
    replicas: dict[str, list[Rank]] = {}
    for rank in ranks:
        replicas.setdefault(rank.identity.replica, []).append(rank)
    return replicas
