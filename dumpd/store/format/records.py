"""The JSON records of a capture. docs/reference.md describes each field."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

FORMAT_VERSION = 1
CAPTURE_MANIFEST_FILE = "capture.json"
MANIFEST_FILE = "manifest.json"
JOURNAL_FILE = "journal.jsonl"
OWN_SUFFIX = ".own"
"""Ends the name of a module's own share in the gradient of an input that others use too."""
PRESUMED_SUFFIXES = {"input": ".operand", "output": ".product"}

Role = Literal["token_ids", "positions", "bounds", "requests"]
StopReason = Literal["steps", "disabled", "max_bytes", "max_seconds", "failed", "detached", "closed", "triggered"]
_Time = Annotated[float, Meta(ge=0, le=2**37)]
"""Seconds since the epoch, within the years that a date can be printed for."""


class Placement(Struct, frozen=True, omit_defaults=True):
    """Where a rank's piece of a DTensor lies along one axis of its mesh."""

    axis: str
    index: int
    size: int
    kind: str
    """`replicate`, `shard`, `partial`, or torch's own spelling of a placement that dumpd does not know."""
    dim: int | None = None


class Statistics(Struct, frozen=True, array_like=True, gc=False):
    """The summary of one tensor's values.

    `min`, `max`, `mean`, `norm` and `fingerprint` are of the finite elements, and None where there are none.
    """

    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    zeros: float | None
    """The share of all elements that are zero. None in msprobe's statistics, which count nothing."""
    fingerprint: float | None
    """A sum weighted by position. Two tensors' fingerprints differ by about the norm of their difference."""
    nan: int = 0
    inf: int = 0
    negative_inf: int = 0
    """Those among `inf` that are -inf, as masks are."""


class Group(Struct, frozen=True, omit_defaults=True):
    """The process group of a collective."""

    name: str
    ranks: tuple[int, ...]
    sequence: int
    """How many of the group's collectives this rank had captured in this step. It pairs them across ranks."""


class Operator(Struct, frozen=True, omit_defaults=True):
    """The torch operator that made an entry, and the line of source that called it."""

    name: str
    """As in `aten.mm` or `c10d.allreduce_`."""
    file: str | None = None
    line: int | None = None
    code: str | None = None
    """The text of that line."""
    group: Group | None = None

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"


class Entry(Struct, omit_defaults=True, gc=False):
    """One tensor, plain value or drop, as one rank saw it in one step."""

    name: str
    kind: str
    order: int
    module: str | None = None
    module_class: str | None = None
    layer_id: int | None = None
    parent: str | None = None
    call: int = 0
    tags: dict[str, Any] | None = None
    alias: str | None = None
    """The name of a positional input, had it been passed by keyword."""
    role: Role | None = None
    selected: bool = True
    """False for what alignment needs but the filter did not select."""
    dims: str | None = None
    autocast: str | None = None
    """The dtype of the autocast that was on."""
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    placements: tuple[Placement, ...] = ()
    key: str | None = None
    """The safetensors key. Entries with the same bytes, dtype and shape share one."""
    checksum: str | None = None
    value: Any = None
    opaque: str | None = None
    """The class of an argument that is neither a tensor nor plain data."""
    dropped: str | None = None
    of: str | None = None
    """For a gradient or optimizer state, the kind of its tensor. For an operator, `input` or `output`.
    For a `param` that is no parameter, `buffer`."""
    recompute: int = 0
    """Which of activation checkpointing's repeats of the call made it. 0 is the first pass."""
    differs: bool = False
    """A recompute that is further from the first pass than rounding."""
    op: Operator | None = None
    stats: Statistics | None = None
    replaces: Literal["optimizer", "step"] | None = None
    """A weight's gradient that was read again, as an optimizer took it or as the step ended. Readers see only it."""
    guessed: bool = False
    """An operand or a product that right runs may differ in, such as one of a module that shares its weight."""

    @property
    def is_statistics_only(self) -> bool:
        """A tensor whose values were not kept."""
        return self.stats is not None and self.key is None

    @property
    def is_per_weight(self) -> bool:
        """A weight, its gradient or its optimizer state, none of which has tokens."""
        return self.kind == "param" or self.of == "param"

    @property
    def is_backward(self) -> bool:
        """A gradient, or optimizer state."""
        return self.kind in ("grad", "optimizer")

    @property
    def maker(self) -> str | None:
        """The module whose own code made it. For a child's input that is the parent."""
        return self.module if self.kind in ("output", "param") else self.parent

    @property
    def value_name(self) -> str:
        """For a gradient, the name of its tensor."""
        return self.name.removesuffix(OWN_SUFFIX).removesuffix(".grad") if self.kind == "grad" else self.name

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not None

    @property
    def is_placeholder(self) -> bool:
        """A module's None or opaque argument: part of the set-up, with nothing in it to compare."""
        is_empty = self.dtype is None and self.value is None and self.dropped is None
        return is_empty and self.kind in ("input", "output")

    @property
    def is_main_output(self) -> bool:
        """Not a second result, such as a residual or attention weights."""
        key = self.name.rpartition(".")[2]
        return self.kind == "output" and (key == "0" or not key.isdecimal())

    @property
    def is_presumed(self) -> bool:
        """What compiled code multiplied by a module's weight, or the product. The module may do more than that."""
        return self.kind in PRESUMED_SUFFIXES and self.name == f"{self.module}{PRESUMED_SUFFIXES[self.kind]}"

    def of_operator(self, name: str, side: str) -> "Entry":
        return structs.replace(self, name=name, of=side)

    def is_of_root(self, kind: str) -> bool:
        return self.kind == kind and self.module == ""

    def filter_tags(self, step: object, rank: int) -> dict[str, Any]:
        """The tags as a filter sees them. A user's tag never hides a built-in one."""
        return {
            **(self.tags or {}),
            "name": self.name,
            "kind": self.kind,
            "module": self.module,
            "module_class": self.module_class,
            "layer_id": self.layer_id,
            **({"recompute": True} if self.recompute else {}),
            **({"op": self.op.name} if self.op else {}),
            "step": step,
            "rank": rank,
        }


class ModuleInfo(Struct, omit_defaults=True):
    """One of the model's modules, as a rank's manifest lists it."""

    path: str
    module_class: str
    parent: str | None = None
    layer_id: int | None = None
    weights: dict[str, tuple[int, ...]] = {}
    """The shapes of its own parameters, as this rank holds them."""
    attributes: dict[str, Any] = {}
    """A selected module's plain attributes, such as an epsilon."""
    may_quantize: bool = False
    """Whether it holds a matrix in 8 bits or fewer, and may round its inputs to as few."""


class Manifest(Struct):
    """What one rank knew when its capture began."""

    format: int
    created: _Time
    job: str
    replica: str
    rank: int
    size: int
    parallel: dict[str, tuple[int, int]]
    host: str
    pid: int
    settings: dict[str, Any]
    setup: dict[str, Any]
    modules: list[ModuleInfo]
    engine: str | None = None
    """The package whose model this is, such as "vllm", or "torch" for a program's own. None if that is not known."""
    model: str | None = None
    """The hub id or the folder that the model was loaded from, if its config says so."""
    cwd: str | None = None
    """The rank's working directory, where such a folder may lie."""


class Segment(Struct, tag="segment", omit_defaults=True, gc=False):
    """A journal line for one part of a step. It has no file if it is empty or could not be written."""

    step: int
    file: str | None = None
    checksum: str | None = None
    """The checksum of the file's header, which holds the checksum of each tensor."""
    bytes: int = 0
    tensors: int = 0
    selected: int = 0
    """Tensors and values that the filter selected."""
    dropped: dict[str, int] = {}
    token_ids: list[str] = []
    """Checksums, to check that tensor-parallel ranks saw the same requests."""
    problems: list[str] = []
    finishes_step: bool = False
    part: int | None = None
    """Where steps share a file, which of its tensors holds this line's entries. Only one line counts its `bytes`."""
    gradients: Literal["applied", "unsynced"] | None = None
    """Whether an optimizer took the weights' gradients in this step, or DDP was told not to reduce them yet."""


class SkippedSteps(Struct, tag="skip"):
    """A journal line for steps that the filter ruled out, in a capture of statistics."""

    first: int
    count: int


class Firing(Struct, frozen=True, omit_defaults=True):
    """What set a trigger off. Each rank of the replica holds the same account."""

    condition: str
    rank: int
    name: str
    module: str | None
    call: int
    evidence: str
    watched_step: int
    """Counted from the start of the watch."""
    step: int = 0
    """The same step among those that were saved, which are numbered from 0."""
    order: int = 0

    @property
    def precedence(self) -> tuple[int, int, int]:
        return self.watched_step, self.order, self.rank

    @property
    def account(self) -> str:
        return f"The trigger fired on rank {self.rank}, in step {self.step} of those saved. {self.evidence}"


class End(Struct, tag="end", omit_defaults=True):
    """The journal's last line."""

    steps: int
    reason: StopReason
    problems: list[str] = []
    at_rest: bool = False
    """Whether the model was idle when the rank was told to stop."""
    never_ran: list[str] = []
    """Selected modules that were not seen to be called."""
    fired: Firing | None = None
    watched: int = 0
    """How many steps a trigger saw."""
    disabled_as: Literal["replaced", "failed"] | None = None
    """Where no user disabled it: a command began another capture, or the controller lost touch with a rank."""
    final_weights: bool = False
    """The model was trained, and the step after the last holds the weights that came of that."""
    file: str | None = None
    """The file of the weights' fingerprints. `checksum` and `file_bytes` are that file's."""
    checksum: str | None = None
    file_bytes: int = 0
    no_fingerprints: str | None = None
    """Why there is no such file, where one was asked for."""
    fused: list[str] = []
    """Selected modules that a compiler fused with their neighbours, so that a step lacks their values."""


class CaptureManifest(Struct):
    """The controller's account of a capture: who was meant to write it, and what went wrong outside them."""

    format: int
    token: str
    created: _Time
    members: dict[str, list[int]]
    problems: list[str]
