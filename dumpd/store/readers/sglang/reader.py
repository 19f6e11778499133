"""Reads a folder of SGLang's dumper as the ranks of a capture: one `torch.save` file per value, named by its tags."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dumpd.core.errors import UnreadableError
from dumpd.protocol.names import MAX_RANKS
from dumpd.protocol.sglang import HOOK_PREFIX, PARAM_PREFIX
from dumpd.store.format.files import damaged
from dumpd.store.format.journal import Journal
from dumpd.store.format.records import FORMAT_VERSION, End, Entry, Manifest, Segment
from dumpd.store.format.roles import role_by_name
from dumpd.store.readers.interface import CaptureContents, CaptureFormat, RankReader, Stored
from dumpd.store.readers.sglang.places import absent_place, without_pseudo_axes
from dumpd.store.readers.torch_files import DumpFile

_REPLICA = "sglang"
_HOOK = re.compile(rf"{HOOK_PREFIX}(?:(.+?)\.)??(inputs(?=\.)|output)(\..+)?", re.DOTALL)
_DUMP_INDEX = re.compile(r"(?:^|___)dump_index=(\d+)(?=___|\.pt$)")
_KINDS = {"grad__": "grad", PARAM_PREFIX: "param"}
_OWN_FIELDS = ("step", "rank", "dump_index", "name", "pp_rank", "tp_rank", "cp_rank", "ep_rank", "etp_rank")

Tags = dict[str, Any]


class SglangFormat(CaptureFormat):
    """The folders of SGLang's dumper. They hold no list of modules, and their steps may start anywhere."""

    needs_torch = True
    has_global_layer_ids = True
    has_a_file_per_value = True

    def detect(self, path: Path) -> bool:
        return next(_dump_names(path), None) is not None

    def open(self, path: Path) -> CaptureContents:
        files: dict[int, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in _dump_names(path):
            tags = _tags_in(name)
            files[_number(tags, "rank")][_number(tags, "step")].append(name)
        ranks = [SglangRank(self, path, rank, by_step) for rank, by_step in files.items()]
        size = max((max(rank.manifest.size, rank.rank + 1) for rank in ranks), default=0)
        if size > MAX_RANKS:
            raise damaged(path, f"one of its files claims far more ranks than a job can have: {size}")
        # A gap in the ranks' own numbers is reported as in any capture.
        absent = _absent_place(ranks) if len(ranks) == size else None
        for rank in ranks:
            rank.manifest.size = size
            if absent and rank.end:
                rank.end.problems.append(f"the dumps tell of {absent}, which wrote nothing here. Add its files.")
        return CaptureContents(list(ranks))

    def canonical_name(self, name: str) -> str:
        if name.startswith("grad__"):
            return self.canonical_name(name.removeprefix("grad__")) + ".grad"
        if hook := _HOOK.fullmatch(name):
            module, kind, rest = hook.groups()
            return (f"{module}." if module else "") + kind.removesuffix("s") + (rest or "")
        return name.removeprefix(PARAM_PREFIX)

    def why_not_recorded(self, entry: Entry) -> str | None:
        """SGLang's hooks take only tensors, alone or in a tuple. They dump ids and positions under other names."""
        if entry.module is None:
            return None
        keys = entry.name.removeprefix(entry.module).strip(".").split(".")[1 + (entry.kind == "input") :]
        is_in_a_mapping = len(keys) > 1 or not all(map(str.isdecimal, keys))
        is_left_out = not entry.is_tensor or is_in_a_mapping or role_by_name(entry.name) is not None
        return "SGLang's hooks cannot dump" if is_left_out else None


def _absent_place(ranks: list["SglangRank"]) -> str | None:
    if absent_place((rank.rank, _parallel(meta)) for rank in ranks for meta in rank.sampled_metadata) is None:
        return None
    # Workers that share a rank's number may share a folder too, which only all of its files can show.
    return absent_place((rank.rank, _parallel(meta)) for rank in ranks for meta in rank.all_metadata())


class SglangRank(RankReader):
    """Reads the files that carry one rank's number in their names."""

    def __init__(self, format: CaptureFormat, folder: Path, rank: int, files: dict[int, list[str]]) -> None:
        """`files` holds the file names of each step."""
        self._folder, self._files = folder, files
        # Every file repeats its process's place. The first may have been written before the process groups existed,
        # so we read the first and the last file of the first and the last step.
        ends = (files[step] for step in (min(files), max(files)))
        names = dict.fromkeys(pick(names, key=_place_in_dump) for names in ends for pick in (min, max))
        self.sampled_metadata = [DumpFile(folder / name).read_metadata() for name in names]
        segments = {step: [Segment(step, tensors=len(names), selected=len(names))] for step, names in files.items()}
        journal = Journal(segments, finished_steps=set(files), end=End(max(files) + 1, "closed"))
        super().__init__(format, _manifest(rank, self.sampled_metadata), journal)

    def read_step(self, step: int) -> tuple[list[Stored], list[UnreadableError]]:
        return list(self._read(step, self._files.get(step, []))), []

    def read_token_metadata(self, step: int) -> list[Stored]:
        names = [name for name in self._files.get(step, []) if role_by_name(str(_tags_in(name)["name"]))]
        return list(self._read(step, names))

    def all_metadata(self) -> Iterator[Tags]:
        return (DumpFile(self._folder / name).read_metadata() for names in self._files.values() for name in names)

    def _read(self, step: int, names: list[str]) -> Iterator[Stored]:
        calls: Counter[object] = Counter()
        for name in sorted(names, key=_place_in_dump):
            file, tags = DumpFile(self._folder / name), _tags_in(name)
            leaves, meta = file.read_entries()
            entry = _entry({key: meta.get(key, value) for key, value in tags.items()}, meta)
            series = entry.name, entry.layer_id, repr(entry.tags)
            entry.call, calls[series] = calls[series], calls[series] + 1
            for suffix, fields in leaves:
                leaf = msgspec.structs.replace(entry, name=entry.name + suffix, **fields)
                yield Stored(leaf, _REPLICA, self.rank, step, file, _parallel(meta))


def _manifest(rank: int, metadata: list[Tags]) -> Manifest:
    fullest = max(map(_parallel, metadata), key=len)
    parallel = {axis: place for axis, place in fullest.items() if axis != "recompute_pseudo"}
    # Data-parallel workers may each number their ranks from 0, so that axis says nothing of the size.
    needed = (size for axis, (_, size) in without_pseudo_axes(parallel).items() if not axis.endswith("dp"))
    size = max([*(_number(meta, "world_size") for meta in metadata), *needed])
    return Manifest(FORMAT_VERSION, 0.0, _REPLICA, _REPLICA, rank, size, parallel, "", 0, {}, {}, [])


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
