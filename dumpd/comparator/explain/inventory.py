"""The records that open a report: each side's ranks, and the tokens that it ran."""

from collections.abc import Callable, Iterator

from dumpd.comparator.align.tokens.rounds import Batches
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import InputIds, InputRow, RankInfo
from dumpd.comparator.pairing.bundles import Side

Decode = Callable[[list[int]], str]


def inventory(side: Side, batches: Batches, options: Options, decode: Decode | None) -> Iterator[RankInfo | InputIds]:
    ranks = []
    for replica in side.replicas:
        stages = side.stages[replica]
        for rank in replica.ranks:
            axes = {"pp": (stages.of_rank[rank.rank], stages.count)} if stages.count > 1 else {}
            places = {axis: f"{index}/{size}" for axis, (index, size) in {**axes, **rank.manifest.parallel}.items()}
            ranks.append({**places, "rank": rank.rank, **({"replica": replica.name} if len(side.replicas) > 1 else {})})
    yield RankInfo(side.label, [{"rank": row["rank"], **row} for row in ranks])
    rows = []
    for batch in (batch for place, held in batches.items() if options.covers(place.step) for batch in held):
        if batch.ids is not None:
            ids, positions = (each[batch.is_real].tolist() for each in (batch.ids, batch.position))
            text = decode(ids) if decode else None
            rows.append(InputRow(batch.place.step, min(batch.ranks), len(ids), ids, positions, text))
    if rows:
        yield InputIds(side.label, rows)
