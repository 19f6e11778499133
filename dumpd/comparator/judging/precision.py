"""A value is no more precise than the weights, the constants and the activations that it was computed from."""

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judging.lineage import Origin
from dumpd.comparator.judging.noise import NONE, Noise
from dumpd.comparator.judging.tolerance import coarsest
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.matching import Pair
from dumpd.store.dtypes import epsilon
from dumpd.store.roles import role_by_name


class Precision:
    def __init__(self, *sides: Side) -> None:
        setups = [rank.manifest.setup for side in sides for replica in side.replicas for rank in replica.ranks]
        weights = {next(filter(epsilon, setup.get("dtypes", ())), None) for setup in setups}
        # TF32 has float16's mantissa.
        tf32 = ("float16" for each in setups if "cuda" in each.get("devices", ()) and each.get("tf32_matmul"))
        self.working = coarsest([*map(_carried, weights), *tf32])
        self.is_alike = len(weights) == 1
        """Whether both runs hold their weights in one dtype."""
        self._is_wide = all(setup.get("dtypes") == ["float32"] for setup in setups)
        self.is_training = any(setup.get("training") for setup in setups)
        buffers = {coarsest(setup.get("buffer_dtypes", ())) for setup in setups}
        self._buffer_spacing = (epsilon(coarsest(buffers) or "") or 0.0) if len(buffers) > 1 else 0.0

    def of(self, pair: Pair, activations: str | None = None) -> str | None:
        """None for integers, which are exact, also against floats."""
        own = [bundle.entry.dtype or "" for bundle in pair.bundles]
        if not all(map(epsilon, own)):
            return None
        autocast = [bundle.entry.autocast for bundle in pair.bundles]
        # Where all weights are wide, 16 bits in one run alone are a stray cast, and no allowance for it.
        if self._is_wide and pair.entry.module is not None and not any(autocast) and self.working in own:
            own = [dtype for dtype in own if dtype not in ("float16", "bfloat16")]
        return coarsest([*own, *autocast, self.working, None if pair.entry.kind == "manual" else activations])

    def carried(self, activations: str | None, dtype: str | None) -> str | None:
        return coarsest([activations, _carried(dtype)])

    def from_positions(self, origin: Origin, round: Round) -> Noise:
        """`model.to(dtype)` also rounds rotary frequencies, and a position multiplies their error."""
        names = (each.pair.entry.alias or each.pair.entry.name for each in origin.sources)
        if not (self._buffer_spacing and origin.is_leaf and "positions" in map(role_by_name, names)):
            return NONE
        last = max((int(batch.position.max(initial=0)) for batch in round.target_batches), default=0)
        error = self._buffer_spacing * last / 64
        return Noise(error, error, error)


def _carried(dtype: str | None) -> str | None:
    """An 8-bit float's own spacing would excuse any difference in what is computed from it."""
    return "bfloat16" if dtype and dtype.startswith("float8") else dtype
