"""The commands that look at captures, through the controller or straight in a folder."""

import json
import time
from pathlib import Path
from typing import Annotated

import typer

from dumpd.cli.flags import Json, Url, flag
from dumpd.cli.output import print_table, remark
from dumpd.core.environment import read_environment
from dumpd.core.errors import NotFoundError
from dumpd.core.urls import is_url, shown
from dumpd.core.wording import counted, printable, size_in_words
from dumpd_client import CaptureInfo, DumpClient, TensorInfo, TensorPage, UnreachableError

_FIGURES = ("min", "max", "mean", "std", "norm")
_IN_THE_NAME = ("module", "module_class", "kind", "layer_id", "parent", "order")
"""A row leaves these tags out, since the tensor's name already implies them."""


def ls(
    folder: Annotated[Path | None, typer.Argument(help="Read this folder, and ask no controller.")] = None,
    job: Annotated[str | None, flag("Only this job's.", "NAME")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """List captures, oldest first."""
    try:
        captures = _captures_in(folder, job) if folder else DumpClient(url).captures(job=job)
    except UnreachableError:
        if url or not (default := read_environment().dir).is_dir():
            raise
        remark(f"No controller answers, so this is what {default} holds.")
        captures = _captures_in(default, job)
    if as_json:
        print(json.dumps({"captures": [capture.model_dump() for capture in captures]}))
    elif not captures:
        print("There is no capture yet. Make one with `dumpd step`.")
    else:
        rows = (
            (
                c.id,
                c.status + ",pinned" * c.pinned,
                c.steps,
                c.tensors,
                size_in_words(c.bytes),
                c.dropped,
                _when(c.created),
                _how_it_ended(c),
                c.filter,
            )
            for c in captures
        )
        print_table(("capture", "status", "steps", "tensors", "size", "dropped", "created", "ended", "filter"), rows)


def show(
    capture: Annotated[str, typer.Argument(help="A folder, job/name, or a job for its newest capture.")],
    filter: Annotated[str, flag('Which tensors to list, such as "layer_id == 3 and rank == 0".', "EXPR")] = "",
    offset: Annotated[int, flag("Skip this many tensors.", "N", min=0)] = 0,
    limit: Annotated[int, flag("List this many tensors. Default: 20.", "N", min=1, max=10_000)] = 20,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show a capture's tensors, and what it lacks."""
    try:
        if is_url(capture) or (url is None and Path(capture).exists()):
            info, page = _read_folder(capture, filter, offset, limit)
        else:
            with DumpClient(url) as client:
                info = client.get_capture(capture)
                page = client.tensors(info.id, filter=filter, offset=offset, limit=limit)
    except UnreachableError as unreachable:
        if url or is_url(capture):
            raise
        try:
            info, page = _read_folder(capture, filter, offset, limit)
        except NotFoundError as missing:
            raise NotFoundError(f"{missing} {unreachable}") from None
    if as_json:
        print(json.dumps({"capture": info.model_dump(), **page.model_dump()}))
        return
    size = f"{counted(info.steps, 'step')}, {counted(info.tensors, 'tensor')}, {size_in_words(info.bytes)}"
    print(printable(f"{info.id}: {info.status}; {size}" + (f"; filter={info.filter!r}" if info.filter else "")))
    is_as_asked = info.stop_reason in ("steps", "closed", "disabled") and info.steps_asked in (None, info.steps)
    if info.ending and not (is_as_asked and info.steps):
        print(f"  {printable(info.ending)}")
    for problem in dict.fromkeys([*info.problems, *(tensor.error for tensor in page.tensors if tensor.error)]):
        print(f"  problem: {printable(problem)}")
    if page.tensors:
        has_replicas = len({tensor.replica for tensor in page.tensors}) > 1
        header = ("name", "step", "rank", "dtype", "shape", *_FIGURES, "nan", "inf")
        print_table(header, (_tensor_row(tensor, has_replicas) for tensor in page.tensors))
    if len(page.tensors) < page.total or not page.total:
        print(f"{len(page.tensors):,} of {counted(page.total, 'tensor')}. Choose with --filter, --offset and --limit.")


def _captures_in(folder: Path, job: str | None) -> list[CaptureInfo]:
    from dumpd.controller.captures.descriptions import describe_capture
    from dumpd.store.folders import captures_under, is_capture

    if is_capture(folder):
        return [describe_capture(folder, str(folder))]
    if not folder.is_dir():
        raise NotFoundError(f"{folder} is not a folder. Give the one that `dumpd serve --dir` was given.")
    ids = {path: path.relative_to(folder).as_posix() for path in captures_under(folder)}
    return [describe_capture(path, id_) for path, id_ in ids.items() if job in (None, id_.partition("/")[0])]


def _read_folder(reference: str, filter: str, offset: int, limit: int) -> tuple[CaptureInfo, TensorPage]:
    from dumpd.controller.captures.descriptions import describe_capture, list_tensors
    from dumpd.library.references import local_capture

    with local_capture(reference) as folder:
        name = shown(reference) if is_url(reference) else str(folder)
        return describe_capture(folder, name), list_tensors(folder, filter, offset, limit)


def _tensor_row(tensor: TensorInfo, has_replicas: bool) -> tuple[object, ...]:
    marks = [f"replica {tensor.replica}"] * has_replicas + [f"call {tensor.call}"] * bool(tensor.call)
    marks += [f"{tag} {value}" for tag, value in tensor.tags.items() if tag not in _IN_THE_NAME]
    name = f"{tensor.name} ({', '.join(marks)})" if marks else tensor.name
    figures = ("-" if (figure := getattr(tensor, key)) is None else f"{figure:.4g}" for key in _FIGURES)
    counts = ("-" if count is None else count for count in (tensor.nan, tensor.inf))
    shape = "x".join(map(str, tensor.shape)) or "scalar"
    return (name, tensor.step, tensor.rank, tensor.dtype, shape, *figures, *counts)


def _how_it_ended(capture: CaptureInfo) -> str:
    if capture.stop_reason is None:
        return "-"
    if capture.settings.get("trigger"):
        return capture.stop_reason if capture.steps else f"{capture.stop_reason}, never fired"
    is_short = capture.steps < (capture.steps_asked or 0)
    return f"{capture.stop_reason} at {capture.steps} of {capture.steps_asked}" if is_short else capture.stop_reason


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
