"""What a reader of a capture format provides, and what it hands to its callers.

A `CaptureFormat` recognizes its folders and opens one `RankReader` for each rank. Callers never ask which format they
have. They ask the format what it records, and what dumpd calls its tensors.
"""

import enum
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from dumpd.core.errors import UnreadableError
from dumpd.store.format.dtypes import Array
from dumpd.store.format.fingerprints import Fingerprints
from dumpd.store.format.journal import Journal
from dumpd.store.format.records import Entry, Manifest, Statistics
from dumpd.store.format.roles import ROLE_NAMES
from dumpd.store.format.segments import Payload
from dumpd.store.format.statistics import statistics_of


class TensorFile(Protocol):
    """Gives the values of a file's entries. Each method raises `UnreadableError` for a damaged file."""

    path: Path

    def verify(self, entry: Entry) -> None: ...

    def payload(self, entry: Entry) -> Payload:
        """The bytes in the entry's own dtype, even where `array` is wider."""

    def array(self, entry: Entry) -> Array: ...


@dataclass(slots=True, eq=False)
class Stored:
    """An entry, with where and when it was captured and the file that holds its values."""

    entry: Entry
    replica: str
    rank: int
    step: int
    file: TensorFile
    parallel: Mapping[str, tuple[int, int]]

    def array(self) -> Array:
        return self.file.array(self.entry)

    def statistics(self) -> Statistics:
        return self.entry.stats or statistics_of(self.array())


class Order(enum.IntEnum):
    """How much the order of a step's entries says about the order of execution, the most first."""

    EXECUTED = 0
    SAVED = 1
    """A user's program listed them, most likely as it computed them."""
    GUESSED = 2
    """The reader has only their names to go by."""


class RankReader(ABC):
    """Reads what one rank stored, a step at a time.

    A format that has no manifest or journal builds both from what its files do tell.
    """

    order = Order.EXECUTED

    def __init__(self, format: "CaptureFormat", manifest: Manifest, journal: Journal) -> None:
        self.format = format
        self.manifest = manifest
        self.journal = journal
        self.replica, self.rank = manifest.replica, manifest.rank
        self.segments, self.end = journal.segments, journal.end
        self.weights_only_step: int | None = None
        """The step after the capture's last. Only its weights count, though a rank that ran on stored more of it."""

    @abstractmethod
    def read_step(self, step: int) -> tuple[list[Stored], list[UnreadableError]]:
        """The step's entries in call order, and an error for each of its files that cannot be read."""

    def read_token_metadata(self, step: int) -> list[Stored]:
        """The entries that `token_metadata_in` keeps. A format may have a quicker way to them."""
        return token_metadata_in(self.read_step(step)[0])

    def read_fingerprints(self) -> Fingerprints | None:
        """The weights' fingerprints, if the rank stored any. Raises `UnreadableError` for a damaged file."""
        return None

    def read_tokenizer(self) -> bytes | None:
        """The model's `tokenizer.json`, if the rank stored a copy."""
        return None

    def missing_or_cut_files(self, steps: int) -> list[Path]:
        """The files of the first `steps` steps that are absent, or not of the size that the journal gives."""
        return []

    def result_gap(self, other: "CaptureFormat") -> str | None:
        """The problem to report if its tool left out the model's result, and nothing that `other` pairs shows it."""
        return None

    def setup_beside(self, others: Sequence["RankReader"]) -> Mapping[str, Any]:
        """The manifest's set-up, less any guess in it that the other run's ranks show to be unfounded."""
        return self.manifest.setup

    def has_all_of(self, step: int) -> bool:
        """Whether the rank finished the step and dropped nothing in it."""
        return step in self.journal.finished_steps and not any(part.dropped for part in self.segments.get(step, ()))


def token_metadata_in(stored: list[Stored]) -> list[Stored]:
    """The entries of a step that may tell its tokens apart, such as ids, positions and sequence lengths.

    They include what the root was given, and the step's first call, which may be an encoder's.
    """
    leading = list(itertools.takewhile(lambda item: item.entry.kind == "input", stored))
    return leading + [
        item
        for item in stored[len(leading) :]
        if (it := item.entry).role
        or (it.module == "" and it.kind == "input")
        or (it.alias or it.name).endswith(ROLE_NAMES)
    ]


@dataclass
class CaptureContents:
    """What a format found in a capture's folder."""

    ranks: list[RankReader]
    unreadable_ranks: list[UnreadableError] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What the capture lacks that no rank's own files show."""


class CaptureFormat(ABC):
    """One way to lay a capture out on disk.

    The attributes say what the format records. Each is False unless a format says otherwise, so that a verdict never
    relies on something that the files do not hold.
    """

    needs_torch: ClassVar[bool] = False
    """Reading it imports torch, so the controller reads it in a worker process."""
    records_window: ClassVar[bool] = False
    """It says when the capture began and why it ended. Its steps count from 0, so an absent step has been lost."""
    records_modules: ClassVar[bool] = False
    """Each rank's manifest lists the model's modules, with the shapes of their weights."""
    records_every_call: ClassVar[bool] = False
    """Every call of a selected module is stored or counted as dropped, so a call that is absent did not happen."""
    records_model_inputs: ClassVar[bool] = False
    """The root module's arguments are stored whatever the filter says."""
    has_global_layer_ids: ClassVar[bool] = False
    """`layer_id` counts across pipeline stages, even where a module's path counts within its stage."""
    skips_the_root: ClassVar[bool] = False
    """It has the calls that the root makes, and not the root's own."""
    statistics_gap: ClassVar[str | None] = None
    """The problem to report if its statistics cannot show the order of a tensor's values."""
    has_layers_in_names: ClassVar[bool] = False
    """`layer_id` is read from a value's name, so it tells no two values apart that their names do not."""
    has_a_file_per_value: ClassVar[bool] = False
    """Each value has a file named after it, so a comparison's filter is also searched in that name."""

    @abstractmethod
    def detect(self, path: Path) -> bool:
        """Whether `path` is a capture of this format. It looks at names alone, since every listing calls it."""

    @abstractmethod
    def open(self, path: Path) -> CaptureContents:
        """Raises `UnreadableError` if no part of the capture can be read."""

    def whole_of(self, path: Path) -> Path:
        """What holds all the files of the capture that `path` names, and so is what a copy must take."""
        return path

    def created(self, path: Path) -> float | None:
        """When the capture began, in seconds since the epoch, if its files say so."""
        return None

    def canonical_name(self, name: str) -> str:
        """The name that dumpd's own agent gives the same tensor."""
        return name

    def why_not_recorded(self, entry: Entry) -> str | None:
        """Why this format could never hold another format's entry, as words that the entries' names will follow."""
        return None

    def why_optional(self, entry: Entry) -> str | None:
        """Why another format may lack an entry that this one stores by default, worded as `why_not_recorded` is."""
        return None
