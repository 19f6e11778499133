"""Describes a capture and its tensors, for the HTTP API and for `dumpd ls` and `dumpd show`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dumpd.controller.captures.catalog import PIN_FILE, refuse_symlinks
from dumpd.controller.captures.long_captures import state_if_long, totals_so_far
from dumpd.core import phrases
from dumpd.core.errors import NotFoundError, UnreadableError
from dumpd.protocol.filter_operators import UNKNOWN
from dumpd.protocol.filters import Filter
from dumpd.store.capture import Capture
from dumpd.store.comparison_inputs import folder_id
from dumpd.store.completeness import fused_modules
from dumpd.store.folders import created
from dumpd.store.format.files import rank_folders
from dumpd.store.format.manifests import read_manifest
from dumpd.store.format.non_finite import statistics_of_number
from dumpd.store.format.records import Entry
from dumpd.store.format.statistics import count_of, deviation
from dumpd.store.missed import missed_after
from dumpd.store.readers.interface import Stored
from dumpd_client import CaptureInfo, TensorInfo, TensorPage


def facts_of(folder: Path, is_recording: bool) -> dict[str, Any]:
    """The fields of `CaptureInfo` that come from the capture's own files."""
    if (state := state_if_long(folder)) is None:
        return _read_facts(folder, is_recording)
    return _facts_so_far(folder) if is_recording else _cached_facts(folder, state)


def describe_capture(
    folder: Path,
    capture_id: str,
    *,
    is_recording: bool = False,
    follows_symlinks: bool = True,
    read_facts: Callable[[Path, bool], dict[str, Any]] = facts_of,
) -> CaptureInfo:
    """A capture that cannot be read is described as incomplete, so that it never fails a whole listing."""
    marks: dict[str, Any] = {"id": capture_id, "created": created(folder), "pinned": (folder / PIN_FILE).exists()}
    try:
        if not follows_symlinks:
            refuse_symlinks(folder)
        with contextlib.suppress(OSError):  # It has just been deleted.
            marks["folder_id"] = folder_id(folder)
        if missed := missed_after(folder):
            marks |= {"outdated": True, "successors": missed.successors}
        facts = read_facts(folder, is_recording)
    except (UnreadableError, NotFoundError) as error:
        return CaptureInfo(status="incomplete", problems=[str(error)], **marks)
    return CaptureInfo(**facts, **marks)


def _read_facts(folder: Path, is_recording: bool) -> dict[str, Any]:
    capture = Capture(folder)
    segments = [segment for replica in capture.replicas for _, segment in replica.segments()]
    settings = capture.replicas[0].ranks[0].manifest.settings if capture.replicas else {}
    ranks = [rank for replica in capture.replicas for rank in replica.ranks]
    no_fingerprints = next(filter(None, (rank.end.no_fingerprints for rank in ranks if rank.end)), None)
    return {
        "status": "recording" if is_recording else capture.status,
        "steps": capture.steps,
        "steps_asked": capture.steps_asked,
        **({} if is_recording else {"stop_reason": capture.stop_reason, "ending": capture.ending}),
        "fired": capture.fired.account if capture.fired else "",
        "tensors": sum(segment.tensors for segment in segments),
        "bytes": sum(segment.bytes for segment in segments),
        "dropped": sum(sum(segment.dropped.values()) for segment in segments),
        "problems": [] if is_recording else capture.problems,
        "filter": settings.get("filter") or "",
        "settings": settings,
        "no_fingerprints": no_fingerprints,
        "fused": len(fused_modules(ranks)),
        **({} if is_recording else _kinds_of_problem(capture, no_fingerprints)),
    }


def _kinds_of_problem(capture: Capture, no_fingerprints: str | None) -> dict[str, bool]:
    problems = capture.problems
    texts = " ".join([*problems, no_fingerprints or ""])
    no_room = phrases.RAISE_QUEUE, phrases.REACHED_MAX_BYTES, phrases.NO_ROOM_LEFT
    are_of_silence = (phrases.NOT_NEEDED in each or phrases.MATCHED_NOTHING in each for each in problems)
    return {
        "overflowed": capture.stop_reason == "max_bytes" or any(each in texts for each in no_room),
        "ran_nothing": bool(problems) and all(are_of_silence),
        "wants_eager": phrases.EAGER in texts,
    }


@functools.lru_cache(maxsize=1024)
def _cached_facts(folder: Path, state: object) -> dict[str, Any]:
    return _read_facts(folder, is_recording=False)


def _facts_so_far(folder: Path) -> dict[str, Any]:
    ranks = totals_so_far(folder, created(folder))
    manifest = read_manifest(rank_folders(folder)[0])
    return {
        "status": "recording",
        "steps": max(rank.steps for rank in ranks),
        "steps_asked": manifest.settings.get("steps"),
        **{key: sum(getattr(rank, key) for rank in ranks) for key in ("tensors", "bytes", "dropped")},
        "filter": manifest.settings.get("filter") or "",
        "settings": manifest.settings,
    }


def list_tensors(folder: Path, filter_text: str, offset: int, limit: int, max_steps: int | None = None) -> TensorPage:
    """A page of a capture's tensors. With a filter, dumped numbers such as a loss are listed too."""
    wanted = Filter(filter_text)
    page: list[TensorInfo] = []
    by_name: dict[str, bool | None] = {}
    total = left_out = 0
    for replica in Capture(folder).replicas:
        steps = _spread(replica.step_numbers, max_steps)
        left_out = max(left_out, len(replica.step_numbers) - len(steps))
        for step, rank in ((step, rank) for step in steps for rank in replica.ranks):
            if wanted.evaluate({**dict.fromkeys(wanted.tags, UNKNOWN), "step": step, "rank": rank.rank}) is False:
                continue
            count = sum(segment.tensors for segment in rank.segments.get(step, ()))
            # Without a filter the journal's counts suffice, and only the page's own files are opened.
            if filter_text or offset - count < total < offset + limit:
                found = list(_matching(rank.read_step(step)[0], wanted, by_name, with_numbers=bool(filter_text)))
                page += map(_describe_tensor, found[max(0, offset - total) : max(0, offset + limit - total)])
                count = len(found) if filter_text else count
            total += count
    return TensorPage(total=total, offset=offset, tensors=page, steps_left_out=left_out)


def _spread(steps: Sequence[int], count: int | None) -> Sequence[int]:
    """Picks `count` steps at even distances, the first and the last among them."""
    if count is None or len(steps) <= count:
        return steps
    return [steps[at * (len(steps) - 1) // (count - 1)] for at in range(count)]


def _matching(
    stored: list[Stored], wanted: Filter, by_name: dict[str, bool | None], *, with_numbers: bool
) -> Iterator[Stored]:
    """The entries that the filter selects. `by_name` caches what a name alone decides, which saves most of the work."""
    for item in stored:
        if (name := item.entry.name) not in by_name:
            by_name[name] = wanted.evaluate({**dict.fromkeys(wanted.tags, UNKNOWN), "name": name})
        if by_name[name] is not False and _is_listed(item.entry, with_numbers):
            yield from [item] * bool(by_name[name] or wanted.evaluate(item.entry.filter_tags(item.step, item.rank)))


def _is_listed(entry: Entry, with_numbers: bool) -> bool:
    return not entry.dropped and (entry.is_tensor or (with_numbers and statistics_of_number(entry) is not None))


def _describe_tensor(stored: Stored) -> TensorInfo:
    entry = stored.entry
    own = {"module": entry.module, "module_class": entry.module_class, "kind": entry.kind, "layer_id": entry.layer_id}
    own |= {"recompute": entry.recompute} if entry.recompute else {}
    own |= {"source": entry.op.source, "code": entry.op.code} if entry.op and entry.op.file else {}
    info = TensorInfo(
        name=entry.name,
        step=stored.step,
        replica=stored.replica,
        rank=stored.rank,
        call=entry.call,
        tags={**(entry.tags or {}), **own, "parent": entry.parent, "order": entry.order},
        shape=list(entry.shape),
        dtype=entry.dtype or "number",
    )
    try:
        stats = statistics_of_number(entry) or stored.statistics()
    except UnreadableError as error:
        info.error = str(error)
        return info
    info.min, info.max, info.mean, info.norm, info.zeros = stats.min, stats.max, stats.mean, stats.norm, stats.zeros
    info.nan, info.inf, info.negative_inf = stats.nan, stats.inf, stats.negative_inf
    info.std = deviation(stats, count_of(entry))
    return info
