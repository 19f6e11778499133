"""Asks a job's ranks about themselves, and puts their answers together."""

from collections.abc import Sequence
from typing import Any

from dumpd.controller.ranks.hub import Hub
from dumpd.controller.ranks.jobs import Jobs
from dumpd.controller.ranks.questions import Reply
from dumpd.controller.ranks.roster import Rank, by_replica
from dumpd.core.errors import ConflictError
from dumpd.core.wording import numbered
from dumpd.protocol import topics
from dumpd.protocol.names import HOW_TO_ATTACH, no_such_job
from dumpd.protocol.topics import LOOK, PREVIEW, STACKS, UNREAD, ActivityQuery, GroupRecords, NoArguments, PreviewQuery
from dumpd_client import _inspection as answers

NOT_CONNECTED = "It is not connected: it has exited, is cut off, or has not called dumpd.attach."
_MISSING_LISTED = 4096


class Inspection:
    """Builds the answers of /collectives, /stacks, /preview and /requests."""

    def __init__(self, hub: Hub, jobs: Jobs) -> None:
        self._hub = hub
        self._jobs = jobs

    def jobs(self, name: str | None) -> list[str]:
        """The jobs to ask. Unlike a command, a question also goes to a job whose ranks have all frozen or crashed."""
        known = sorted(self._jobs.listed())
        if name is not None and name not in known:
            raise no_such_job(name, known)
        if name is not None and not self.ranks(name):
            raise ConflictError(f"The job {name!r} has no live ranks. {HOW_TO_ATTACH}.")
        return [job for job in known if name in (None, job) and self.ranks(job)]

    def ranks(self, job: str) -> list[Rank]:
        """The job's ranks, except those of replicas that have shut down cleanly."""
        replicas = by_replica(self._hub.roster.of_job(job)).values()
        return [rank for ranks in replicas if not all(each.status.leaving for each in ranks) for rank in ranks]

    async def collectives(self, job: str, limit: int) -> answers.JobCollectives:
        replies = await self._hub.ask(self.ranks(job), LOOK, ActivityQuery(limit=limit))
        told = [
            {"world_rank": look.world_rank, "groups": [_process_group(group) for group in look.groups]} if look else {}
            for look in (reply.result for reply in replies)
        ]
        ranks = _by_rank(replies, told)
        looks = [reply.result for reply in replies if reply.result]
        warnings = [spot for look in looks for spot in look.blind_spots]
        warnings += (UNREAD for look in looks for group in look.groups if group.is_unread)
        return answers.JobCollectives(job=job, ranks=ranks, warnings=[*dict.fromkeys(warnings), *_unanswered(ranks)])

    async def stacks(self, job: str) -> answers.JobStacks:
        replies = await self._hub.ask(self.ranks(job), STACKS, NoArguments())
        shown = {"threads": {"__all__": {"name", "frames"}}}
        ranks = _by_rank(replies, [reply.result.model_dump(include=shown) if reply.result else {} for reply in replies])
        return answers.JobStacks(job=job, ranks=ranks, warnings=_unanswered(ranks))

    async def sightings(self, request_id: str, *, keeps_watching: bool) -> answers.Sightings:
        ranks = [rank for job in self.jobs(None) for rank in self._hub.roster.live(job)]
        query = topics.RequestQuery(request_id=request_id, keeps_watching=keeps_watching)
        replies = await self._hub.ask(ranks, topics.REQUEST, query)
        seen = (reply.rank.identity for reply in replies if reply.result and reply.result.was_seen)
        places = sorted({(identity.job, identity.replica) for identity in seen})
        return answers.Sightings(
            replicas=[answers.Sighting(job=job, replica=replica) for job, replica in places],
            warnings=_unanswered([_place(reply) for reply in replies]),
        )

    async def preview(self, job: str, text: str, offset: int, limit: int) -> answers.JobPreview:
        """Every rank that would capture is asked, since pipeline stages differ and a filter can name ranks."""
        settings = self._jobs.by_name[job].lasting
        chosen = [rank for rank in self.ranks(job) if settings.selects_rank(rank.identity.rank)]
        draft = PreviewQuery(settings={**settings.model_dump(mode="json", exclude_defaults=True), "filter": text})
        replies = await self._hub.ask(chosen, PREVIEW, draft)
        modules: dict[tuple[str, str, int | None], set[int]] = {}
        for reply in replies:
            for module in reply.result.modules if reply.result else ():
                ranks = modules.setdefault((module.path, module.module_class, module.layer_id), set())
                ranks.update([reply.rank.identity.rank] if module.matches else [])
        matched = [(*module, sorted(ranks)) for module, ranks in modules.items() if ranks]
        page = [
            answers.MatchedModule(path=path, module_class=module_class, layer_id=layer_id, ranks=ranks)
            for path, module_class, layer_id, ranks in matched[offset : offset + limit]
        ]
        warnings = dict.fromkeys(warning for reply in replies if reply.result for warning in reply.result.warnings)
        return answers.JobPreview(
            job=job,
            total=len(matched),
            out_of=len(modules),
            offset=offset,
            modules=page,
            warnings=[*warnings, *_unanswered([_place(reply) for reply in replies])],
        )


def missing_ranks(ranks: list[Rank]) -> list[tuple[str, int, int]]:
    """The ranks that these ranks' replicas should also have, each as its replica, its rank and the replica's size."""
    missing = []
    for replica, known in by_replica(ranks).items():
        size, present = max(rank.identity.size for rank in known), {rank.identity.rank for rank in known}
        missing += [(replica, number, size) for number in range(size) if number not in present][:_MISSING_LISTED]
    return missing


def _place(reply: Reply[Any]) -> dict[str, Any]:
    return {**reply.rank.identity.model_dump(include={"replica", "rank", "host"}), "error": reply.fault}


def _by_rank(replies: Sequence[Reply[Any]], told: Sequence[dict[str, Any]]) -> list[Any]:
    ranks = [{**_place(reply), **fields} for reply, fields in zip(replies, told, strict=True)]
    for replica, number, _ in missing_ranks([reply.rank for reply in replies]):
        ranks.append({"replica": replica, "rank": number, "host": None, "error": NOT_CONNECTED})
    return sorted(ranks, key=lambda rank: (rank["replica"], rank["rank"]))


def _unanswered(ranks: list[dict[str, Any]]) -> list[str]:
    alike: dict[tuple[str, str], list[int]] = {}
    for rank in ranks:
        if rank["error"]:
            alike.setdefault((rank["replica"], rank["error"]), []).append(rank["rank"])
    return [
        f"No answer came from {numbered('rank', numbers)} of replica {replica}. {error}"
        for (replica, error), numbers in alike.items()
    ]


def _process_group(group: GroupRecords) -> dict[str, Any]:
    entries = [entry.model_dump(include=set(answers.Collective.model_fields)) for entry in group.entries]
    unfinished = [entry for entry in entries if entry["state"] == "unfinished"]
    return {
        **group.model_dump(include={"name", "description", "backend", "members"}),
        "past": [entry for entry in entries if entry["state"] != "unfinished"],
        "current": next(iter(unfinished), None),
        "pending": unfinished[1:],
    }
