"""What is kept beside an architecture's captures, so that they can be judged without building anything."""

import msgspec

GROUPS = SAME_BATCH, SERVED, PORTED = "same-batch", "served", "ported"
"""Both runs are given the same batch, or one of them is decoded or batched, or one is a generated port."""


class Pair(msgspec.Struct, omit_defaults=True):
    label: str
    baseline: str
    target: str
    """Folders beside the index."""
    error: tuple[float, float]
    """The relative L2 error of the result: whole, and in its worst token."""
    expected: str | None = None
    """The module at fault. A clean pair has none."""
    fault: str | None = None
    strength: float | None = None
    noise: tuple[float, float] | None = None
    """`error` for the same two runs without the fault."""
    served: str | None = None
    """How the target was served, if not as the baseline was: `decoded` or `batched`."""
    step: int | None = None
    """The first of a decoded target's steps that is at fault."""


class Index(msgspec.Struct):
    name: str
    kind: str
    depth: int
    seed: int
    clean_only: bool = False
    faults: tuple[str, ...] | None = None
    """The kinds of fault that a same-batch group is limited to."""
    cast: str = ""
    """How the bf16 model got its dtypes: `from_pretrained` or `to`."""
    pairs: list[Pair] = []
    left_out: list[str] = []
    """A reason for each pair that is missing."""
    failure: str | None = None
    """Why the model could not be built or run."""


def write_index(folder, index):
    # Renamed into place, since an index says that the captures are whole.
    (draft := folder / "index.draft").write_bytes(msgspec.json.format(msgspec.json.encode(index)))
    draft.replace(folder / "index.json")


def read_index(folder):
    file = folder / "index.json"
    return msgspec.json.decode(file.read_bytes(), type=Index) if file.exists() else None
