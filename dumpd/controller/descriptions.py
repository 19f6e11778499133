"""Describes a capture and its tensors, for the HTTP API and for `dumpd ls` and `dumpd show`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dumpd.controller.catalog import PIN_FILE, refuse_symlinks
from dumpd.errors import UnreadableError
from dumpd.protocol.filters import Filter
from dumpd.store.capture import Capture
from dumpd.store.folders import created
from dumpd.store.rank_reader import Stored
from dumpd_client import CaptureInfo, TensorInfo, TensorPage


def describe_capture(
    folder: Path, capture_id: str, *, is_recording: bool = False, follows_symlinks: bool = True
) -> CaptureInfo:
    marks: dict[str, Any] = {"id": capture_id, "created": created(folder), "pinned": (folder / PIN_FILE).exists()}
    try:
        if not follows_symlinks:
            refuse_symlinks(folder)
        capture = Capture(folder)
    except UnreadableError as error:
        return CaptureInfo(status="incomplete", problems=[str(error)], **marks)
    segments = [segment for replica in capture.replicas for _, segment in replica.segments()]
    settings = capture.replicas[0].ranks[0].manifest.settings if capture.replicas else {}
    return CaptureInfo(
        status="recording" if is_recording else capture.status,
        steps=capture.steps,
        tensors=sum(segment.tensors for segment in segments),
        bytes=sum(segment.bytes for segment in segments),
        dropped=sum(sum(segment.dropped.values()) for segment in segments),
        problems=[] if is_recording else capture.problems,
        filter=str(settings.get("filter") or ""),
        **marks,
    )


def list_tensors(folder: Path, filter_text: str, offset: int, limit: int) -> TensorPage:
    wanted = Filter(filter_text)
    page: list[TensorInfo] = []
    total = 0
    for replica in Capture(folder).replicas:
        for step, rank in ((step, rank) for step in replica.step_numbers for rank in replica.ranks):
            count = sum(segment.tensors for segment in rank.segments.get(step, ()))
            # Without a filter the journal's counts suffice, and only the page's own files are opened.
            if filter_text or offset - count < total < offset + limit:
                found = list(_matching(rank.read_step(step)[0], wanted))
                page += map(_describe_tensor, found[max(0, offset - total) : max(0, offset + limit - total)])
                count = len(found) if filter_text else count
            total += count
    return TensorPage(total=total, offset=offset, tensors=page)


def _matching(stored: list[Stored], wanted: Filter) -> Iterator[Stored]:
    for item in stored:
        if (
            item.entry.is_tensor
            and not item.entry.dropped
            and wanted.evaluate(item.entry.filter_tags(item.step, item.rank))
        ):
            yield item


def _describe_tensor(stored: Stored) -> TensorInfo:
    entry = stored.entry
    own = {"module": entry.module, "module_class": entry.module_class, "kind": entry.kind, "layer_id": entry.layer_id}
    info = TensorInfo(
        name=entry.name,
        step=stored.step,
        replica=stored.replica,
        rank=stored.rank,
        call=entry.call,
        tags={**(entry.tags or {}), **own, "parent": entry.parent, "order": entry.order},
        shape=list(entry.shape),
        dtype=entry.dtype or "",
    )
    try:
        array = stored.array()
    except UnreadableError as error:
        info.error = str(error)
        return info
    with np.errstate(all="ignore"):
        values = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64).reshape(-1)
        info.nan, info.inf = int(np.isnan(values).sum()), int(np.isinf(values).sum())
        finite = values[np.isfinite(values)] if info.nan or info.inf else values
        if finite.size:
            figures = (float(figure) for figure in (finite.min(), finite.max(), finite.mean(), finite.std()))
            info.min, info.max, info.mean, info.std = (figure if np.isfinite(figure) else None for figure in figures)
    return info
