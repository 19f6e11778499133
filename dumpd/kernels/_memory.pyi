from collections.abc import Callable
from typing import Any

from dumpd.kernels import PlainMemory

def finder(
    exchange: object,
    dtype_names: dict[int, str],
    is_negated: Callable[[Any], bool],
    storage_of: Callable[[Any], Any],
    start_of: Callable[[Any], int],
    size_of: Callable[[Any], int],
    /,
) -> Callable[[Any], PlainMemory | None] | None:
    """Makes the function, or returns None for an unknown version of DLPack.

    `exchange` is the capsule of its exchange API. A dtype's key is its code there times 256, plus its bits.
    """
