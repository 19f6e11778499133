"""Gathers a replica's fingerprints under the names by which they pair."""

import math
from dataclasses import dataclass, field
from typing import cast

from dumpd.comparator.pairing.bundles import Side
from dumpd.core.errors import UnreadableError
from dumpd.core.wording import numbered
from dumpd.store.completeness import Replica
from dumpd.store.format.fingerprints import Fingerprint, Fingerprints
from dumpd.store.format.records import Entry
from dumpd.store.readers.interface import RankReader, Stored, TensorFile


@dataclass(eq=False)
class Weight:
    """One weight or buffer, as each rank of a replica held it."""

    name: str
    module: str
    module_class: str | None
    shards: list[Fingerprint] = field(default_factory=list)
    holders: list[RankReader] = field(default_factory=list)

    @property
    def first(self) -> Fingerprint:
        return self.shards[0]

    @property
    def has_only_columns(self) -> bool:
        """Whether only its columns' sums are known, as for a fused matrix whose rows a preset has split off."""
        return not self.first.is_vector and bool(self.first.data) and math.isnan(self.first.numbers()[0, 0])

    @property
    def ranks(self) -> list[int]:
        return [holder.rank for holder in self.holders]


class ReplicaWeights:
    """The fingerprints of one replica's weights and buffers, by the names under which they pair."""

    def __init__(self, side: Side, replica: Replica) -> None:
        self.replica = replica
        self.topology = side.topologies[replica]
        self.by_name: dict[str, Weight] = {}
        self.taken: dict[int, Fingerprints] = {}
        self.notes: list[str] = []
        lacking: dict[str, list[int]] = {}
        for rank in replica.ranks:
            try:
                if (found := rank.read_fingerprints()) is not None:
                    self._add(side, rank, found)
                elif rank.end and rank.end.no_fingerprints:
                    lacking.setdefault(f"{rank.end.no_fingerprints}.", []).append(rank.rank)
            except UnreadableError as error:
                lacking.setdefault(str(error), []).append(rank.rank)
        for reason, ranks in lacking.items():
            self.notes.append(
                f"The {side.label} lacks the weights' fingerprints of {numbered('rank', ranks)}: {reason}"
            )

    @property
    def has_every_rank(self) -> bool:
        return len(self.taken) == self.replica.size

    @property
    def main_dtype(self) -> str | None:
        """The dtype of most of the model's weights, selected or not."""
        return next(iter(self.replica.ranks[0].manifest.setup.get("dtypes") or ()), None)

    def _add(self, side: Side, rank: RankReader, found: Fingerprints) -> None:
        self.taken[rank.rank] = found
        classes = {each.path: each.module_class for each in rank.manifest.modules}
        # A scale is compared as part of the weight that it was multiplied into.
        scales = {(each.module, each.scale) for each in found.weights if each.scale}
        for shard in found.weights:
            if (shard.module, shard.key) not in scales:
                module = global_path(side, self.replica, rank, shard.module)
                name = f"{module}.{shard.key}" if module else shard.key
                if (weight := self.by_name.get(common := side.common_name(name))) is None:
                    weight = self.by_name[common] = Weight(name, module, classes.get(shard.module))
                weight.shards.append(shard)
                weight.holders.append(rank)


def global_path(side: Side, replica: Replica, rank: RankReader, path: str) -> str:
    """A module's path with the layer number that its tensors have in bundles."""
    if not (stages := side.stages[replica]).renumbers:
        return path
    stored = Stored(Entry(path, "param", 0, path), replica.name, rank.rank, 0, cast(TensorFile, None), {})
    return stages.with_global_layer(stored).entry.module or ""
