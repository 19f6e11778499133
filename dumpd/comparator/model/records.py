"""The records of a report. They keep SGLang's names where it has them, and docs/report.md describes each field."""

from typing import Any, Literal

from msgspec import Struct

Status = Literal["passed", "failed", "skipped", "errored"]
Verdict = Literal["match", "diverged", "incomplete"]
CauseKind = Literal[
    "different_inputs", "different_weights", "missing_reduction", "doubled_reduction", "replicas_disagree",
    "non_finite", "permuted_shards", "permuted_tokens", "shifted_positions", "constant_scale", "constant_offset",
    "lost_precision", "changed_routing", "different_values",
]  # fmt: skip


class Config(Struct, tag="config"):
    config: dict[str, Any]
    """The two paths and the options."""


class RankInfo(Struct, tag="rank_info"):
    label: str
    rows: list[dict[str, Any]]


class InputRow(Struct, omit_defaults=True):
    step: int
    rank: int
    num_tokens: int
    input_ids: list[int]
    positions: list[int]
    decoded_text: str | None = None


class InputIds(Struct, tag="input_ids"):
    label: str
    rows: list[InputRow]


class Location(Struct, gc=False):
    step: int
    replica: str
    """The target's."""
    call: int = 0
    tags: dict[str, Any] = {}
    baseline_steps: list[int] = []


class Diff(Struct, gc=False):
    passed: bool
    rel_diff: float
    rel_l2: float
    cosine: float
    median_token_l2: float
    worst_token_l2: float
    max_abs_diff: float
    mean_abs_diff: float
    max_diff_coord: tuple[int, ...]
    baseline_at_max: float
    target_at_max: float
    mismatches: int
    """Elements that must be equal and are not: integers, bools, and those that are NaN or Inf on either side."""
    tolerance: float | None
    """The limit on `median_token_l2`. None where values must be exact, or where a predicate decides."""
    predicate: str | None
    per_token_l2: list[float] | None = None


class Stats(Struct, gc=False):
    """Of the finite elements."""

    mean: float
    abs_mean: float
    std: float
    min: float
    max: float


class Held(Struct, gc=False):
    """How one side held a tensor."""

    shape: tuple[int, ...]
    dtype: str
    ranks: list[int]
    layout: str
    layout_from: str
    nan: int = 0
    inf: int = 0
    stats: Stats | None = None


class ReplicatedCheck(Struct):
    side: str
    ranks: list[int]
    passed: bool


class Comparison(Struct, kw_only=True):
    name: str
    status: Status
    location: Location
    reason: str | None = None
    """Why it did not pass, where the figures do not say."""
    errors: list[str] = []
    allowed: bool = False
    """It did not pass, and the user has said that it need not."""


class TensorComparison(Comparison, tag="comparison_tensor", kw_only=True):
    baseline: Held
    target: Held
    diff: Diff | None
    """None where the shapes do not fit."""
    replicated_checks: list[ReplicatedCheck] = []


class ValueComparison(Comparison, tag="comparison_non_tensor", kw_only=True):
    baseline_value: Any
    target_value: Any
    values_equal: bool


class Estimate(Struct):
    rel_l2: float
    """About the relative L2 error, as far as the statistics show it."""
    tolerance: float | None
    checks_order: bool
    """False where fingerprints could not be compared."""


class StatisticsComparison(Comparison, tag="comparison_statistics", kw_only=True):
    baseline: Held
    target: Held
    estimate: Estimate


class NotFinite(Comparison, tag="not_finite", kw_only=True):
    """A scan's record of one rank's tensor."""

    status: Status = "failed"
    nan: int
    inf: int


class Skip(Comparison, tag="comparison_skip", kw_only=True):
    status: Status = "skipped"


class Error(Comparison, tag="comparison_error", kw_only=True):
    status: Status = "errored"


class Cause(Struct):
    """Where the runs first differ, and how."""

    module: str | None
    name: str
    kind: CauseKind
    step: int
    replica: str
    ranks: list[int]
    tokens: list[int]
    """Positions, each in the sequence that `sequences` has at the same index."""
    sequences: list[int]
    evidence: str
    downstream: int = 0
    """How many more tensors fail that this accounts for."""
    tags: dict[str, Any] = {}
    """Those that tell its tensor from others of that name."""


class DetectionLimit(Struct):
    """Relative L2 errors. A module that adds more than this would have been noticed."""

    typical: float
    """In most tokens, at the median module."""
    worst: float
    """The same at the module with the widest tolerance."""
    one_token: float


class NearTie(Struct):
    name: str
    step: int
    tokens: list[int]
    sequences: list[int]


class Parting(Struct):
    step: int
    sequence: int
    position: int
    baseline_id: int
    target_id: int


class Coverage(Struct):
    aligner: str
    baseline_compared: int
    baseline_total: int
    target_compared: int
    target_total: int
    padding: int
    partings: list[Parting]


class Unstable(Struct):
    module: str
    name: str
    error: float
    """In the median token, from rounding-sized noise alone."""
    amplification: float


class Scope(Struct):
    """What a verdict is about."""

    filters: dict[str, str]
    """Of the `baseline`, the `target` and the `comparison`, for those that have one."""
    steps: list[int]
    """The first and the last of the target's that were compared."""
    ranks: dict[str, list[int]]
    """For each side, those that were captured."""
    sizes: dict[str, int]
    """For each side, how many ranks it ran on."""
    tokens_checked: float | None
    """The share of the target's tokens that were paired, and that no tie excused. None where no tokens are known."""
    left_out: list[str]
    """What the results were not checked for, of the few things that may be."""


class Bitwise(Struct):
    """How many of the compared tensors have equal bits."""

    equal: int
    total: int


class Summary(Struct, tag="summary"):
    verdict: Verdict
    total: int
    passed: int
    failed: int
    skipped: int
    errored: int
    cause: Cause | None
    other_causes: list[Cause]
    detection_limit: DetectionLimit | None
    near_ties: list[NearTie]
    tokens: Coverage | None
    problems: list[str]
    """What was missing, dropped, unreadable or not aligned."""
    notes: list[str]
    """What the verdict does not rest on but a reader should know: its tolerance, and NaN on both sides."""
    setup_differences: list[str]
    unstable: list[Unstable] = []
    scope: Scope | None = None
    bitwise: Bitwise | None = None


Record = Config | RankInfo | InputIds | Comparison | Summary
