"""Reads msprobe's folders as the ranks of a capture. It has one for each step, and in that one for each rank."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dumpd.core.errors import UnreadableError
from dumpd.core.wording import listing
from dumpd.store.format.dtypes import Array, epsilon, to_array
from dumpd.store.format.files import damaged
from dumpd.store.format.journal import Journal
from dumpd.store.format.records import FORMAT_VERSION, End, Entry, Manifest, Segment
from dumpd.store.format.segments import Payload, checksum
from dumpd.store.readers.interface import CaptureContents, CaptureFormat, RankReader, Stored, token_metadata_in
from dumpd.store.readers.msprobe.calls import DUMP_FILE, Dump, read_dump
from dumpd.store.readers.msprobe.entries import Noted, entries_of, modules_of
from dumpd.store.readers.msprobe.values import statistics_in
from dumpd.store.readers.torch_files import DumpFile

_REPLICA = "msprobe"
_STEP, _RANK = re.compile(r"step(\d{1,9})"), re.compile(r"rank(\d{0,6})|proc\d+")
_ERROR_LOG = "dump_error_info.log"
_FILTER = "msprobe's scope, list or data_mode"
_NO_ORDER = (
    "msprobe's statistics are the same for any order of a tensor's values, so a permuted result would pass. "
    'Dump with the task "tensor".'
)
_NO_RESULT = (
    "msprobe did not dump the model's own result, so a fault after its last module would pass. "
    'Start it with debugger.start(torch.nn.ModuleDict({"module": model})).'
)


class MsprobeFormat(CaptureFormat):
    """A `dump_path`, one of its steps, or one rank's folder or `dump.json`."""

    needs_torch = True
    skips_the_root = True
    statistics_gap = _NO_ORDER

    def detect(self, path: Path) -> bool:
        return next(_rank_folders(path), None) is not None

    def whole_of(self, path: Path) -> Path:
        return path.parent if path.is_file() else path

    def open(self, path: Path) -> CaptureContents:
        folders: dict[str, dict[int, Path]] = defaultdict(dict)
        for folder in _rank_folders(path):
            step = _STEP.fullmatch(folder.absolute().parent.name)
            folders[folder.name][int(step[1]) if step else 0] = folder
        is_one_rank = path.is_file() or (path / DUMP_FILE).is_file()
        numbers = {name: 0 if is_one_rank else _rank_number(name) for name in folders}
        if len(set(numbers.values())) < len(numbers):
            raise UnreadableError(
                f"{path} mixes the dumps of several runs or unconnected processes: {listing(sorted(folders))}. "
                "Give each its own dump_path, or give one rank's folder."
            )
        ranks = sorted(numbers.values())
        return CaptureContents([MsprobeRank(self, numbers[name], ranks, steps) for name, steps in folders.items()])

    def why_not_recorded(self, entry: Entry) -> str | None:
        if entry.kind == "op":
            return "msprobe's operators are torch's Python functions, so it lacks"
        if entry.module == "":
            return "msprobe does not hook the root module, so it lacks"
        is_of_a_module = entry.kind not in ("manual", "optimizer") and entry.of not in ("manual", "buffer", "input")
        return None if is_of_a_module else "msprobe cannot dump"

    def why_optional(self, entry: Entry) -> str | None:
        is_extra = entry.kind in ("param", "grad") or (entry.kind == "op" and entry.module is not None)
        return "Of weights, gradients and operators, only msprobe has" if is_extra else None


def _rank_folders(path: Path) -> Iterator[Path]:
    if path.name == DUMP_FILE and path.is_file():
        yield path.parent
    elif (path / DUMP_FILE).is_file():
        yield path
    else:
        steps = (each for each in path.glob("step*") if _STEP.fullmatch(each.name))
        ranks = (each for step in (path, *steps) for each in step.glob("[rp]*") if _RANK.fullmatch(each.name))
        yield from (each for each in ranks if (each / DUMP_FILE).is_file())


def _rank_number(name: str) -> int:
    return int(name.removeprefix("rank") or 0) if name.startswith("rank") else 0


class MsprobeRank(RankReader):
    """Reads one rank's folder of each step. Its first step stands for all in the manifest."""

    def __init__(self, format: CaptureFormat, rank: int, ranks: list[int], folders: dict[int, Path]) -> None:
        self._folders = folders
        self._last: tuple[int, _Step] | None = None
        first = self._step(min(folders))
        segments = {step: [_segment(step, folder)] for step, folder in folders.items()}
        journal = Journal(segments, finished_steps=set(folders), end=End(max(folders) + 1, "closed"))
        super().__init__(format, _manifest(first, rank, ranks), journal)
        self._last = None
        forward = [call for call in first.dump.calls if call.stage == "forward"]
        has_result = any(entry.is_of_root("output") and tensor for entry, tensor in first.noted)
        # Who lists modules has chosen a scope, which the verdict states.
        self._may_lack_result = not (has_result or first.dump.left_out)
        self._has_operators = any(call.module is None for call in forward)
        self._ends_with_operators = bool(forward) and forward[-1].module is None

    def result_gap(self, other: CaptureFormat) -> str | None:
        """Operators show what the root's own code did, but they pair only with another dump's."""
        is_shown = self._has_operators and (isinstance(other, MsprobeFormat) or not self._ends_with_operators)
        return _NO_RESULT if self._may_lack_result and not is_shown else None

    def read_step(self, step: int) -> tuple[list[Stored], list[UnreadableError]]:
        try:
            found = self._step(step) if step in self._folders else None
        except UnreadableError as error:
            return [], [error]
        return [found.stored(each, self.rank, step) for each in found.noted] if found else [], []

    def read_token_metadata(self, step: int) -> list[Stored]:
        """Opens only the files of those entries."""
        with contextlib.suppress(UnreadableError, KeyError):
            found = self._step(step)
            listed = [Stored(entry, _REPLICA, self.rank, step, found.no_file, {}) for entry, _ in found.noted]
            return [found.stored(found.noted[each.entry.order], self.rank, step) for each in token_metadata_in(listed)]
        return []

    def _step(self, step: int) -> "_Step":
        if self._last is None or self._last[0] != step:
            self._last = step, _Step(self._folders[step])
        return self._last[1]


class _Step:
    """One rank's folder of one step."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.no_file = folder, _NoFile(folder / DUMP_FILE)
        self._stored: dict[int, Stored] = {}
        self.dump: Dump = read_dump(folder)
        try:
            self.noted, self.modules = entries_of(self.dump), modules_of(self.dump)
            for entry, tensor in self.noted if not self.dump.has_tensors else ():
                if tensor:
                    entry.stats, entry.role = statistics_in(tensor), None
                    entry.dropped = None if entry.stats else "msprobe noted no statistics of it that can be compared"
        except (TypeError, ValueError, AttributeError, LookupError, OverflowError, RecursionError):
            raise damaged(folder / DUMP_FILE, "it describes a call as msprobe does not") from None

    def stored(self, noted: Noted, rank: int, step: int) -> Stored:
        entry, tensor = noted
        if (known := self._stored.get(entry.order)) is not None:
            return known
        file: Any = self.no_file
        if tensor is None or not self.dump.has_tensors:
            pass
        elif not math.prod(entry.shape):
            entry = msgspec.structs.replace(entry, key=entry.name, checksum=checksum(b""))
        elif "data_name" not in tensor:
            entry = msgspec.structs.replace(entry, dropped="msprobe did not save its values")
        else:
            # The name comes from the dump, and must not lead out of its folder.
            file = DumpFile(self._folder / "dump_tensor_data" / Path(str(tensor["data_name"])).name)
            entry = msgspec.structs.replace(entry, **_fields_in(file))
        known = self._stored[entry.order] = Stored(entry, _REPLICA, rank, step, file, {})
        return known


def _fields_in(file: DumpFile) -> dict[str, Any]:
    match file.read_entries()[0]:
        case [("", fields)] if "value" not in fields:
            return fields
    return {"dropped": str(damaged(file.path, "it holds no tensor"))}


class _NoFile:
    """For entries that have no bytes: plain values, statistics and empty tensors."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def verify(self, entry: Entry) -> None:
        """There is nothing that could be damaged."""

    def payload(self, entry: Entry) -> Payload:
        if entry.key is None:
            raise UnreadableError(f'{self.path} has no values of {entry.name!r}. Dump them with the task "tensor".')
        return b""

    def array(self, entry: Entry) -> Array:
        return to_array(self.payload(entry), entry.dtype or "", entry.shape)


def _segment(step: int, folder: Path) -> Segment:
    """Counts the tensors that `dump.json` describes without parsing it, since a listing needs no more."""
    try:
        count = (folder / DUMP_FILE).read_bytes().count(b'"shape"')
        size = sum(file.stat().st_size for file in (folder / DUMP_FILE, *folder.glob("dump_tensor_data/*")))
    except OSError as error:
        raise damaged(folder, error) from None
    has_failed = (log := folder / _ERROR_LOG).is_file() and log.stat().st_size
    problems = [f"msprobe met errors while it dumped. See {log}."] if has_failed else []
    return Segment(step, bytes=size, tensors=count, selected=count, problems=problems)


def _manifest(first: _Step, rank: int, ranks: list[int]) -> Manifest:
    """msprobe does not note how many ranks there were, so the highest that it dumped is taken for the last."""
    entries = [entry for entry, _ in first.noted]
    weights = Counter[str]()
    for entry in (each for each in entries if each.kind == "param" and epsilon(each.dtype or "")):
        weights[entry.dtype or ""] += math.prod(entry.shape)
    kinds = {entry.kind for entry in entries}
    settings: dict[str, Any] = {"mode": "tensors" if first.dump.has_tensors else "stats", "ranks": ranks}
    settings |= {"params": "param" in kinds, "grads": "grad" in kinds, "ops": "op" in kinds}
    if first.dump.left_out or len(kinds & {"input", "output"}) == 1:
        settings["filter"] = _FILTER
    setup: dict[str, Any] = {"dtypes": [dtype for dtype, _ in weights.most_common()]} if weights else {}
    return Manifest(
        FORMAT_VERSION, 0.0, _REPLICA, _REPLICA, rank, ranks[-1] + 1, {}, "", 0, settings, setup, first.modules
    )
