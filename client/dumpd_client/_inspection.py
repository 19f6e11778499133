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
    world_rank: int | None = None
    groups: list[ProcessGroup] = []


class JobCollectives(_Answer):
    job: str
    ranks: list[RankCollectives]
    warnings: list[str]


class Collectives(_Answer):
    jobs: list[JobCollectives]


class Frame(_Answer):
    file: str
    line: int
    function: str


class ThreadStack(_Answer):
    name: str
    frames: list[Frame]
    """The innermost is last, as in a traceback."""


class RankStacks(_RankAnswer):
    threads: list[ThreadStack] = []


class JobStacks(_Answer):
    job: str
    ranks: list[RankStacks]
    warnings: list[str]


class Stacks(_Answer):
    jobs: list[JobStacks]


class Finding(_Answer):
    verdict: Verdict
    replica: str | None
    ranks: list[int]
    """Those to blame, in that replica."""
    evidence: str


class JobDiagnosis(Finding):
    job: str
    findings: list[Finding]
    """All that was found, in every replica, the gravest first. The job's verdict is that of the first."""
    notes: list[str]


class Diagnosis(_Answer):
    jobs: list[JobDiagnosis]


class MatchedModule(_Answer):
    path: str
    """Empty for the root."""
    module_class: str
    layer_id: int | None
    ranks: list[int]
    """Those on which it matches."""


class JobPreview(_Answer):
    job: str
    total: int
    """How many modules match."""
    out_of: int
    offset: int
    modules: list[MatchedModule]
    warnings: list[str]


class Preview(_Answer):
    jobs: list[JobPreview]
