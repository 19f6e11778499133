"""The commands that steer a running controller."""

import json
from typing import Annotated, Any

import typer

from dumpd.cli.flags import Job, Json, Url, flag, size_from
from dumpd.cli.output import print_table
from dumpd.core.errors import DumpdError, InvalidValueError
from dumpd.core.wording import printable
from dumpd.protocol.names import HOW_TO_ATTACH, no_such_job
from dumpd.protocol.settings import Settings
from dumpd_client import ConflictError, DumpClient, InvalidRequestError, JobState, NotFoundError, State

Capture = Annotated[str, typer.Argument(help="job/name, or a job for its newest capture.")]
Filter = Annotated[str | None, flag('Which tensors to keep, such as "layer_id < 2". "" keeps all.', "EXPR")]
Name = Annotated[str | None, flag("The capture's name. Default: c1, c2 and so on.", "NAME", "--name")]
Ranks = Annotated[str | None, flag('The ranks that capture, such as 0,1, or "all".', "LIST")]
Params = Annotated[
    bool | None,
    typer.Option("--params/--no-params", help="Also keep weights, buffers, gradients and optimizer state."),
]
Mode = Annotated[str | None, flag('"tensors", or "stats" to keep only their statistics.', "MODE", "--mode")]
Grads = Annotated[bool | None, typer.Option("--grads/--no-grads", help="Also keep the activations' gradients.")]
Fingerprints = Annotated[
    bool | None, typer.Option("--fingerprints/--no-fingerprints", help="Keep a small fingerprint of each weight.")
]
Ops = Annotated[bool | None, typer.Option("--ops/--no-ops", help="Also keep each operator in the selected modules.")]
Trigger = Annotated[
    str | None,
    flag('Save only the last steps, once this holds: nan, inf, norm, ..., or JSON. "" turns it off.', "WHEN"),
]
RequestId = Annotated[str | None, flag('Keep only this request\'s rows and steps. "" keeps all.', "ID")]
Eager = Annotated[
    bool | None, typer.Option("--eager/--no-eager", help="Run a compiled model's captured steps eagerly.")
]
MaxBytes = Annotated[str | None, flag("Stop when a rank has stored this much, such as 2GiB.", "SIZE")]
MaxSeconds = Annotated[float | None, flag("Stop after this long.", "SECONDS")]


def status(job: Job = None, url: Url = None, as_json: Json = False) -> None:
    """Show each job, its settings and its ranks."""
    with DumpClient(url) as client:
        state = client.state()
    if job is not None and job not in (names := [each.job for each in state.jobs]):
        raise no_such_job(job, names)
    _show(state, job, as_json, with_ranks=True)


def enable(
    job: Job = None,
    filter: Filter = None,
    name: Name = None,
    steps: Annotated[int | None, flag("Stop after this many steps.", "N")] = None,
    ranks: Ranks = None,
    mode: Mode = None,
    grads: Grads = None,
    params: Params = None,
    fingerprints: Fingerprints = None,
    ops: Ops = None,
    trigger: Trigger = None,
    request_id: RequestId = None,
    eager: Eager = None,
    max_bytes: MaxBytes = None,
    max_seconds: MaxSeconds = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Start capturing. A setting left out keeps its value."""
    settings = _given(locals())
    with DumpClient(url) as client:
        _show(client.enable(job=job, **settings), job, as_json)


def step(
    steps: Annotated[int | None, typer.Argument(metavar="COUNT", help="How many steps. Default: 1.")] = None,
    count: Annotated[int, flag("The same as COUNT.", "N")] = 1,
    job: Job = None,
    filter: Filter = None,
    name: Name = None,
    ranks: Ranks = None,
    mode: Mode = None,
    grads: Grads = None,
    params: Params = None,
    fingerprints: Fingerprints = None,
    ops: Ops = None,
    trigger: Trigger = None,
    request_id: RequestId = None,
    eager: Eager = None,
    max_bytes: MaxBytes = None,
    max_seconds: MaxSeconds = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Capture the next steps, then stop. Its settings hold for this capture alone."""
    settings = _given({**locals(), "steps": None})
    with DumpClient(url) as client:
        _show(client.step(count if steps is None else steps, job=job, **settings), job, as_json)


def disable(job: Job = None, url: Url = None, as_json: Json = False) -> None:
    """Stop capturing, and keep the settings."""
    with DumpClient(url) as client:
        _show(client.disable(job=job), job, as_json)


def reset(job: Job = None, url: Url = None, as_json: Json = False) -> None:
    """Stop capturing and restore the default settings. It deletes nothing."""
    with DumpClient(url) as client:
        _show(client.reset(job=job), job, as_json)


def pin(capture: Capture, url: Url = None) -> None:
    """Keep a capture from the quota, the retention time and deletion."""
    with DumpClient(url) as client:
        print(printable(f"{client.pin(capture).id} is pinned."))


def unpin(capture: Capture, url: Url = None) -> None:
    """Let a pinned capture be deleted again."""
    with DumpClient(url) as client:
        print(printable(f"{client.unpin(capture).id} is not pinned."))


def rm(
    captures: Annotated[list[str], typer.Argument(metavar="JOB/NAME...", help="Each capture's full id.")],
    url: Url = None,
) -> None:
    """Delete captures. One that is pinned, recording or being read stays, and the others are still deleted."""
    refusals = []
    with DumpClient(url) as client:
        for capture in dict.fromkeys(captures):
            try:
                client.delete_capture(capture)
                print(printable(f"Deleted {capture}."))
            except (InvalidRequestError, NotFoundError, ConflictError) as refusal:
                refusals.append(printable(str(refusal)))
    if refusals:
        raise DumpdError("\n".join(refusals))


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    """The capture settings among a command's flags."""
    given = {key: value for key, value in flags.items() if key in Settings.model_fields and value is not None}
    given |= {key: None for key in ("request_id", "trigger") if given.get(key) == ""}
    if "max_bytes" in given:
        given["max_bytes"] = size_from(given["max_bytes"], "--max-bytes")
    if (given.get("trigger") or "").lstrip().startswith("{"):
        try:
            given["trigger"] = json.loads(given["trigger"])
        except ValueError as error:
            example = '{"when": "nan", "keep": 8}'
            raise InvalidValueError(f"--trigger is not valid JSON: {error}. Give nan, or '{example}'.") from None
    if (ranks := given.get("ranks")) is not None:
        try:
            given["ranks"] = None if ranks == "all" else [int(rank) for rank in ranks.replace(",", " ").split()]
        except ValueError:
            raise InvalidValueError(f'--ranks cannot be {ranks!r}. Give numbers such as 0,1, or "all".') from None
    return given


def _show(state: State, job: str | None, as_json: bool, *, with_ranks: bool = False) -> None:
    state.jobs = [each for each in state.jobs if job in (None, each.job)]
    if as_json:
        print(state.model_dump_json())
        return
    if not state.jobs:
        print(f"No job has attached. {HOW_TO_ATTACH}.")
    for warning in state.warnings:
        print(f"warning: {printable(warning)}")
    for each in state.jobs:
        print(printable(_headline(each)))
        for warning in each.warnings:
            print(f"  warning: {printable(warning)}")
        if with_ranks and each.ranks:
            rows = (
                (r.replica, r.rank, "yes" if r.alive else "no", r.step, r.host, _axes(r.parallel)) for r in each.ranks
            )
            print_table(("replica", "rank", "alive", "step", "host", "parallel"), rows, indent="  ")


def _headline(job: JobState) -> str:
    doing = (
        f"capturing {job.capture}" if job.enabled else f"idle, last capture {job.capture}" if job.capture else "idle"
    )
    usual = Settings().model_dump() | {"enable": job.enabled}
    settings = (f"{key}={value!r}" for key, value in job.settings.items() if value != usual.get(key))
    alive = f"{sum(rank.alive for rank in job.ranks)} of {len(job.ranks)} ranks alive" if job.ranks else "no ranks"
    return "; ".join([f"{job.job}: {doing}", alive, *settings])


def _axes(parallel: dict[str, tuple[int, int]]) -> str:
    return " ".join(f"{axis}={index}/{size}" for axis, (index, size) in parallel.items()) or "-"
