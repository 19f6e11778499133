"""A capture whose steps and module tree are translated as they are read."""

import dataclasses
import functools
from pathlib import Path
from typing import Protocol

import msgspec

from dumpd.core.errors import UnreadableError
from dumpd.store.capture import Capture
from dumpd.store.format.fingerprints import Fingerprint, Fingerprints
from dumpd.store.format.records import ModuleInfo
from dumpd.store.readers.interface import CaptureContents, RankReader, Stored


class Translation(Protocol):
    """Rewrites one engine's modules, tensors and fingerprints under another's names."""

    def modules(self, own: list[ModuleInfo]) -> list[ModuleInfo]: ...

    def step(self, stored: list[Stored], shard: int) -> list[Stored]:
        """`shard` is the rank's index along the tensor-parallel axis."""

    def fingerprints(self, own: list[Fingerprint], modules: list[ModuleInfo]) -> list[Fingerprint]:
        """`modules` are the rank's, as it has them."""


class _TranslatedRank(RankReader):
    def __init__(self, rank: RankReader, translation: Translation) -> None:
        manifest = msgspec.structs.replace(rank.manifest, modules=translation.modules(rank.manifest.modules))
        paths = {module.path for module in manifest.modules}
        end = rank.end and msgspec.structs.replace(rank.end, never_ran=[p for p in rank.end.never_ran if p in paths])
        super().__init__(rank.format, manifest, dataclasses.replace(rank.journal, end=end))
        self._rank, self._translation = rank, translation

    def read_step(self, step: int) -> tuple[list[Stored], list[UnreadableError]]:
        stored, errors = self._rank.read_step(step)
        return self._translation.step(stored, self.manifest.parallel.get("tp", (0, 1))[0]), errors

    def read_fingerprints(self) -> Fingerprints | None:
        if (found := self._rank.read_fingerprints()) is None:
            return None
        weights = self._translation.fingerprints(found.weights, self._rank.manifest.modules)
        return msgspec.structs.replace(found, weights=weights)

    def read_token_metadata(self, step: int) -> list[Stored]:
        return self._rank.read_token_metadata(step)

    def missing_or_cut_files(self, steps: int) -> list[Path]:
        return self._rank.missing_or_cut_files(steps)


class TranslatedCapture(Capture):
    """Another capture, whose ranks are read through a translation. `note` tells the reader of a report about it."""

    def __init__(self, capture: Capture, translation: Translation, note: str | None = None) -> None:
        ranks = [rank for replica in capture.replicas for rank in replica.ranks]
        readers: list[RankReader] = [_TranslatedRank(rank, translation) for rank in ranks]
        super().__init__(capture.path, contents=CaptureContents(readers, capture.unreadable_ranks))
        self._original, self.note = capture, note

    @functools.cached_property
    def problems(self) -> list[str]:
        """What the capture lacks is said under the names that it was captured with."""
        return self._original.problems
