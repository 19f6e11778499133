"""Runs comparisons in worker processes, so that control stays responsive, and keeps their results."""

import asyncio
import contextlib
import math
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from dumpd.comparator.measure.executors.cores import allowed_cores
from dumpd.comparator.model.options import Options
from dumpd.controller.captures.catalog import Catalog
from dumpd.controller.comparisons.bodies import CompareBody
from dumpd.controller.comparisons.results import read_page, read_report
from dumpd.controller.state.database import Database
from dumpd.controller.state.retries import Retry
from dumpd.controller.workers import WorkerPool
from dumpd.core.errors import ConflictError, InvalidValueError, NotFoundError, UnreadableError
from dumpd.core.wording import listing, shortened
from dumpd.store.comparison_inputs import ComparisonInput, check_inputs
from dumpd.store.format.files import make_folder
from dumpd_client import ComparisonInfo, PendingComparison, RecordPage, Summary

_WORKERS = min(4, allowed_cores())
_MAX_RUNNING = 32
_RESULTS_KEPT = 100
_IDLE_SECONDS = 30.0
_NOT_OPTIONS = {"baseline", "target", "wait"}
_INTERRUPTED = "it was interrupted, because the controller stopped. Start it again."


class _Comparison(BaseModel):
    id: str
    baseline: str
    target: str
    created: float = Field(default_factory=time.time)
    options: dict[str, Any] = {}
    retry: Retry | None = None
    progress: float = 0.0
    summary: dict[str, Any] | None = None
    error: str | None = None


class Comparisons:
    """Starts each comparison in a worker, tracks its progress, and keeps the latest results."""

    def __init__(
        self,
        catalog: Catalog,
        database: Database,
        until_written: Callable[[str], Awaitable[None]],
        references: Mapping[str, str],
        scheduler: str | None,
    ) -> None:
        self._scheduler = scheduler
        self._references = references
        self._started_in = Path.cwd()
        self._catalog = catalog
        self._database = database
        self._until_written = until_written
        self._folder = database.folder / "comparisons"
        self._workers = WorkerPool("dumpd.controller.comparisons.worker", self._folder)
        self._known = {each.id: each for each in database.load("comparisons", _Comparison)}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_WORKERS)
        if database.was_read:
            database.disk.later(self._clear_leftovers)

    @property
    def running(self) -> int:
        return len(self._tasks)

    async def start(self, body: CompareBody, retry: Retry | None) -> str:
        # Only what the operator declared is ever imported or downloaded.
        if body.reference is not None and body.reference not in self._references:
            raise InvalidValueError(
                f"There is no reference {shortened(body.reference)}. The references are: "
                f"{listing(self._references) or 'none'}. Declare one with `dumpd serve --reference NAME=MODEL`."
            )
        with contextlib.ExitStack() as leases:
            named = body.model_dump(include={"baseline", "target", "noise"}, exclude_none=True)
            folders = {
                key: leases.enter_context(await asyncio.to_thread(self._catalog.borrow, name))
                for key, name in named.items()
            }
            if not self._started_by(retry):
                await asyncio.to_thread(self._check_inputs, named, folders)
            # We check again after the last await, because the original request may have started it meanwhile.
            if earlier := self._started_by(retry):
                return earlier
            if self.running >= _MAX_RUNNING:
                raise ConflictError(f"{self.running} comparisons are under way already. Wait for some, or delete them.")
            ids = {key: self._catalog.id_of(folder) for key, folder in folders.items()}
            baseline = ids.get("baseline", body.reference or "")
            comparison = _Comparison(id=uuid.uuid4().hex[:12], baseline=baseline, target=ids["target"], retry=retry)
            comparison.options = body.model_dump(mode="json", exclude=_NOT_OPTIONS, exclude_defaults=True)
            self._known[comparison.id] = comparison
            self._database.save("comparisons", comparison.id, comparison)
            task = {
                **{key: str(folder) for key, folder in folders.items()},
                "captures": list(ids.values()),
                "reference": self._references.get(body.reference or ""),
                "sensitivity": body.sensitivity,
                "scheduler": self._scheduler,
                "started_in": str(self._started_in),
                "options": body.model_dump(include=set(Options.model_fields)),
                "figures": str(self._figures_file(comparison.id)),
                "output": str(self._records_file(comparison.id)),
            }
            running = self._tasks[comparison.id] = asyncio.create_task(self._run(comparison, task, leases.pop_all()))
            running.add_done_callback(lambda _: self._tasks.pop(comparison.id, None))
        await self._database.disk.catch_up()
        return comparison.id

    async def result(self, comparison_id: str, wait: float) -> Summary | PendingComparison:
        if wait and (task := self._tasks.get(comparison_id)):
            await asyncio.wait([task], timeout=wait)
        comparison = self._find(comparison_id)
        ids = comparison.model_dump(include={"id", "baseline", "target"})
        if comparison_id in self._tasks:
            return PendingComparison(type="progress", progress=comparison.progress, **ids)
        if comparison.summary is None:
            raise UnreadableError(f"Comparison {comparison_id} failed: {comparison.error or _INTERRUPTED}")
        return Summary(**comparison.summary, **ids)

    def listed(self) -> list[ComparisonInfo]:
        """Newest first."""
        return [self._info(each) for each in sorted(self._known.values(), key=lambda each: -each.created)]

    async def records(self, comparison_id: str, status: str | None, offset: int, limit: int) -> RecordPage:
        await self._finished(comparison_id)
        return await asyncio.to_thread(read_page, self._records_file(comparison_id), status, offset, limit)

    async def report(self, comparison_id: str) -> str:
        summary = await self._finished(comparison_id)
        files = self._records_file(comparison_id), self._figures_file(comparison_id)
        return await asyncio.to_thread(read_report, *files, (summary.baseline, summary.target))

    async def delete(self, comparison_id: str) -> None:
        del self._known[self._find(comparison_id).id]
        if task := self._tasks.pop(comparison_id, None):
            task.cancel()
            await asyncio.wait([task])
        self._database.delete("comparisons", comparison_id)
        self._database.disk.later(lambda: self._remove_files(comparison_id))

    async def expire(self, retention_seconds: float | None) -> None:
        await self._workers.stop_idle(_IDLE_SECONDS)
        ended = sorted((each for each in self._known.values() if each.id not in self._tasks), key=lambda c: -c.created)
        for place, comparison in enumerate(ended):
            if place >= _RESULTS_KEPT or time.time() - comparison.created > (retention_seconds or math.inf):
                await self.delete(comparison.id)

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._workers.stop_idle(0)

    def _info(self, comparison: _Comparison) -> ComparisonInfo:
        summary, baseline = comparison.summary or {}, comparison.baseline
        status = "running" if comparison.id in self._tasks else summary.get("verdict", "failed")
        return ComparisonInfo(
            **comparison.model_dump(include={"id", "baseline", "target", "created", "options"}),
            kind="scan" if not baseline else "replay" if "reference" in comparison.options else "compare",
            status=status,
            progress=comparison.progress if status in ("running", "failed") else 1.0,
            cause=summary.get("cause"),
            scope=summary.get("scope"),
            error=(comparison.error or _INTERRUPTED) if status == "failed" else None,
        )

    def _started_by(self, retry: Retry | None) -> str | None:
        for earlier in self._known.values():
            if retry and earlier.retry and earlier.retry.key == retry.key and retry.repeats(earlier.retry.digest):
                return earlier.id
        return None

    def _check_inputs(self, named: dict[str, str], folders: dict[str, Path]) -> None:
        root = self._catalog.root
        check_inputs(
            **{key: ComparisonInput.of(folders[key], by_job="/" not in name, root=root) for key, name in named.items()}
        )

    async def _finished(self, comparison_id: str) -> Summary:
        if isinstance(result := await self.result(comparison_id, 0), PendingComparison):
            raise ConflictError(
                f"Comparison {comparison_id} is still running. Wait with GET /compare/{comparison_id}?wait=60."
            )
        return result

    def _find(self, comparison_id: str) -> _Comparison:
        if comparison_id not in self._known:
            raise NotFoundError(
                f"There is no comparison {shortened(comparison_id)}. GET /compare lists those that are kept."
            )
        return self._known[comparison_id]

    def _clear_leftovers(self) -> None:
        """Removes the files of comparisons that were interrupted, or that only a lost database listed."""
        for file in self._folder.glob("*.jsonl"):
            if (known := self._known.get(file.stem)) is None or not (known.summary or known.id in self._tasks):
                self._remove_files(file.stem)
        for folder in self._folder.glob("*.scratch"):
            if folder.stem not in self._tasks:
                shutil.rmtree(folder, ignore_errors=True)

    def _records_file(self, comparison_id: str) -> Path:
        return self._folder / f"{comparison_id}.jsonl"

    def _figures_file(self, comparison_id: str) -> Path:
        return self._folder / f"{comparison_id}.figures"

    def _remove_files(self, comparison_id: str) -> None:
        for file in (self._figures_file(comparison_id), self._records_file(comparison_id)):
            file.unlink(missing_ok=True)

    async def _run(self, comparison: _Comparison, task: dict[str, Any], leases: contextlib.ExitStack) -> None:
        scratch = self._folder / f"{comparison.id}.scratch"  # We remove it, since a killed worker could not.
        try:
            await asyncio.to_thread(make_folder, self._folder, parents=True, exist_ok=True)
            await asyncio.gather(*map(self._until_written, task["captures"]))
            async with self._slots:
                await asyncio.to_thread(make_folder, scratch, exist_ok=True)
                await self._work(comparison, {**task, "scratch": str(scratch)})
        except (OSError, ValueError) as error:
            comparison.error = f"its worker could not run ({error})."
        finally:
            leases.close()
            self._database.disk.later(lambda: shutil.rmtree(scratch, ignore_errors=True))
        # It counts as running until it is saved, so that a result which someone has seen outlives the controller.
        self._database.save("comparisons", comparison.id, comparison)
        await self._database.disk.catch_up()

    async def _work(self, comparison: _Comparison, task: dict[str, Any]) -> None:
        async with self._workers.lend() as worker:
            worker.send(task)
            while (update := await worker.receive()) and "exit_code" not in update:
                for key, value in update.items():
                    setattr(comparison, key, value)
        if comparison.summary is None and comparison.error is None:
            code = update["exit_code"] if update else worker.exit_code
            comparison.error = f"its worker exited with code {code}. If memory ran out, narrow it with a filter."
