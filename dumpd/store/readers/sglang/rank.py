"""Reads a folder of SGLang's dumper as the ranks of a capture: one `torch.save` file per value, named by its tags."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dumpd.core.errors import UnreadableError
from dumpd.protocol.sglang_filters import HOOK_PREFIX
from dumpd.store.format.records import FORMAT_VERSION, End, Entry, Manifest, Segment
from dumpd.store.format.roles import role_by_name
from dumpd.store.readers.native import RankReader, Stored
from dumpd.store.readers.sglang.files import DumpFile
from dumpd.store.readers.sglang.places import absent_place, without_pseudo_axes

_REPLICA = "sglang"
_HOOK = re.compile(rf"{HOOK_PREFIX}(?:(.+?)\.)??(inputs(?=\.)|output)(\..+)?", re.DOTALL)
_DUMP_INDEX = re.compile(r"(?:^|___)dump_index=(\d+)(?=___|\.pt$)")
_KINDS = {"grad__": "grad", "param__": "param"}
_OWN_FIELDS = ("step", "rank", "dump_index", "name", "pp_rank", "tp_rank", "cp_rank", "ep_rank", "etp_rank")

Tags = dict[str, Any]


def holds_dumps(folder: Path) -> bool:
    return next(_dump_names(folder), None) is not None


def dumpd_name(name: str) -> str:
    """What dumpd calls the same tensor."""
    if name.startswith("grad__"):
        return dumpd_name(name.removeprefix("grad__")) + ".grad"
    if hook := _HOOK.fullmatch(name):
        module, kind, rest = hook.groups()
        return (f"{module}." if module else "") + kind.removesuffix("s") + (rest or "")
    return name.removeprefix("param__")


def sglang_ranks(folder: Path) -> list[RankReader]:
    files: dict[int, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in _dump_names(folder):
        tags = _tags_in(name)
        files[_number(tags, "rank")][_number(tags, "step")].append(name)
    ranks = [SglangRank(folder, rank, by_step) for rank, by_step in files.items()]
    size = max((max(rank.manifest.size, rank.rank + 1) for rank in ranks), default=0)
    # A gap in the ranks' own numbers is reported as in any capture.
    absent = _absent_place(ranks) if len(ranks) == size else None
    for rank in ranks:
        rank.manifest.size = size
        if absent and rank.end:
            rank.end.problems.append(f"the dumps tell of {absent}, which wrote nothing here. Add its files.")
    return list(ranks)


def _absent_place(ranks: list["SglangRank"]) -> str | None:
    if absent_place((rank.rank, _parallel(meta)) for rank in ranks for meta in rank.sampled_metadata) is None:
        return None
    # Workers that share a rank's number may share a folder too, which only all of its files can show.
    return absent_place((rank.rank, _parallel(meta)) for rank in ranks for meta in rank.all_metadata())


class SglangRank(RankReader):
    is_foreign = True

    def __init__(self, folder: Path, rank: int, files: dict[int, list[str]]) -> None:
        self.folder, self.replica, self.rank, self._files = folder, _REPLICA, rank, files
        # A process repeats the same facts in each file, but its first may precede its process groups.
        ends = (files[step] for step in (min(files), max(files)))
        names = dict.fromkeys(pick(names, key=_place_in_dump) for names in ends for pick in (min, max))
        self.sampled_metadata = [DumpFile(folder / name).read_metadata() for name in names]
        self.manifest = self._manifest()
        counts = {step: len(names) for step, names in files.items()}
        self.segments = {step: [Segment(step, tensors=count, selected=count)] for step, count in counts.items()}
        self.finished_steps = set(files)
        self.end = End(max(files) + 1, "closed")
        self.damage = None

    def read_step(self, step: int) -> tuple[list[Stored], list[UnreadableError]]:
        return list(self._read(step, self._files.get(step, []))), []

    def read_guides(self, step: int) -> list[Stored]:
        names = [name for name in self._files.get(step, []) if role_by_name(str(_tags_in(name)["name"]))]
        return list(self._read(step, names))

    def all_metadata(self) -> Iterator[Tags]:
        return (DumpFile(self.folder / name).read_metadata() for names in self._files.values() for name in names)

    def _read(self, step: int, names: list[str]) -> Iterator[Stored]:
        calls: Counter[object] = Counter()
        for name in sorted(names, key=_place_in_dump):
            file, tags = DumpFile(self.folder / name), _tags_in(name)
            leaves, meta = file.read_entries()
            entry = _entry({key: meta.get(key, value) for key, value in tags.items()}, meta)
            series = entry.name, entry.layer_id, repr(entry.tags)
            entry.call, calls[series] = calls[series], calls[series] + 1
            for suffix, fields in leaves:
                leaf = msgspec.structs.replace(entry, name=entry.name + suffix, **fields)
                yield Stored(leaf, _REPLICA, self.rank, step, file, _parallel(meta))

    def _manifest(self) -> Manifest:
        fullest = max(map(_parallel, self.sampled_metadata), key=len)
        parallel = {axis: place for axis, place in fullest.items() if axis != "recompute_pseudo"}
        # Data-parallel workers may each number their ranks from 0.
        needed = (size for axis, (_, size) in without_pseudo_axes(parallel).items() if not axis.endswith("dp"))
        size = max([*(_number(meta, "world_size") for meta in self.sampled_metadata), *needed])
        return Manifest(FORMAT_VERSION, 0.0, _REPLICA, _REPLICA, self.rank, size, parallel, "", 0, {}, {}, [])


def _dump_names(folder: Path) -> Iterator[str]:
    if not folder.is_dir():
        return
    with os.scandir(folder) as found:
        for each in found:
            if "name" not in _tags_in(each.name):
                continue
            if each.is_dir(follow_symlinks=False):  # A name with a slash in it.
                yield from (str(path.relative_to(folder)) for path in Path(each).rglob("*.pt"))
            elif each.name.endswith(".pt"):
                yield each.name


def _tags_in(file_name: str) -> Tags:
    pairs = (part.partition("=") for part in re.split(r"___(?=[^\W\d_]\w*=)", file_name.removesuffix(".pt")))
    return {key: int(text) if key != "name" and text.isdecimal() else text for key, is_tag, text in pairs if is_tag}


def _number(tags: Tags, key: str) -> int:
    return value if type(value := tags.get(key)) is int else 0


def _place_in_dump(file_name: str) -> tuple[int, str]:
    return int(found[1]) if (found := _DUMP_INDEX.search(file_name)) else 0, file_name


def _entry(tags: Tags, meta: Tags) -> Entry:
    name = str(tags["name"])
    own = {key: value for key, value in tags.items() if key not in _OWN_FIELDS}
    if own.get("recompute_status") == "disabled":
        del own["recompute_status"]
    layer_id = own.pop("layer_id") if type(own.get("layer_id")) is int else None
    kind = next((kind for prefix, kind in _KINDS.items() if name.startswith(prefix)), "manual")
    dims = meta.get("dims") if isinstance(meta.get("dims"), str) else None
    entry = Entry(name, kind, _number(tags, "dump_index"), layer_id=layer_id, tags=own or None, dims=dims)
    if hook := _HOOK.fullmatch(name):
        entry.kind, entry.module = hook[2].removesuffix("s"), hook[1] or ""
        # A numbered module's container is not called, so its caller is one further up.
        entry.parent = re.sub(r"(^|\.)([^.]+\.\d+|[^.]+)$", "", entry.module, count=1) if entry.module else None
    elif kind == "manual":
        entry.role = role_by_name(name)
    return entry


def _parallel(meta: Tags) -> dict[str, tuple[int, int]]:
    infos = [meta.get(f"{framework}_parallel_info") for framework in ("sglang", "megatron")]
    valid = [info for info in infos if isinstance(info, dict) and not any(key.endswith("_error") for key in info)]
    axes = {}
    for info in (*valid, meta):
        for axis in (key.removesuffix("_rank") for key in info if key.endswith("_rank") and key != "world_rank"):
            if (size := _number(info, f"{axis}_size")) > 1:
                axes[axis] = _number(info, f"{axis}_rank"), size
    return axes
