"""The answers that the controller gathers from the ranks when it is asked."""
# ruff: noqa: RUF012  # pydantic copies a default, and ruff cannot see that these are its models.

from typing import Literal

from dumpd_client._models import _Answer

Verdict = Literal["healthy", "rank_unresponsive", "never_joined", "mismatch", "deadlock", "straggler", "unknown"]


class _RankAnswer(_Answer):
    replica: str
    rank: int
    host: str | None
    """None for a rank that the controller has not heard from."""
    error: str | None = None
    """Why this rank's answer is missing."""


class Collective(_Answer):
    """One collective, send or recv that a rank has issued."""

    seq: int
    """The same on every member. Sends and recvs are counted apart, by each rank for itself."""
    op: str
    peer: int | None
    """The other end of a send or recv."""
    input_sizes: list[list[int]]
    output_sizes: list[list[int]]
    dtype: str | None
    state: Literal["unfinished", "finished", "failed"]
    """gloo does not tell a failure from a success, and gives `finished` for both."""
    issued_at: float
    """Seconds since the epoch, by the rank's clock."""
    duration: float | None
    """Seconds, from NCCL with TORCH_NCCL_ENABLE_TIMING=1."""


class ProcessGroup(_Answer):
    """One process group of a rank, with its collectives."""

    name: str
    description: str
    backend: str
    members: list[int]
    """World ranks. Empty for a group that torch.distributed has not registered."""
    past: list[Collective]
    current: Collective | None
    """The oldest that has not finished."""
    pending: list[Collective]
    """The other unfinished ones."""


class RankCollectives(_RankAnswer):
    """The process groups of one rank."""

    world_rank: int | None = None
    groups: list[ProcessGroup] = []


class JobCollectives(_Answer):
    """The process groups of each rank of one job."""

    job: str
    ranks: list[RankCollectives]
    warnings: list[str]


class Collectives(_Answer):
    """The answer of /collectives."""

    jobs: list[JobCollectives]


class Frame(_Answer):
    """One frame of a Python stack."""

    file: str
    line: int
    function: str


class ThreadStack(_Answer):
    """The Python stack of one thread."""

    name: str
    frames: list[Frame]
    """The innermost is last, as in a traceback."""


class RankStacks(_RankAnswer):
    """The stacks of all threads of one rank."""

    threads: list[ThreadStack] = []


class JobStacks(_Answer):
    """The stacks of each rank of one job."""

    job: str
    ranks: list[RankStacks]
    warnings: list[str]


class Stacks(_Answer):
    """The answer of /stacks."""

    jobs: list[JobStacks]


class Finding(_Answer):
    """One reason why ranks hang or lag, with the ranks to blame."""

    verdict: Verdict
    replica: str | None
    ranks: list[int]
    """Those to blame, in that replica."""
    evidence: str


class JobDiagnosis(Finding):
    """The verdict on one job, with all its findings."""

    job: str
    findings: list[Finding]
    """All that was found, in every replica, the gravest first. The job's verdict is that of the first."""
    notes: list[str]


class Diagnosis(_Answer):
    """The answer of /diagnose."""

    jobs: list[JobDiagnosis]


class MatchedModule(_Answer):
    """A module that a filter matches."""

    path: str
    """Empty for the root."""
    module_class: str
    layer_id: int | None
    ranks: list[int]
    """Those on which it matches."""


class JobPreview(_Answer):
    """A page of the modules that a filter matches in one job."""

    job: str
    total: int
    """How many modules match."""
    out_of: int
    offset: int
    modules: list[MatchedModule]
    warnings: list[str]


class Preview(_Answer):
    """The answer of /preview."""

    jobs: list[JobPreview]


class Sighting(_Answer):
    """A replica that has served a request."""

    job: str
    replica: str


class Sightings(_Answer):
    """The answer of /requests/{id}."""

    replicas: list[Sighting]
    warnings: list[str]
