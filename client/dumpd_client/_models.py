"""The controller's answers. It builds them from these same classes, so the two cannot drift apart."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class _Answer(BaseModel):
    # Fields that a newer controller adds are kept.
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)


class RankState(_Answer):
    """One rank, as of its latest heartbeat."""

    replica: str
    rank: int
    alive: bool
    step: int
    """Steps begun since it attached."""
    host: str
    parallel: dict[str, tuple[int, int]]
    silent_seconds: int | None = None
    """How long ago it was last heard, if it is not alive."""


class JobState(_Answer):
    """One job, with its capture settings and its ranks."""

    job: str
    enabled: bool
    settings: dict[str, Any]
    capture: str | None
    """The id of the running capture, or else of the last one since a reset."""
    warnings: list[str]
    ranks: list[RankState]


class State(_Answer):
    """Every job that the controller knows. /state and each command answer with it."""

    jobs: list[JobState]
    warnings: list[str] = []
    """Warnings that belong to no job: agents that were turned away, a folder with no room, or a failing database."""
    agent_address: str = ""
    """The agents' DUMPD_CONTROLLER. It says THIS_HOST where the controller listens on every address."""
    references: list[str] = []
    """The models that a capture may be replayed on."""


class CaptureInfo(_Answer):
    """One capture: its size, how it ended, and all that it lacks."""

    id: str
    status: Literal["recording", "complete", "incomplete"]
    steps: int = 0
    steps_asked: int | None = None
    """None for a capture that was to run until it was stopped."""
    stop_reason: str | None = None
    """`steps`, `closed`, `triggered`, `replaced`, `disabled`, `max_bytes`, `max_seconds`, `detached` or `failed`."""
    ending: str = ""
    """How it ended, in words. Empty until it has."""
    fired: str = ""
    """Where and why its trigger fired, in words. Empty if it did not."""
    tensors: int = 0
    bytes: int = 0
    dropped: int = 0
    problems: list[str] = []
    created: float = 0.0
    """Seconds since the epoch."""
    filter: str = ""
    settings: dict[str, Any] = {}
    """The settings that it was recorded with."""
    no_fingerprints: str | None = None
    """Why a rank kept no fingerprints of its weights, where they were asked for."""
    fused: int = 0
    """How many of the selected modules a compiler has fused, so that their own values are absent."""
    overflowed: bool = False
    """Whether `max_bytes` or a rank's queue had no room for something."""
    ran_nothing: bool = False
    """Whether its only problem is that none of the selected modules ran."""
    wants_eager: bool = False
    """Whether `eager` might show what compiled code or a graph has hidden."""
    pinned: bool = False
    outdated: bool = False
    """Its job has missed a command to capture since, so a comparison must name it in full."""
    successors: list[str] = []
    """Jobs that took this job's place. If one of them is the target, this job's name alone still means this capture."""
    folder_id: str = ""
    """Identifies the capture's folder under every path and URL. A copy has another."""


class CaptureList(_Answer):
    """Captures, oldest first unless the request said otherwise."""

    captures: list[CaptureInfo]
    total: int = 0
    """How many there are on all pages."""


class TensorInfo(_Answer):
    """One stored tensor: its place in the capture, its shape and its statistics."""

    name: str
    step: int
    replica: str
    rank: int
    call: int
    tags: dict[str, Any]
    shape: list[int]
    dtype: str
    min: float | None = None
    """This and the next four are of the finite elements. A complex number counts as its two parts."""
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    norm: float | None = None
    zeros: float | None = None
    """Their share of all elements. This and the counts are None where there is an `error`."""
    nan: int | None = None
    inf: int | None = None
    negative_inf: int | None = None
    """Those among `inf` that are -inf, as masks are."""
    error: str | None = None
    """Why its values could not be read."""


class TensorPage(_Answer):
    """A page of a capture's tensors."""

    total: int
    offset: int
    tensors: list[TensorInfo]
    steps_left_out: int = 0
    """How many steps `max_steps` passed over."""


class Cause(_Answer):
    """A place where the target departs from the baseline, with the evidence."""

    module: str | None
    """Empty for the root, and None for a value dumped outside any module."""
    name: str
    kind: str
    step: int
    replica: str
    ranks: list[int]
    tokens: list[int]
    """Positions, each in the sequence that `sequences` has at the same index."""
    sequences: list[int]
    evidence: str
    downstream: int
    """How many more tensors fail that this accounts for."""
    tags: dict[str, Any] = {}
    """The tags that tell its tensor from others of that name."""
    source: str | None = None
    """`file:line` of the first operator that differs, where operators were captured."""
    code: str | None = None
    """The text of that line."""
    baseline_name: str | None = None
    """The baseline's own name for the tensor, where the two were paired by value."""
    target_name: str | None = None
    """The target's own name for it, where `name` is transformers' and the target is an engine."""
    target_module: str | None = None
    """The target's module that makes `target_name`."""
    may_start_earlier: bool = False
    """Whether something before it was not compared, or hints at the same fault."""
    only_in: str | None = None
    """`baseline` or `target`, if only that run has the operator at `source`."""
    unlike_input: str | None = None
    """An input of the module that the runs pass in different ways, and that could not be compared."""


class Summary(_Answer):
    """The result of a comparison or a scan: its verdict, its causes and its counts."""

    type: Literal["summary"]
    id: str
    baseline: str
    target: str
    verdict: Literal["match", "diverged", "incomplete"]
    total: int
    passed: int
    failed: int
    skipped: int
    errored: int
    cause: Cause | None
    other_causes: list[Cause]
    detection_limit: dict[str, float | None] | None
    near_ties: list[dict[str, Any]]
    tokens: dict[str, Any] | None
    unstable: list[dict[str, Any]]
    problems: list[str]
    notes: list[str]
    setup_differences: list[str]
    scope: dict[str, Any] | None = None
    """The filters, steps and ranks that the verdict is about, and the share of tokens checked. None for a scan."""
    bitwise: dict[str, int] | None = None
    """How many of the compared tensors have equal bits: `equal` of `total`."""
    outputs: dict[str, Any] | None = None
    """Where both sides have logits: how far apart their log-probs and distributions are."""
    pairs: dict[str, Any] | None = None
    """How two implementations' tensors were paired by value, if they were."""
    inexact: list[dict[str, Any]] = []
    """With `exact`: each `module_class` that turns equal inputs into other bits, with those `modules`."""
    effects: list[dict[str, Any]] | None = None
    """With `effects`: each `module` with its `share` in the change of the result, largest first."""
    detection_note: str | None = None
    """The one of `notes` that states `detection_limit`."""
    has_open_sums: bool = False
    """Whether some ranks' parts agree only as a sum, and nothing that was captured shows that the model sums them."""


class PendingComparison(_Answer):
    """A comparison that is still running."""

    type: Literal["progress"]
    id: str
    baseline: str
    target: str
    progress: float
    """From 0 to 1."""


class ComparisonInfo(_Answer):
    """A comparison, a replay or a scan in the controller's list, whether it is running or has ended."""

    id: str
    kind: Literal["compare", "replay", "scan"]
    baseline: str
    """A capture's id, a replay's reference, or empty for a scan."""
    target: str
    created: float
    """Seconds since the epoch."""
    options: dict[str, Any]
    """Those that were given, and that differ from the defaults."""
    status: Literal["running", "failed", "match", "diverged", "incomplete"]
    progress: float
    """From 0 to 1."""
    cause: Cause | None
    scope: dict[str, Any] | None = None
    """The filters, steps and ranks that its verdict is about, as its summary has them."""
    error: str | None
    """Why it failed."""


class ComparisonPage(_Answer):
    """A page of the controller's comparisons, newest first."""

    total: int
    offset: int
    comparisons: list[ComparisonInfo]


class RecordPage(_Answer):
    """A page of a comparison's records."""

    total: int
    offset: int
    records: list[dict[str, Any]]
