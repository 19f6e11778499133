"""Finds the dtype whose rounding a value may show. A value is no more precise than what it was computed from."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence

from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.matching import Pair
from dumpd.store.format.dtypes import epsilon

_BFLOAT16_EPSILON = 2.0**-7


class Precision:
    """The dtypes that two runs compute in."""

    def __init__(self, *sides: Side) -> None:
        runs = [[rank for replica in side.replicas for rank in replica.ranks] for side in sides]
        setups = [rank.setup_beside(others) for run, others in zip(runs, runs[::-1], strict=True) for rank in run]
        weights = {next(filter(epsilon, setup.get("dtypes", ())), None) for setup in setups}
        # TF32 has float16's mantissa.
        tf32 = ("float16" for each in setups if "cuda" in each.get("devices", ()) and each.get("tf32_matmul"))
        self.working = coarsest([*map(_carried, weights), *tf32])
        self.is_alike = len(weights) == 1
        """Whether both runs hold their weights in one dtype."""
        self._is_wide = all(setup.get("dtypes") == ["float32"] for setup in setups)
        self.is_training = any(setup.get("training") for setup in setups)
        buffers = {coarsest(setup.get("buffer_dtypes", ())) for setup in setups}
        self.buffer_spacing = (epsilon(coarsest(buffers) or "") or 0.0) if len(buffers) > 1 else 0.0
        """The spacing of the buffers' dtype if only one run has rounded its buffers, as `model.to(dtype)` does."""
        self._known: dict[Hashable, str | None] = {}

    def of(self, pair: Pair, activations: str | None = None) -> str | None:
        """The coarsest dtype that went into the pair, given the coarsest of the `activations` so far.

        It is None for integers, which must be exact even against floats.
        """
        target, baseline = pair.entry, pair.bundles[-1].entry
        dtypes, autocast = (target.dtype or "", baseline.dtype or ""), (target.autocast, baseline.autocast)
        activations = None if target.kind == "manual" else activations
        if (key := (dtypes, autocast, activations, target.module is None)) not in self._known:
            self._known[key] = self._of(*key)
        return self._known[key]

    def _of(
        self, dtypes: Sequence[str], autocast: Sequence[str | None], activations: str | None, is_dumped: bool
    ) -> str | None:
        if not all(map(epsilon, dtypes)):
            return None
        # Where all weights are float32, 16 bits in one run alone are a stray cast, which earns no wider limit.
        if self._is_wide and not is_dumped and not any(autocast) and self.working in dtypes:
            dtypes = [dtype for dtype in dtypes if dtype not in ("float16", "bfloat16")]
        return coarsest([*dtypes, *autocast, self.working, activations])

    def carried(self, activations: str | None, dtype: str | None) -> str | None:
        return coarsest([activations, _carried(dtype)])


def is_coarse(dtype: str | None) -> bool:
    """Whether it has 16 bits or fewer."""
    return (epsilon(dtype or "") or 0.0) > 1e-5


@functools.lru_cache(maxsize=256)
def rounding(dtype: str | None, terms: int = 0) -> float:
    """The relative error that rounding adds in one operator, which sums over `terms` terms."""
    spacing = min(epsilon(dtype or "") or 0.0, 4 * _BFLOAT16_EPSILON)
    # 16-bit kernels accumulate in float32, so only their result is rounded.
    return spacing / 2 if is_coarse(dtype) else spacing * max(12, math.sqrt(terms) / 2)


def model_rounding(dtype: str | None) -> float:
    """The relative error that rounding builds up over a whole model."""
    spacing = epsilon(dtype or "") or 0.0
    return 16 * min(spacing, _BFLOAT16_EPSILON) if is_coarse(dtype) else 256 * spacing


def coarsest(dtypes: Iterable[str | None]) -> str | None:
    return _coarsest(tuple(dtypes))


@functools.lru_cache(maxsize=256)
def _coarsest(dtypes: tuple[str | None, ...]) -> str | None:
    spacings = {dtype: spacing for dtype in dtypes if dtype and (spacing := epsilon(dtype))}
    return max(spacings, key=spacings.__getitem__, default=None)


def _carried(dtype: str | None) -> str | None:
    """The dtype that later values inherit.

    An 8-bit float counts as bfloat16, since its own spacing would excuse any difference.
    """
    return "bfloat16" if dtype and dtype.startswith("float8") else dtype
