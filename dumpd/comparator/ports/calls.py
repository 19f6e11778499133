"""What the order of a step's values shows of its calls: which results each value goes into."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dumpd.comparator.pairing.bundles import Bundle, encoded
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.store.format.dtypes import epsilon


class Key(NamedTuple):
    """Tells a bundle from the others of its side, and is the same in every step."""

    name: str
    turn: int = 0
    tags: bytes = b""
    is_encoders: bool = False


def key_of(bundle: Bundle) -> Key:
    return Key(bundle.entry.name, bundle.turn, encoded(bundle.tags), bundle.is_encoders)


def results_around(bundles: Sequence[Bundle], tree: ModuleTree) -> Iterator[tuple[Bundle, list[list[Bundle]]]]:
    """Yields each bundle, the last one first, with the outputs of the calls that it goes into, the innermost first."""
    outputs: dict[str, list[Bundle]] = {}
    callers: dict[str, str | None] = {}
    for bundle in reversed(bundles):
        entry = bundle.entry
        module, around, seen = entry.parent if entry.kind == "output" else entry.module, [], set()
        if entry.module is not None and entry.kind in ("input", "output"):
            callers[entry.module] = entry.parent
        while module is not None and module not in seen:
            seen.add(module)
            around += [outputs[module]] if module in outputs else []
            module = (
                callers[module] if module in callers else info.parent if (info := tree.modules.get(module)) else None
            )
        yield bundle, around
        if entry.kind == "output" and entry.module is not None:
            known = outputs.get(entry.module, [])
            outputs[entry.module] = [bundle, *(each for each in known if each.call == bundle.call)]


def results_of(bundles: Sequence[Bundle]) -> list[Bundle]:
    """The tensors that a step ends in, the main one first. An engine may run its head after the root has returned."""
    outputs = [each for each in bundles if each.entry.kind == "output" and each.entry.is_tensor]
    own = [each for each in outputs if each.entry.module == ""]
    later = outputs[outputs.index(own[-1]) + 1 :] if own else []
    last = [each for each in later if each.entry.module == later[-1].entry.module]
    return sorted(last or own, key=lambda each: not (epsilon(each.entry.dtype or "") and each.entry.shape))
