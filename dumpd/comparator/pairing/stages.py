"""Pipeline parallelism: which stage each rank is, what its layers are called globally, and what it merely hands on."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec

from dumpd.comparator.model.names import is_one_expert
from dumpd.store.completeness import Replica
from dumpd.store.format.dtypes import epsilon
from dumpd.store.readers.interface import RankReader, Stored

_AXES = ("pp", "pipe", "pipeline", "stage")
_STAND_INS = ("Identity", "IdentityOp", "PPMissingLayer")
_LAYER = re.compile(r"^((?:[^.]*\.)*?)(\d+)(?=\.|$)")
"""A path up to its first number, as the container and that number."""
_NESTED = re.compile(r"(^|\.)\d+\.(.+\.)?\d+(\.|$)")

_Layers = dict[str, set[int]]


class Stages:
    """The pipeline stages of one replica. A replica without pipeline parallelism has one."""

    def __init__(self, replica: Replica) -> None:
        self.of_rank, self.count = _find_stages(replica)
        self._offsets: dict[tuple[int, str], int] = {}
        self._enclosing = {""}
        self._has_global_layer_ids = replica.format.has_global_layer_ids
        layers = {self.of_rank[rank.rank]: _layers_of(rank) for rank in replica.ranks if self.count > 1}
        self.split = [layers.get(stage) for stage in range(self.count)] if self.count > 1 else None
        """Equal for two runs that are cut into stages at the same layers."""
        for container in {container for held in layers.values() for container in held}:
            self._enclosing.update(container[: dot.start()] for dot in re.finditer(r"\.", container))
            held = {stage: layers[stage].get(container, set()) for stage in sorted(layers)}
            if _overlap(held.values()) and len(layers) == self.count:
                offset = 0
                for stage, numbers in held.items():
                    self._offsets[stage, container], offset = offset, offset + max(numbers, default=-1) + 1

    @property
    def renumbers(self) -> bool:
        return any(self._offsets.values())

    def with_global_layer(self, stored: Stored) -> Stored:
        """Renames a value whose stage numbers its own layers from 0 to the layer's number in the whole model."""
        entry = stored.entry
        if self.count == 1 or not (layer := _LAYER.match(entry.module or entry.parent or "")):
            return stored
        local = int(layer[2])
        offset = self._offsets.get((self.of_rank[stored.rank], layer[1]), 0)
        number = entry.layer_id if self._has_global_layer_ids and entry.layer_id is not None else local + offset
        if number == local:
            return stored
        own_path = re.compile(rf"(?:^|(?<=__)){re.escape(layer[0])}(?=\.|$)")
        paths = {field: getattr(entry, field) for field in ("name", "module", "parent", "alias")}
        moved = {field: own_path.sub(lambda _: f"{layer[1]}{number}", path, 1) for field, path in paths.items() if path}
        layer_id = number if entry.layer_id == local else entry.layer_id
        return replace(stored, entry=msgspec.structs.replace(entry, layer_id=layer_id, **moved))

    def handoffs(self, step: Sequence[Stored]) -> set[Stored]:
        """The values that only pass between stages, such as the first stage's result. A run without stages has none."""
        if self.count == 1:
            return set()
        stand_ins = {item for item in step if item.entry.module_class in _STAND_INS}
        stages: dict[str | None, set[int]] = defaultdict(set)
        for item in (item for item in step if item not in stand_ins):
            stages[item.entry.module].add(self.of_rank[item.rank])
        lacks_stages = len(set(self.of_rank.values())) < self.count

        def is_at_home(item: Stored) -> bool:
            module, stage = item.entry.module, self.of_rank[item.rank]
            if module is None or (item in stand_ins and module not in stages):
                return True
            encloses = module in self._enclosing
            ran_on = range(self.count) if encloses and (lacks_stages or not module) else stages[module]
            return stage == (max if encloses and item.entry.kind == "output" else min)(ran_on)

        return {item for item in step if not is_at_home(item)}


def _find_stages(replica: Replica) -> tuple[dict[int, int], int]:
    """Returns each rank's stage and their number.

    It goes by a named axis, else by the modules that each rank has, else by which rank is given which rank's result.
    """
    ranks = replica.ranks
    for axis in _AXES:
        if all(axis in rank.manifest.parallel for rank in ranks):
            return {rank.rank: rank.manifest.parallel[axis][0] for rank in ranks}, ranks[0].manifest.parallel[axis][1]
    found = dict.fromkeys((rank.rank for rank in ranks), 0)
    is_tensor_parallel = ranks[0].manifest.parallel.get("tp", (0, 1))[1] == replica.size
    if len(ranks) > 1 and replica.format.records_modules and not is_tensor_parallel:
        roots = {rank.rank: _root_checksums(rank) for rank in ranks}
        # Ranks that are all given the same activations work side by side, and are no stages.
        is_side_by_side = len({given for given, _ in roots.values()}) == 1 and roots[ranks[0].rank][0]
        found = (
            found
            if is_side_by_side or "ep" in ranks[0].manifest.parallel
            else _by_modules(ranks) or _by_results(roots) or found
        )
    return found, max(found.values()) + 1


def _modules_of(rank: RankReader) -> frozenset[str]:
    if not rank.format.records_modules:
        first_step = rank.read_step(min(rank.segments))[0]
        return frozenset(item.entry.module for item in first_step if item.entry.module)
    # Ranks differ in their experts without being stages.
    real = (each for each in rank.manifest.modules if each.module_class not in _STAND_INS)
    return frozenset(each.path for each in real if not (is_one_expert(each.path) or _NESTED.search(each.path)))


def _layers_of(rank: RankReader) -> _Layers:
    layers: _Layers = defaultdict(set)
    is_needed = rank.format.records_modules or any(axis in rank.manifest.parallel for axis in _AXES)
    for layer in filter(None, map(_LAYER.match, _modules_of(rank) if is_needed else ())):
        layers[layer[1]].add(int(layer[2]))
    return layers


def _overlap(sets: Iterable[set[int]]) -> bool:
    sets = list(sets)
    return sum(map(len, sets)) > len(set().union(*sets))


def _by_modules(ranks: Sequence[RankReader]) -> dict[int, int] | None:
    held = {rank.rank: _modules_of(rank) for rank in ranks}
    kinds = list(dict.fromkeys(held.values()))
    if len(kinds) == 1 or kinds[0] < kinds[-1] or kinds[-1] < kinds[0]:
        return None
    # Middle stages with their own numbering look alike, and each is as wide as the first.
    width = sum(modules == kinds[0] for modules in held.values())
    if list(held.values())[:width] == [kinds[0]] * width:
        return {rank: index // width for index, rank in enumerate(held)}
    return {rank: kinds.index(modules) for rank, modules in held.items()}


def _root_checksums(rank: RankReader) -> tuple[frozenset[str | None], frozenset[str | None]]:
    """The checksums of the activations that the root was given in the first step, and of those it returned."""
    entries = [item.entry for item in rank.read_step(0)[0] if item.entry.shape and epsilon(item.entry.dtype or "")]
    given, results = (
        frozenset(e.checksum or repr(e.stats) for e in entries if e.is_of_root(kind)) for kind in ("input", "output")
    )
    return given, results


def _by_results(roots: dict[int, tuple[frozenset[str | None], frozenset[str | None]]]) -> dict[int, int] | None:
    stages: dict[int, int] = {}
    made: dict[str | None, int] = {}
    for rank, (given, results) in roots.items():
        stages[rank] = stage = max((made[each] + 1 for each in given if each in made), default=0)
        made.update(dict.fromkeys(results - given, stage))
    return stages if any(stages.values()) else None
