"""One capture as the controller sees it, from arming until every rank has written its files. No I/O."""

from collections.abc import Mapping

from pydantic import AliasChoices, BaseModel, Field

from dumpd.controller.ranks.roster import Rank
from dumpd.core.wording import counted, numbered
from dumpd.protocol.messages import CaptureOrder
from dumpd.protocol.settings import Settings
from dumpd.store.format.records import FORMAT_VERSION, CaptureManifest

_LIMITS = ("max_bytes", "max_seconds")


class Member(BaseModel):
    """One rank's part in a capture. A rank stops capturing first, and writing some time later."""

    replica: str
    rank: int
    capturing: bool = True
    writing: bool = True


class CaptureRun(BaseModel):
    """Tracks one running capture from its ranks' reports. It is saved, so that it survives a restart."""

    token: str
    created: float
    job: str
    name: str
    folder: str
    settings: Settings
    rank_timeout: float = Field(validation_alias=AliasChoices("rank_timeout", "patience"))
    """Rows that are already in a database have it under the second name."""
    members: dict[str, Member]
    """The key is a boot id, so that a restarted rank does not resume the capture."""
    starts: dict[str, int] = {}
    """Each sealed replica's first step."""
    withdrawn: set[str] = set()
    called_off: set[str] = set()
    """The withdrawn replicas that were stopped on purpose, and not by a fault."""
    first_finished_at: float | None = None
    """When a replica had first captured all the steps that were asked for."""
    problems: list[str] = []
    """What the capture lacks that the ranks' own files cannot show."""
    warnings: list[str] = []

    @property
    def id(self) -> str:
        return f"{self.job}/{self.name}"

    @property
    def capturing_replicas(self) -> set[str]:
        return {member.replica for member in self.members.values() if member.capturing} - self.withdrawn

    @property
    def has_ended(self) -> bool:
        return not any(member.writing for member in self.members.values())

    def manifest(self) -> CaptureManifest:
        """A snapshot, which the disk's thread may write while the run changes."""
        ranks: dict[str, list[int]] = {}
        for member in self.members.values():
            ranks.setdefault(member.replica, []).append(member.rank)
        return CaptureManifest(FORMAT_VERSION, self.token, self.created, ranks, list(self.problems))

    def has_order_for(self, boot_id: str) -> bool:
        member = self.members.get(boot_id)
        return member is not None and member.capturing and member.replica not in self.withdrawn

    def order_for(self, boot_id: str) -> CaptureOrder:
        return CaptureOrder(
            token=self.token,
            name=self.name,
            folder=self.folder,
            settings=self.settings.model_dump(exclude_defaults=True),
            seal_within=2 * self.rank_timeout,
            start=self.starts.get(self.members[boot_id].replica),
        )

    def call_off(self, replicas: set[str]) -> None:
        self.called_off |= replicas - self.withdrawn
        self.withdrawn |= replicas

    def idle_replicas(self, ranks: Mapping[str, Rank]) -> set[str]:
        """The replicas that still wait for the capture's first step."""
        begun = {
            member.replica
            for boot_id, member in self.members.items()
            if boot_id not in ranks or ranks[boot_id].status.step > self.starts[member.replica]
        }
        return self.capturing_replicas - begun

    def spare_replicas(self, ranks: Mapping[str, Rank]) -> set[str]:
        """The replicas that are still idle after another has finished, as happens behind a load balancer."""
        return set() if self.first_finished_at is None else self.idle_replicas(ranks)

    def leave_out(self, replica: str, problem: str) -> None:
        self.members = {boot_id: member for boot_id, member in self.members.items() if member.replica != replica}
        self.starts.pop(replica, None)
        self.problems.append(problem)

    def observe(self, ranks: Mapping[str, Rank], now: float, *, unknown_is_gone: bool) -> bool:
        """Take in the ranks' latest reports, once sealed. Returns whether anything changed."""
        changed = False
        for boot_id, member in self.members.items():
            if member.writing and (boot_id in ranks or unknown_is_gone):
                before = member.capturing
                self._observe(member, ranks.get(boot_id), now)
                changed |= before != member.capturing or not member.writing
        if now - (self.first_finished_at or now) > self.rank_timeout and (spare := self.spare_replicas(ranks)):
            self.call_off(spare)
            self.warnings.append(f"{numbered('replica', sorted(spare))} got no request during {self.id}.")
            changed = True
        return changed

    def _observe(self, member: Member, rank: Rank | None, now: float) -> None:
        window = rank.window(self.token) if rank else None
        who = f"replica {member.replica}, {numbered('rank', [member.rank])}"
        if window is not None and window.phase in ("flushing", "done"):
            member.capturing, member.writing = False, window.phase != "done"
            # A rank that stops early ends the window for its whole replica.
            if window.fired:
                _add(self.warnings, f"replica {member.replica}: {window.fired}")
                # This replica's ranks stop by themselves. We stop the others, since the capture has its event.
                self.call_off(self.capturing_replicas - {member.replica})
            elif window.stop_reason != "steps":
                self.call_off({member.replica})
            elif self.first_finished_at is None:
                self.first_finished_at = now
            if window.stop_reason in _LIMITS:
                _add(self.warnings, f"{self.id} stopped because it reached {window.stop_reason}.")
            if window.stop_reason == "failed":
                _add(self.warnings, f"{who} had to stop. `dumpd show {self.id}` says why.")
            if window.failure:
                _add(self.problems, f"{who}: {window.failure}")
            if window.dropped:
                _add(
                    self.warnings,
                    f"{who} dropped {counted(window.dropped, 'tensor')}. `dumpd show {self.id}` says why.",
                )
        if member.writing and (rank is None or rank.gone or window is None):
            member.capturing = member.writing = False
            self.withdrawn.add(member.replica)
            if rank is None or rank.gone:
                _add(self.warnings, f"{who} went away during {self.id}.")


def _add(texts: list[str], text: str) -> None:
    if text not in texts:
        texts.append(text)
