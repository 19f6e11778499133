"""Lists the layouts that a pair of tensors may have, each with the trials that test it. No tensor is read here."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import msgspec

from dumpd.comparator.align.layouts.alignment import Alignment, Layout, Padding
from dumpd.comparator.align.layouts.plans import Plan, content_of, over_shards
from dumpd.comparator.align.tokens.aligner import Aligner
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.trials import Trial
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.readers.interface import Stored


class Candidate(msgspec.Struct, frozen=True, eq=False, gc=False):
    """One possible layout of a pair, with the trials that test it."""

    alignment: Alignment
    trials: list[Trial]
    """One for each rank, or each distinct copy, that is compared with the other run."""
    replicas: dict[str, list[Trial]]
    """For each side that holds the tensor more than once: its first copy against each copy that differs from it."""


class Candidates:
    """The candidates of one round's pairs. A model's layers repeat, so each layer reuses the first one's planning."""

    def __init__(self, round: Round) -> None:
        self._aligner = Aligner(round)
        self._likeliest: dict[Hashable, tuple[Candidate, list[Stored]]] = {}

    def of(self, baseline: Bundle, target: Bundle) -> Iterator[Candidate]:
        """Yields them likeliest first. Raises `UnalignedError`, `NoCommonRowsError` or a `DumpdError`."""
        is_in_a_layer = in_any_layer(target.entry.name) != target.entry.name and not target.is_encoders
        form = (_form_of(baseline), _form_of(target)) if is_in_a_layer else None
        shards = baseline.shards + target.shards
        if known := self._likeliest.get(form):
            yield _moved(known[0], dict(zip(known[1], shards, strict=True)))
        for located in itertools.islice(self._aligner.alignments(baseline, target), bool(known), None):
            candidate = _candidate(*located)
            if form:
                self._likeliest.setdefault(form, (candidate, shards))
            yield candidate


def _candidate(alignment: Alignment, tokens: list[Tokens | None]) -> Candidate:
    of_copy: dict[Plan, Tokens | None] = {}
    for layout in (alignment.baseline, alignment.target):
        of_copy.update(zip(layout.copies, itertools.cycle(tokens)))

    def trial(left: Plan, right: Plan) -> Trial:
        return Trial(left, right, of_copy[right])

    replicas = {}
    for side, layout in (("baseline", alignment.baseline), ("target", alignment.target)):
        if is_replicated(alignment, side):
            first, *rest = distinct_copies(layout)
            replicas[side] = [trial(first, copy) for copy in rest]
    return Candidate(alignment, list(itertools.starmap(trial, _plans_to_compare(alignment))), replicas)


def is_replicated(alignment: Alignment, side: str) -> bool:
    """Whether that side's copies of the tensor are meant to be equal."""
    own, other = (alignment.baseline, alignment.target)[:: 1 if side == "baseline" else -1]
    # Where ranks are compared one by one, only equal copies on the other side show that.
    return len(own.copies) > 1 and not (alignment.rank_by_rank and len(distinct_copies(other)) > 1)


def distinct_copies(layout: Layout) -> Sequence[Plan]:
    """The first of each group of copies that are equal bit for bit."""
    if len(layout.copies) == 1:
        return layout.copies
    first_of_each: dict[object, Plan] = {}
    for copy in layout.copies:
        first_of_each.setdefault(content_of(copy), copy)
    return list(first_of_each.values())


def _plans_to_compare(alignment: Alignment) -> list[tuple[Plan, Plan]]:
    if alignment.rank_by_rank:
        return list(zip(alignment.baseline.copies, alignment.target.copies, strict=True))
    baselines, targets = distinct_copies(alignment.baseline), distinct_copies(alignment.target)
    return [(baselines[0], copy) for copy in targets] + [(copy, targets[0]) for copy in baselines[1:]]


def _form_of(bundle: Bundle) -> Hashable:
    """All that planning may look at. Of the values, that is only which shards are equal bit for bit."""
    first = bundle.entry
    form: list[Hashable] = [in_any_layer(first.name), first.kind, first.of, first.role, first.module is None]
    form += bundle.dims, bundle.lacks_ranks
    if bundle.replica.size == 1 and not first.placements:
        return *form, first.dtype, *[(shard.step, shard.entry.shape) for shard in bundle.shards], _is_constant(bundle)
    contents: dict[str | None, int] = {}
    for shard in bundle.shards:
        entry = shard.entry
        form += shard.rank, shard.step, entry.dtype, entry.shape, entry.placements, tuple(shard.parallel.items())
        form.append(contents.setdefault(entry.checksum, len(contents)))
    return tuple(form)


def _is_constant(bundle: Bundle) -> bool:
    return all(shard.entry.checksum == bundle.entry.checksum for shard in bundle.shards)


def _moved(candidate: Candidate, shards: Mapping[Stored, Stored]) -> Candidate:
    """The same candidate for another pair of the same form. `shards` gives each shard's counterpart in that pair."""
    old, plans = candidate.alignment, dict[Plan, Plan]()

    def layout(own: Layout) -> Layout:
        for copy in own.copies:
            plans[copy] = over_shards(copy, shards)
        padding = [Padding(over_shards(it.plan, shards), it.kept, it.is_declared, it.is_slight) for it in own.padding]
        return msgspec.structs.replace(own, copies=tuple(map(plans.__getitem__, own.copies)), padding=tuple(padding))

    def trials(own: list[Trial]) -> list[Trial]:
        return [Trial(plans[each.baseline], plans[each.target], each.tokens) for each in own]

    alignment = msgspec.structs.replace(old, baseline=layout(old.baseline), target=layout(old.target))
    replicas = {side: trials(apart) for side, apart in candidate.replicas.items()}
    return Candidate(alignment, trials(candidate.trials), replicas)
