"""SGLang's three control methods, as commands. Each answers with one item for each live rank."""

import asyncio
import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

from dumpd.controller.api.sglang.body import DumperBody
from dumpd.controller.api.sglang.replacing import Replacer
from dumpd.controller.api.sglang.selection import SglangSelection, refuse_to_reread
from dumpd.controller.controller import Controller
from dumpd.controller.ranks.jobs import JobRecord
from dumpd.controller.ranks.roster import Rank, by_replica
from dumpd.controller.state.retries import Retry
from dumpd.core.errors import InvalidValueError, NotFoundError
from dumpd.core.wording import shortened
from dumpd.store.capture import Capture

Item = dict[str, Any]

_SELECTING_KEYS = {field.name for field in dataclasses.fields(SglangSelection)}


class SglangControl:
    """Carries out SGLang's `configure`, `reset` and `get_state`, and words the answers as SGLang does."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._commands = controller.commands
        self._root = controller.catalog.root

    async def configure(self, body: DumperBody, retry: Retry | None) -> list[Item]:
        asked_for = None if body.dir is None else await asyncio.to_thread(self._under_root, body.dir)
        if body.model_fields_set - {"job"} == {"enable"}:  # As a plain command, a stop overtakes any other.
            await self._commands.configure(body.job, {"enable": body.enable}, retry)
        else:
            replacer = Replacer(self._controller) if body.cleanup_previous else None
            await self._commands.configure_each(
                body.job, lambda job: _changes(body, job), retry, replacer, enables=bool(body.enable)
            )
        return [self._outcome(body, job, asked_for) for job, _ in self._ranks(body.job)]

    async def reset(self, job: str | None, retry: Retry | None) -> list[Item]:
        await self._commands.reset(job, retry)
        return [{} for _ in self._ranks(job)]

    async def get_state(self, name: str | None) -> list[Item]:
        items = []
        for job in self._commands.live_jobs(name):
            progress = await self._progress(job)
            config = {
                "enable": job.settings.enable,
                "dir": str(self._root / job.name),
                "exp_name": job.settings.name or _latest_name(job),
                **dataclasses.asdict(SglangSelection.of(job.settings)),
                "cleanup_previous": False,
                "enable_output_file": True,
                "enable_output_console": False,
            }
            for _, rank in self._ranks(job.name):
                tensors, steps = progress.get((rank.identity.replica, rank.identity.rank), (0, 0))
                items.append({"config": config, "dump_index": tensors, "step": steps})
        return items

    def _ranks(self, name: str | None) -> list[tuple[JobRecord, Rank]]:
        jobs = (job for _, job in sorted(self._controller.jobs.listed().items()) if name in (None, job.name))
        return [(job, rank) for job in jobs for rank in self._controller.hub.roster.live(job.name)]

    def _under_root(self, text: str) -> Path:
        """Its place under the root, with symlinks followed."""
        with contextlib.suppress(ValueError):
            return Path(os.path.realpath(self._root / text)).relative_to(os.path.realpath(self._root))
        raise InvalidValueError(
            f"'dir' cannot be {shortened(text)}: it leads outside the controller's folder, {self._root}. Leave it "
            f"out, and the capture lands in {self._root}/JOB/EXP_NAME; or start `dumpd serve --dir` with that folder."
        )

    def _outcome(self, body: DumperBody, job: JobRecord, asked_for: Path | None) -> Item:
        name = _latest_name(job) if job.settings.enable else job.settings.name
        warnings = list(job.warnings) if job.settings.enable else []
        if asked_for not in (None, Path(job.name)):
            place = self._root / job.name / (name or "EXP_NAME")
            warnings.append(f"The capture lands in {place}, and not directly in 'dir': each job has its own folder.")
        if body.exp_name and not name:
            warnings.append(f"{job.capture} is kept. To use its name again, give 'exp_name' when you enable.")
        elif body.cleanup_previous and not job.settings.name:
            warnings.append("'cleanup_previous' deleted nothing. It holds for one request, and needs an 'exp_name'.")
        if body.non_intrusive_mode == "off":
            warnings.append("'off' works as 'core' does: token ids and positions are kept, as comparing needs them.")
        item: Item = {"capture": f"{job.name}/{name}", "folder": str(self._root / job.name / name)} if name else {}
        return {**item, "warnings": warnings} if warnings else item

    async def _progress(self, job: JobRecord) -> dict[tuple[str, int], tuple[int, int]]:
        """The tensors and steps of the job's latest capture, by replica and rank."""
        if (capture := job.capture) is None:
            return {}
        await self._controller.until_written(capture, self._controller.hub.roster.rank_timeout)
        progress = await asyncio.to_thread(self._written, capture)
        # The latest step is not in the files until the next begins, or the server has been idle for a moment.
        for replica, ranks in by_replica(self._controller.hub.roster.live(job.name)).items():
            armed = [(rank, w.first) for rank in ranks for w in rank.open_windows if w.name == _latest_name(job)]
            for rank, _ in armed if job.settings.enable else ():
                begun, place = rank.status.step - max(first for _, first in armed), (replica, rank.identity.rank)
                progress[place] = progress.get(place, (0, 0))[0], max(0, min(begun, job.settings.steps or begun))
        return progress

    def _written(self, capture: str) -> dict[tuple[str, int], tuple[int, int]]:
        with contextlib.suppress(NotFoundError), self._controller.catalog.borrow(capture) as folder:
            return {
                (rank.replica, rank.rank): (
                    sum(segment.tensors for segments in rank.segments.values() for segment in segments),
                    replica.steps,
                )
                for replica in Capture(folder).replicas
                for rank in replica.ranks
            }
        return {}


def _latest_name(job: JobRecord) -> str | None:
    return job.capture and job.capture.partition("/")[2]


def _changes(body: DumperBody, job: JobRecord) -> dict[str, Any]:
    given = body.model_dump(exclude_unset=True)
    changes = {"enable": body.enable} if "enable" in given else {}
    # A script that stops with the body it started with does not ask for its capture to be replaced.
    is_stopping_it = given.get("enable") is False and body.exp_name and body.exp_name == _latest_name(job)
    name = {"name": body.exp_name} if "exp_name" in given and not is_stopping_it else {}
    current = SglangSelection.of(job.lasting)
    wanted = dataclasses.replace(current, **{key: given[key] for key in _SELECTING_KEYS & given.keys()})
    if wanted == current and "filter" not in given:
        return {**changes, **name}
    if "filter" not in given:
        refuse_to_reread(job.lasting)
    return {**changes, **name, **wanted.as_settings()}
