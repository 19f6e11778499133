"""The records of a report. They keep SGLang's names where it has them, and docs/reference.md describes each field."""

from typing import Any, Literal

from msgspec import Struct

Status = Literal["passed", "failed", "skipped", "errored"]
Verdict = Literal["match", "diverged", "incomplete"]
CauseKind = Literal[
    "different_inputs", "different_weights", "different_layers", "missing_reduction", "doubled_reduction",
    "replicas_disagree", "non_finite", "permuted_shards", "permuted_tokens", "shifted_positions", "constant_scale",
    "constant_offset", "lost_precision", "changed_routing", "different_values",
]  # fmt: skip


class Config(Struct, tag="config"):
    """The first record of a report. It says what was compared, and how."""

    config: dict[str, Any]
    """The two paths and the options."""


class RankInfo(Struct, tag="rank_info"):
    """One side's ranks, each with its place along every parallel axis."""

    label: str
    rows: list[dict[str, Any]]


class InputRow(Struct, omit_defaults=True):
    """The tokens that one batch ran in one step."""

    step: int
    rank: int
    num_tokens: int
    input_ids: list[int]
    positions: list[int]
    decoded_text: str | None = None


class InputIds(Struct, tag="input_ids"):
    """All the tokens that one side ran."""

    label: str
    rows: list[InputRow]


class Location(Struct, gc=False):
    """Where in the runs a compared value lies."""

    step: int
    replica: str
    """The name of the target's replica."""
    call: int = 0
    tags: dict[str, Any] = {}
    baseline_steps: list[int] = []
    last_step: int | None = None
    """Set where the steps from `step` to this one were compared at once."""


class Failure(Struct, gc=False):
    """Why a tensor failed."""

    words: str
    error: float | None = None
    limit: float | None = None
    """These two are set where it failed by the size of a relative L2 error: of the whole, or in some tokens."""


class Diff(Struct, gc=False):
    """How far apart two tensors are."""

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
    failure: Failure | None = None


class Stats(Struct, gc=False):
    """The statistics of a tensor's finite elements."""

    mean: float
    abs_mean: float
    std: float
    min: float
    max: float


class TensorInfo(Struct, gc=False):
    """How one side held a tensor: its shape, its ranks, its layout and its statistics."""

    shape: tuple[int, ...]
    dtype: str
    ranks: list[int]
    layout: str
    layout_from: str
    nan: int = 0
    inf: int = 0
    stats: Stats | None = None


class ReplicatedCheck(Struct):
    """Whether the copies of a tensor that one side's ranks hold agree with each other."""

    side: str
    ranks: list[int]
    passed: bool


class Comparison(Struct, kw_only=True):
    """The fields that the record of every compared tensor or value has."""

    name: str
    status: Status
    location: Location
    reason: str | None = None
    """Why it did not pass, where the figures do not say."""
    errors: list[str] = []
    allowed: bool = False
    """It did not pass, and the user has said that it need not."""
    covered_by: list[str] = []
    """For one that is undecided: the names of the results that it feeds, and that stand in for it."""
    paired_with: str | None = None
    """For one that was paired by value: its name in the other run."""


class TensorComparison(Comparison, tag="comparison_tensor", kw_only=True):
    """The record of a tensor that both runs stored."""

    baseline: TensorInfo
    target: TensorInfo
    diff: Diff | None
    """None where the shapes do not fit."""
    replicated_checks: list[ReplicatedCheck] = []


class ValueComparison(Comparison, tag="comparison_non_tensor", kw_only=True):
    """The record of a plain value, such as a number or a string."""

    baseline_value: Any
    target_value: Any
    values_equal: bool


class Estimate(Struct):
    """How far apart two tensors must be, to have the statistics that they have."""

    rel_l2: float
    """About the relative L2 error, as far as the statistics show it."""
    tolerance: float | None
    checks_order: bool
    """False where fingerprints could not be compared."""


class StatisticsComparison(Comparison, tag="comparison_statistics", kw_only=True):
    """The record of a tensor of which a run kept only statistics, or of a weight's fingerprint."""

    baseline: TensorInfo
    target: TensorInfo
    estimate: Estimate


class NotFinite(Comparison, tag="not_finite", kw_only=True):
    """A scan's record of a tensor that holds NaN or Inf on one rank."""

    status: Status = "failed"
    nan: int
    inf: int


class Skip(Comparison, tag="comparison_skip", kw_only=True):
    """The record of a value that could not be compared."""

    status: Status = "skipped"


class Error(Comparison, tag="comparison_error", kw_only=True):
    """The record of a value or a file that could not be read or judged."""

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


class DetectionLimit(Struct):
    """The relative L2 errors above which a module's own error would have been noticed."""

    typical: float
    """In most tokens, at the median module."""
    worst: float
    """The same at the module with the widest tolerance."""
    one_token: float


class NearTie(Struct):
    """Tokens whose top-k choice flipped between two scores that were within rounding of each other."""

    name: str
    step: int
    tokens: list[int]
    sequences: list[int]


class Parting(Struct):
    """The position at which a sequence goes on with different tokens in the two runs."""

    step: int
    sequence: int
    position: int
    baseline_id: int
    target_id: int


class Coverage(Struct):
    """How many of each side's tokens were compared, and how they were paired."""

    aligner: str
    baseline_compared: int
    baseline_total: int
    target_compared: int
    target_total: int
    padding: int
    partings: list[Parting]


class Unstable(Struct):
    """A module that turns rounding-sized noise into a much larger error. A replay finds these."""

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
    """The kinds of value that were exempt from checking, such as padding."""


class Bitwise(Struct):
    """How many of the compared tensors have equal bits."""

    equal: int
    total: int


Unseen = Literal["children", "cache"] | None


class Inexact(Struct):
    """The modules of one class that turn equal inputs into other bits. An exact comparison finds these."""

    module_class: str
    modules: list[str]
    unseen: Unseen = None
    """What of theirs was not compared, and may make the other bits in their place."""


class TokenOutput(Struct, gc=False):
    """How far apart the logits at one position are. A figure that is not finite is None once read from JSON."""

    step: int
    sequence: int
    position: int | None
    next_id: int | None
    """The token that came next, if either run has it. The two log-prob figures are of that token."""
    baseline_logprob: float | None
    logprob_diff: float | None
    """The target's less the baseline's."""
    kl: float | None
    top1_changed: bool
    next_text: str | None = None


class Outputs(Struct):
    """How far apart the two runs' distributions over the next token are."""

    name: str
    """Of the tensor that was taken for the logits."""
    tokens: int
    next_tokens: int
    """How many of those have a known next token. The log-probs are over these."""
    logprob_max_abs: float | None
    logprob_mean_abs: float | None
    kl_mean: float | None
    kl_max: float | None
    top1_changed: int
    worst: list[TokenOutput]


class Effect(Struct):
    """How far one module's own error moves the model's result. A replay estimates it."""

    module: str
    share: float
    kl: float | None
    """The mean KL that this error would cause alone. None where the result is no logits."""


class Pairs(Struct):
    """How the tensors of two implementations were paired."""

    found: int
    total: int
    """How many tensors the target has in one step. For saved arrays and a replay, both figures are the baseline's."""
    rules: list[dict[str, Any]]
    """As the option `pairs` takes them."""
    examples: list[str]
    """A few of them in words, those first that do more than rename."""


class Summary(Struct, tag="summary"):
    """The last record of a report: the verdict, its cause, and what it rests on."""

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
    outputs: Outputs | None = None
    inexact: list[Inexact] = []
    effects: list[Effect] | None = None
    pairs: Pairs | None = None
    detection_note: str | None = None
    """The one of `notes` that states `detection_limit`."""
    has_open_sums: bool = False
    """Whether some ranks' parts agree only as a sum, and nothing that was captured shows that the model sums them."""


Record = Config | RankInfo | InputIds | Comparison | Summary
