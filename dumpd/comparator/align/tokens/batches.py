"""Splits a step's tokens into batches. Each group of ranks that ran tokens of its own has one."""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from dumpd.comparator.align.layouts.folds import Fold
from dumpd.comparator.align.layouts.inference import LayoutHints
from dumpd.comparator.align.layouts.plans import joined
from dumpd.comparator.align.tokens.media import Media, are_near
from dumpd.comparator.align.tokens.metadata import TokenMetadata
from dumpd.comparator.align.tokens.runs import Run, find_runs, positions_of, stated_positions
from dumpd.comparator.pairing.bundles import Place, Side
from dumpd.store.format.dtypes import Array

TokenSharding = Literal["apart", "natural", "zigzag"]
"""How ranks that were given different ids relate: each has its own batch, or they are shards of one."""

_DATA_AXES = ("dp", "attn_dp", "ddp", "fsdp", "dp_shard", "dp_replicate", "data")
_CONTEXT_AXES = ("cp", "attn_cp", "sp", "context")


@dataclass(eq=False)
class Batch:
    """The tokens that one group of ranks ran in one step. Its arrays have one element for each token, row by row."""

    place: Place
    ranks: set[int]
    grid: tuple[int, int]
    """The batch's numbers of rows and of columns. Packed tokens are one row."""
    runs: list[Run]
    ids: Array | None = None
    has_cache: bool = False
    mask_width: int | None = None
    hints: LayoutHints = field(default_factory=LayoutHints)
    stated: Array | None = None
    """The positions that the model was given, with a row for each rotary axis."""
    logit_owners: Array | None = None
    """For each row of the logits, the run whose last token it is for, where the engine says so."""
    has_other_rows: bool = False
    """Whether the root was given other floats with as many rows, such as latents, so that a shape proves less."""
    offset: int = 0
    """Where its tokens begin among all of the step's."""
    tokens_in_step: int = 0
    encoder: "Batch | None" = None
    """The source text of an encoder-decoder, with a run for each of this batch's."""
    media: list[Media] = field(default_factory=list)
    key_columns: Array | None = None
    """Where the mask has holes, as after a prefill that was padded on the right: each run's columns by position."""
    is_decoders: bool = False
    is_encoding: bool = False
    """Whether an encoder-decoder's encoder was given its input in this step."""

    def __post_init__(self) -> None:
        self.size = self.grid[0] * self.grid[1]
        self.tokens_in_step = self.tokens_in_step or self.size
        self.is_real = np.zeros(self.size, bool)
        """False for padding."""
        self.position = np.zeros(self.size, np.int32)
        """Each token's position in its sequence. It is final once the runs have been linked."""
        self.sequence = np.zeros(self.size, np.int32)
        """The index of each token's run."""
        self.sequence_ids = np.zeros(self.size, np.int64)
        """A number that the tokens of one sequence share over all steps, once the runs have been linked."""
        for number, run in enumerate(self.runs):
            self.position[run.tokens], self.sequence[run.tokens] = (run.start or 0) + np.arange(len(run.tokens)), number
            self.is_real[run.tokens] = True

    def split_runs(self, are_all_ends: Callable[[range], bool]) -> None:
        """Requests that decode at neighbouring positions look like one run. `are_all_ends` says where they are."""
        runs: list[Run] = []
        for run in self.runs:
            starts = range(run.start or 0, (run.start or 0) + len(run.tokens))
            if run.is_inferred and run.request is None and len(starts) > 1 and are_all_ends(starts):
                runs += (replace(run, tokens=run.tokens[at : at + 1], start=start) for at, start in enumerate(starts))
            else:
                runs.append(run)
        if len(runs) > len(self.runs):
            self.runs = runs
            self.__post_init__()

    @property
    def slot(self) -> Array:
        """The column at which each token's own key lies in its row of an attention matrix."""
        columns = np.arange(self.size) % max(1, self.grid[1])
        if self.mask_width is not None:
            return columns + self.mask_width - self.grid[1]
        return columns if len(self.runs) > self.grid[0] else self.position

    def slots_before(self, tokens: Array, back: Array) -> Array:
        """The columns of the keys that lie `back` positions from these tokens' own. The arrays broadcast."""
        if self.key_columns is None:
            return np.asarray(self.slot[tokens] + back)
        positions = np.clip(self.position[tokens] + back, 0, self.key_columns.shape[1] - 1)
        return np.asarray(self.key_columns[self.sequence[tokens], positions])

    @functools.cached_property
    def width(self) -> int:
        """How many columns an attention matrix has, if it has a key for every token so far. Ask it after linking."""
        return self.mask_width or int(self.slot.max()) + 1

    @property
    def begins_a_sequence(self) -> bool:
        return not all(self.position[run.tokens[0]] for run in self.runs)

    @functools.cached_property
    def form(self) -> Hashable:
        """Equal for batches whose tensors, if they have one shape, hold their tokens in the same way."""
        owners = None if self.logit_owners is None else self.logit_owners.tobytes()
        padding = self.is_real.tobytes(), self.has_other_rows, self.encoder and self.encoder.form
        return (
            self.grid,
            len(self.runs),
            frozenset(self.ranks),
            self.offset,
            self.tokens_in_step,
            self.hints,
            owners,
            padding,
        )

    def media_rows(self, media: Media) -> list[range] | None:
        """For each run, its rows of an encoder's input, if the ids show that.

        An image stands in the text as one id over and over, so each run has a share of the rows by its count of that.
        """
        count, ids = len(media.sketches), [] if self.ids is None else [self.ids[run.tokens] for run in self.runs]
        repeated = Counter(token for own in ids for token in own[1:][own[1:] == own[:-1]].tolist())
        shares = np.ones(len(self.runs), np.int64)
        if repeated and not self.is_decoders:
            shares = np.array([np.count_nonzero(own == repeated.most_common(1)[0][0]) for own in ids])
        ends, rests = np.divmod(np.cumsum(shares) * count, shares.sum())
        return None if rests.any() else list(itertools.starmap(range, itertools.pairwise([0, *ends.tolist()])))

    def has_the_inputs_of(self, other: "Batch") -> bool:
        """For a batch that is like the other: whether its ids, positions, source texts and images are the same."""
        if self.ids is None or other.ids is None or not np.array_equal(self.ids[self.is_real], other.ids[self.is_real]):
            return False
        if (
            self.stated is not None
            and other.stated is not None
            and (self.stated[0] != other.stated[0])[self.is_real].any()
        ):
            return False
        if (
            self.encoder
            and other.encoder
            and self.is_encoding == other.is_encoding
            and not self.encoder.has_the_inputs_of(other.encoder)
        ):
            return False
        both = zip(self.media, other.media, strict=False)
        return all(a.shape != b.shape or are_near(a.sketches, b.sketches).all() for a, b in both)

    def is_like(self, other: "Batch") -> bool:
        widths = {self.mask_width, other.mask_width} - {None}
        if self.encoder and other.encoder and not self.encoder.is_like(other.encoder):
            return False
        return self.grid == other.grid and len(widths) < 2 and np.array_equal(self.is_real, other.is_real)


def token_shardings(steps: Sequence[list[TokenMetadata]]) -> list[TokenSharding]:
    """The ways in which ranks with different ids may relate, likeliest first."""
    group = next((group for step in steps for group in _data_groups(step) if len(_shards(group)) > 1), None)
    if group is None:
        return ["apart"]
    if (dims := group[0].dims) and (dim := dims.token_dim) is not None and dims.dims[dim].shardings:
        return ["zigzag" if any("zigzag" in each.qualifiers for each in dims.dims[dim].shardings) else "natural"]
    orders: list[TokenSharding] = ["zigzag", "natural"]
    # Shards of one batch, once joined, count up from 0.
    for order in orders:
        whole = _joined(_shards(group), order)
        if whole and (positions := positions_of(whole)) is not None:
            is_counting = ((np.diff(positions) == 1) | (positions[:, 1:] == 0)).all() and not positions[:, 0].any()
            is_cut = any((own := positions_of(shard)) is not None and own[:, 0].any() for shard in _shards(group))
            if is_counting and is_cut:
                return [order, "apart"]
    return [*orders, "apart"] if _context_axes(group[0]) else ["apart", *reversed(orders)]


def batches_of(side: Side, place: Place, metadata: list[TokenMetadata], sharding: TokenSharding) -> list[Batch]:
    batches: list[Batch] = []
    for group in _data_groups(metadata):
        shards = _shards(group)
        if len(shards) > 1 and sharding != "apart" and (whole := _joined(shards, sharding)):
            batches.append(_batch(place, whole, group, sharding == "zigzag"))
            continue
        by_content: dict[Hashable, list[TokenMetadata]] = defaultdict(list)
        for each in group:
            by_content[each.content].append(each)
        batches += (_batch(place, alike[0], alike, None) for alike in by_content.values())
    _add_other_ranks(side, place, batches, metadata)
    batches, offset = [batch for batch in batches if batch.size], 0
    for batch in batches:
        batch.offset, offset = offset, offset + batch.size
    for batch in batches:
        batch.tokens_in_step = offset
    return batches


def _batch(place: Place, metadata: TokenMetadata, group: list[TokenMetadata], zigzag: bool | None) -> Batch:
    runs, mask = find_runs(metadata)
    mask_width = None if mask is None else mask.shape[1]
    rows, columns = metadata.ids.shape
    hints = LayoutHints(tuple(len(run.tokens) for run in runs) if rows == 1 else (), zigzag)
    ranks = {each.rank for each in group}
    stated = None if (stated := stated_positions(metadata)) is None else stated.reshape(len(stated), -1)
    flat = metadata.ids.reshape(-1)
    owners = metadata.arrays.get("logit_owners")
    owners = owners if owners is not None and set(owners.tolist()) <= set(range(len(runs))) else None
    batch = Batch(place, ranks, (rows, columns), runs, flat, metadata.has_cache, mask_width, hints, stated, owners)
    batch.has_other_rows, batch.media, batch.is_encoding = metadata.has_other_rows, metadata.media, metadata.is_encoding
    if mask is not None and len(runs) == rows and (np.count_nonzero(np.diff(mask, prepend=False), axis=1) > 2).any():
        batch.key_columns = np.argsort(~mask, axis=1, kind="stable")
    batch.is_decoders = metadata.is_decoders
    if metadata.encoder and len((encoder := _batch(place, metadata.encoder, group, None)).runs) == len(runs):
        batch.encoder, encoder.ranks = encoder, ranks
    return batch


def _data_place(parallel: Mapping[str, tuple[int, int]]) -> Hashable:
    return tuple(parallel.get(axis) for axis in _DATA_AXES)


def _data_groups(metadata: list[TokenMetadata]) -> Iterator[list[TokenMetadata]]:
    """Data-parallel ranks that were all given the same batch are replicas like any others."""
    is_one_batch = len({each.content for each in metadata}) == 1
    groups: dict[Hashable, list[TokenMetadata]] = defaultdict(list)
    for each in metadata:
        groups[None if is_one_batch else _data_place(each.parallel)].append(each)
    yield from groups.values()


def _context_axes(metadata: TokenMetadata) -> list[str]:
    dims = metadata.dims
    if dims and (dim := dims.token_dim) is not None and dims.dims[dim].shardings:
        return [each.axis for each in dims.dims[dim].shardings if each.axis in metadata.parallel]
    return [axis for axis in _CONTEXT_AXES if metadata.parallel.get(axis, (0, 1))[1] > 1][:1]


def _shards(group: list[TokenMetadata]) -> list[TokenMetadata]:
    """The metadata of one rank for each part of the ids, in the order of the parts."""
    by_content = {each.content: each for each in group}
    if len(by_content) > 1 and (axes := _context_axes(group[0])):
        by_place = {tuple(each.parallel.get(axis, (0, 1))[0] for axis in axes): each for each in group}
        if len(by_place) >= len(by_content):
            return [by_place[place] for place in sorted(by_place)]
    return list(by_content.values())


def _joined(shards: list[TokenMetadata], order: TokenSharding) -> TokenMetadata | None:
    first = shards[0]
    widths = [shard.ids.shape[1] for shard in shards]
    ends, lengths = first.arrays.get("ends"), first.arrays.get("lengths")
    packed = np.diff(ends.reshape(-1)) if ends is not None else lengths
    sequences = tuple(packed.reshape(-1).tolist()) if packed is not None and len(first.ids) == 1 else ()
    with contextlib.suppress(ValueError):
        fold = Fold(len(shards), "join", 1, zigzag=order == "zigzag", sequences=sequences if order == "zigzag" else ())
        slices, arrays = fold.slices(widths), dict(first.arrays)
        for key in ("positions", "mask"):
            parts = [positions_of(shard) if key == "positions" else shard.arrays.get(key) for shard in shards]
            if all(
                part is not None and part.shape == shard.ids.shape for part, shard in zip(parts, shards, strict=True)
            ):
                arrays[key] = joined([part for part in parts if part is not None], 1, slices)
        return replace(first, ids=joined([shard.ids for shard in shards], 1, slices), arrays=arrays)
    return None


def _add_other_ranks(side: Side, place: Place, batches: list[Batch], metadata: list[TokenMetadata]) -> None:
    """Adds the ranks that saw no ids. A later pipeline stage runs the batch of its counterpart in the first stage."""
    stages = side.stages[place.replica].of_rank
    by_stage: dict[int, list[int]] = defaultdict(list)
    for number, stage in stages.items():
        by_stage[stage].append(number)
    batch_of = {rank: batch for batch in batches for rank in batch.ranks}
    by_data_place = {_data_place(each.parallel): batch_of[each.rank] for each in metadata}
    for rank in (rank for rank in place.replica.ranks if rank.rank not in batch_of):
        if len(by_data_place) == len(batches):
            batch = by_data_place.get(_data_place(rank.manifest.parallel), batches[0] if len(batches) == 1 else None)
        else:
            batch = batch_of.get(dict(zip(by_stage[stages[rank.rank]], by_stage[0], strict=False)).get(rank.rank, -1))
        if batch is not None:
            batch.ranks.add(rank.rank)
