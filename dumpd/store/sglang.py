"""Reads a folder of SGLang's dumper as the ranks of a capture: one `torch.save` file per value, named by its tags."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dumpd.errors import UnreadableError
from dumpd.protocol.sglang_filters import HOOK_PREFIX
from dumpd.store.rank_reader import RankReader, Stored
from dumpd.store.records import FORMAT_VERSION, End, Entry, Manifest, Segment
from dumpd.store.roles import role_by_name
from dumpd.store.sglang_files import DumpFile

_REPLICA = "sglang"
_HOOK = re.compile(rf"{HOOK_PREFIX}(?:(.+?)\.)??(inputs(?=\.)|output)(\..+)?", re.DOTALL)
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
    ranks: list[RankReader] = [SglangRank(folder, rank, by_step) for rank, by_step in files.items()]
    size = max((max(rank.manifest.size, rank.rank + 1) for rank in ranks), default=0)
    for rank in ranks:
        rank.manifest.size = size
    return ranks


class SglangRank(RankReader):
    is_foreign = True

    def __init__(self, folder: Path, rank: int, files: dict[int, list[str]]) -> None:
        self.folder, self.replica, self.rank, self._files = folder, _REPLICA, rank, files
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

    def _read(self, step: int, names: list[str]) -> Iterator[Stored]:
        calls: Counter[object] = Counter()
        for tags, name in sorted(((_tags_in(name), name) for name in names), key=_dump_order):
            file = DumpFile(self.folder / name)
            leaves, meta = file.read_entries()
            entry = _entry({key: meta.get(key, value) for key, value in tags.items()}, meta)
            series = entry.name, entry.layer_id, repr(entry.tags)
            entry.call, calls[series] = calls[series], calls[series] + 1
            for suffix, fields in leaves:
                leaf = msgspec.structs.replace(entry, name=entry.name + suffix, **fields)
                yield Stored(leaf, _REPLICA, self.rank, step, file, _parallel(meta))

    def _manifest(self) -> Manifest:
        first = min(self._files[min(self._files)])
        meta = DumpFile(self.folder / first).read_entries()[1]
        parallel = {axis: place for axis, place in _parallel(meta).items() if axis != "recompute_pseudo"}
        # Data-parallel ranks may be dumped one at a time, and virtual stages are no ranks.
        needed = (size for axis, (_, size) in parallel.items() if not axis.endswith(("dp", "vpp")))
        size = max([_number(meta, "world_size"), *needed])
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


def _dump_order(item: tuple[Tags, str]) -> tuple[int, str]:
    return _number(item[0], "dump_index"), item[1]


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
