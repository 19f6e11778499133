"""Follows a weight through the Triton kernel that casts it, as under autocast on a GPU."""

import functools
import re
from collections.abc import Iterable, Mapping

from torch import Tensor

from dumpd.agent.runtime import torch_private_dispatch as dispatch

_TO_FLOAT = r"\.to\(tl\.b?float(?:16|32|64)\)"
_LOAD = re.compile(rf"tl\.load\((in_ptr\d+) \+ ([^,]*),[^()]*\)(?:{_TO_FLOAT})?")
_CAST = re.compile(rf"(tmp\d+){_TO_FLOAT}")
_STORE = re.compile(r"tl\.store\((out_ptr\d+) \+ ([^,]*), (tmp\d+),")


class Casts:
    """The copies that one run of a graph has made. It holds none of their memory, which the graph reuses."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[int, int, object]] = {}
        """For each storage: the copy's address, its source's, and what keeps a new storage from getting this key."""

    def __bool__(self) -> bool:
        return bool(self._copies)

    def note_kernel(self, code: str, tensors: Mapping[str, Tensor]) -> None:
        self.forget(each for name, each in tensors.items() if not name.startswith("in_ptr"))
        for output, (given, is_in_order) in _copies_in(code).items():
            source, copy = tensors.get(given), tensors.get(output)
            if source is None or copy is None or source.numel() != copy.numel():
                continue
            if is_in_order or source.ndim > 2:  # A convolution's weight may go to channels last.
                known = copy.data_ptr(), source.data_ptr(), dispatch.pin_address(copy)
                self._copies[dispatch.storage_address(copy)] = known

    def forget(self, written: Iterable[Tensor]) -> None:
        for each in written if self._copies else ():
            self._copies.pop(dispatch.storage_address(each), None)

    def source_of(self, operand: Tensor) -> int | None:
        known = self._copies.get(dispatch.storage_address(operand)) if self._copies else None
        return known[1] if known and known[0] == operand.data_ptr() else None


@functools.lru_cache(maxsize=4096)
def _copies_in(code: str) -> dict[str, tuple[str, bool]]:
    """For each output that only repeats an input, gives that input and whether the elements keep their order."""
    loaded: dict[str, tuple[str, str] | None] = {}
    copies: dict[str, tuple[str, bool] | None] = {}
    for line in map(str.strip, code.splitlines()):
        name, _, value = line.partition(" = ")
        if store := _STORE.match(line):
            output, index, source = store[1], store[2], loaded.get(store[3])
            copies[output] = (source[0], source[1] == index) if source and output not in copies else None
        elif load := _LOAD.fullmatch(value):
            loaded[name] = load[1], load[2]
        else:
            loaded[name] = loaded.get(cast[1]) if (cast := _CAST.fullmatch(value)) else None
    return {output: source for output, source in copies.items() if source}
