"""What a capture's manifests recorded of its modules: who holds whom, and the shapes of their weights."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable

from dumpd.comparator.model.names import in_any_layer
from dumpd.store.completeness import Replica, fused_modules
from dumpd.store.format.records import Entry, ModuleInfo

Shape = tuple[int, ...]

_WIDEST_KERNEL = 7
"""A convolution's weight has three dimensions too, and is no stack of experts."""


class ModuleTree:
    """The modules of one run, over all its ranks."""

    def __init__(self, replicas: Iterable[Replica]) -> None:
        ranks = [rank for replica in replicas for rank in replica.ranks]
        self.modules = {module.path: module for rank in ranks for module in rank.manifest.modules}
        self.idle = {path for rank in ranks if rank.end for path in rank.end.never_ran}
        """The paths of the modules that were selected and never ran."""
        self.fused = fused_modules(ranks)
        """The paths of those that a compiler fused with their neighbours."""
        self.hidden: dict[str, int] = {}
        """For a module that stands for many which the other implementation lacks: how many."""
        self.children: dict[str | None, set[str]] = defaultdict(set)
        for module in self.modules.values():
            self.children[module.parent].add(module.path)
        self.weight_shapes = {shape for module in self.modules.values() for shape in module.weights.values()}
        # Pipeline stages may each number their layers from 0.
        self._in_any_layer = {(in_any_layer(path), each.module_class): each for path, each in self.modules.items()}
        self._affine = {path for path, module in self.modules.items() if self._is_affine(module)}
        self.expert_counts = functools.cache(self._expert_counts)

    @functools.cached_property
    def has_experts(self) -> bool:
        """Whether a layer holds several experts, among which a router may choose."""
        return any(self.expert_counts(path) for path, module in self.modules.items() if module.layer_id is not None)

    def is_in_a_layer(self, path: str) -> bool:
        return path in self.modules and self.modules[path].layer_id is not None

    def is_a_mixture(self, path: str) -> bool:
        """Whether it holds experts. A list of layers looks like one of experts, but lies in no layer."""
        return bool(self.expert_counts(path)) and (self.is_in_a_layer(path) or not self._holds_layers(path))

    def info_of(self, entry: Entry) -> ModuleInfo | None:
        path = entry.module or ""
        return self.modules.get(path) or self._in_any_layer.get((in_any_layer(path), entry.module_class or ""))

    def weights_of(self, entry: Entry) -> list[Shape]:
        return list(info.weights.values()) if (info := self.info_of(entry)) else []

    def is_affine(self, entry: Entry) -> bool:
        """Whether its module is one operator with weights, such as a linear, an embedding or a norm."""
        return (info := self.info_of(entry)) is not None and info.path in self._affine

    def is_convolution(self, entry: Entry) -> bool:
        """Whether its module's weights are those of a convolution over images or volumes, with or without a bias."""
        return sorted(map(len, self.weights_of(entry))) in ([4], [1, 4], [5], [1, 5])

    def _is_affine(self, info: ModuleInfo) -> bool:
        if self.children.get(info.path, set()) - self.idle:
            return False
        # A capture that records no shapes cannot rule it out.
        if not self.weight_shapes:
            return True
        dims = [len(shape) for shape in info.weights.values()]
        return 0 < len(dims) <= 2 and max(dims) <= 2 and dims.count(2) <= 1

    def _holds_layers(self, path: str) -> bool:
        return any(self.is_in_a_layer(each) or self._holds_layers(each) for each in self.children.get(path, ()))

    def _holds_matrices(self, path: str) -> bool:
        own = any(len(shape) == 2 for shape in self.modules[path].weights.values()) or not self.weight_shapes
        return own or any(map(self._holds_matrices, self.children.get(path, ())))

    def _expert_counts(self, path: str | None) -> set[int]:
        """How many experts a module holds at any depth, as stacked weights or as a list of children of one class."""
        stacks = self.modules[path].weights.values() if path in self.modules else ()
        children = self.children.get(path, set())
        alike = (self.modules[child] for child in children if child[-1:].isdecimal() and self._holds_matrices(child))
        classes = Counter((each.module_class, *each.weights.values()) for each in alike)
        counts = {shape[0] for shape in stacks if len(shape) == 3 and min(shape[1:]) > _WIDEST_KERNEL} | set(
            classes.values()
        )
        return counts.union(*map(self.expert_counts, children)) - {1}
