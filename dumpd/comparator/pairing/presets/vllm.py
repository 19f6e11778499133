"""vLLM's Llama-family and GPT-2 models, under the names that transformers gives theirs.

Both sides leave out what the other never computes as a module's value. Whatever those feed is compared.
"""

import re
from collections.abc import Callable, Collection, Iterator

import msgspec

from dumpd.comparator.pairing.presets.derived import changed, lost, part, total, transposed
from dumpd.comparator.pairing.presets.derived_weights import columns_of, rows_of, transposed_matrix
from dumpd.comparator.pairing.presets.translation import TranslatedCapture
from dumpd.store.capture import Capture
from dumpd.store.format.fingerprints import Fingerprint
from dumpd.store.format.records import Entry, ModuleInfo
from dumpd.store.format.roles import last_word
from dumpd.store.readers.interface import Stored

NOTE = (
    "The serving engine's tensors are compared under transformers' names: fused projections are split, and deferred "
    "residuals added. "
    "Rotary tables, attention's own inputs and weights, and activation functions have no counterpart, "
    "and are checked through what they feed."
)

_FEEDS_NOTHING = "it has no counterpart, and the filter left out what it feeds"

SERVING_ENGINES = ("vllm", "sglang")
"""SGLang names and fuses its modules as vLLM does."""

_HEAD = "logits_processor"
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_LAYER = re.compile(r".*\.(layers|h)\.\d+")
_DEFERS = re.compile(r"Llama|Mistral|Mixtral|Qwen|Phi3|Gemma")
_VLLMS_OWN = re.compile(r".*\.((self_)?attn\.attn|rotary_emb|act_fn|act)(\..*)?")
_TRANSFORMERS_OWN = re.compile(r".*\.(rotary_emb|act_fn|act|drop|\w*dropout)")
_UNMATCHED_VALUE = re.compile(r".*\.(input\.position_embeddings\.\d|(self_)?attn\.output\.1)|\w+\.input\.input_ids")
_RESCALES = re.compile(r"Gemma|Granite|Cohere")
_RESCALED = ("model.embed_tokens.output", "lm_head.output")
"""In those families, one engine scales or caps these inside the module, and the other after it."""
_VOCABULARY_WEIGHT = re.compile(r"(.*\.(embed_tokens|wte)|lm_head)\.weight")
_QUERY_SIZED = ("attn.input.0", "attn.output", "o_proj.input.0")
_STORED_TRANSPOSED = re.compile(r".*\.h\.\d+\.\w+\.c_\w+\.weight")

Shapes = dict[str, tuple[int, ...]]
"""Of each module's `weight`, by its path."""
Sibling = Callable[[str], Stored | None]
"""Finds another tensor of the same step by its name."""


def modules_of(capture: Capture) -> list[ModuleInfo]:
    """The modules of all the capture's pipeline stages."""
    ranks = [rank for replica in capture.replicas[:1] for rank in replica.ranks]
    return list({module.path: module for rank in ranks for module in rank.manifest.modules}.values())


def is_served(capture: Capture) -> bool:
    return any(rank.manifest.engine in SERVING_ENGINES for each in capture.replicas[:1] for rank in each.ranks)


def across_engines(first: Capture, second: Capture) -> tuple[Capture, Capture]:
    """Translates both captures if exactly one has vLLM's layout of modules. Otherwise returns them as they are."""
    modules = modules_of(first), modules_of(second)
    if not all(modules) or is_served(first) == is_served(second):
        return first, second
    if is_served(second):
        return TranslatedCapture(first, _Trimmed(modules[1])), as_transformers(second, modules[0])
    return as_transformers(first, modules[1]), TranslatedCapture(second, _Trimmed(modules[0]))


def as_transformers(capture: Capture, theirs: Collection[ModuleInfo]) -> Capture:
    return TranslatedCapture(capture, _AsTransformers(modules_of(capture), theirs), NOTE)


class _Trimmed:
    """The translation of transformers' side. It only leaves out what vLLM never computes as a module's value."""

    def __init__(self, vllms: list[ModuleInfo]) -> None:
        self._rescaled = _rescaled_in(vllms)
        self._fused = [module.path for module in vllms if last_word(module.path) in _FUSED]

    def modules(self, own: list[ModuleInfo]) -> list[ModuleInfo]:
        return [module for module in own if not _TRANSFORMERS_OWN.fullmatch(module.path)]

    def step(self, stored: list[Stored], shard: int) -> list[Stored]:
        return [
            item
            for item in stored
            if not (_TRANSFORMERS_OWN.fullmatch(item.entry.module or "") or _UNMATCHED_VALUE.fullmatch(item.entry.name))
            and item.entry.name not in self._rescaled
        ]

    def fingerprints(self, own: list[Fingerprint], modules: list[ModuleInfo]) -> list[Fingerprint]:
        kept = {each.name: each for each in own if not _TRANSFORMERS_OWN.fullmatch(each.module)}
        for parent, _, word in (path.rpartition(".") for path in self._fused):
            parts = [found for each in _FUSED[word] if (found := kept.get(f"{parent}.{each}.weight")) and found.data]
            if len(parts) == len(_FUSED[word]) and {part.shape[1:] for part in parts} == {parts[0].shape[-1:]}:
                kept[f"{parent}.{word}.weight"] = columns_of(parts, parent, f"{word}.weight")
        return list(kept.values())


class _AsTransformers:
    """The translation of vLLM's side. It splits fused projections, adds deferred residuals, and renames the head."""

    def __init__(self, own: list[ModuleInfo], theirs: Collection[ModuleInfo]) -> None:
        self._their_words = {last_word(module.path) for module in theirs}
        self._body = next((each for each in own if each.path in ("model", "transformer")), own[0])
        self._is_known_to_defer = _DEFERS.search(own[0].module_class) is not None
        self._rescaled = _rescaled_in(own)

    def modules(self, own: list[ModuleInfo]) -> list[ModuleInfo]:
        modules = [msgspec.structs.replace(own[0], module_class=f"vllm.{own[0].module_class}")]
        shapes, head = _weight_shapes(own), next((each.weights for each in own if each.path == "lm_head"), {})
        for module in own[1:]:
            if module.path == _HEAD:
                modules.append(ModuleInfo("lm_head", "Linear", "", weights=head))
            elif module.path != "lm_head" and not _VLLMS_OWN.fullmatch(module.path):
                modules += _parts(module, paths, shapes) if len(paths := self._parts_of(module.path)) > 1 else [module]
        return modules

    def step(self, stored: list[Stored], shard: int) -> list[Stored]:
        by_name = {(item.entry.name, item.entry.call): item for item in stored}
        norms = (item.entry for item in stored if _is_norm(item.entry))
        defers = self._is_known_to_defer or any(entry.name.endswith("put.1") for entry in norms)
        logits = by_name.get((f"{_HEAD}.output", 0))
        items: list[Stored] = []
        unchecked: list[Stored] = []
        for item in stored:
            translated = list(self._translated(_unpadded(item, logits, shard), by_name, defers))
            items += (kept := [new for new in translated if new.entry.name not in self._rescaled])
            if any(new.entry.is_tensor and new.entry.selected for new in kept):
                unchecked = []
            elif _is_own_result(item.entry):
                unchecked.append(item)
        items += (lost(item, _FEEDS_NOTHING) for item in unchecked)
        # Each part of a fused module is called in turn: its input and its output, and then the next part's.
        first_seen: dict[object, int] = {}
        places = [
            first_seen.setdefault((item.entry.module, item.entry.call) if self._is_part(item.entry) else at, at)
            for at, item in enumerate(items)
        ]
        in_order = sorted(range(len(items)), key=places.__getitem__)
        return [changed(items[at], order=order) for order, at in enumerate(in_order)]

    def fingerprints(self, own: list[Fingerprint], modules: list[ModuleInfo]) -> list[Fingerprint]:
        shapes = _weight_shapes(modules)
        found: list[Fingerprint] = []
        for weight in (each for each in own if not _VLLMS_OWN.fullmatch(each.module)):
            if len(paths := self._parts_of(weight.module)) > 1:
                found += _split_weight(weight, paths, shapes)
            else:
                is_transposed = len(weight.shape) == 2 and _STORED_TRANSPOSED.fullmatch(weight.name)
                found.append(transposed_matrix(weight) if is_transposed else weight)
        return found

    def _translated(self, item: Stored, by_name: dict[tuple[str, int], Stored], defers: bool) -> Iterator[Stored]:
        entry, module = item.entry, item.entry.module

        def sibling(name: str) -> Stored | None:
            return by_name.get((name, entry.call))

        if module is None:
            yield item
        elif entry.kind == "param":
            yield from self._weights(item, by_name)
        elif _VLLMS_OWN.fullmatch(module) or (entry.is_placeholder and not entry.is_of_root("input")):
            return
        elif entry.name == "output" and entry.is_tensor:
            yield _moved(item, self._body.path, "output.last_hidden_state", self._body)
        elif module == _HEAD:
            yield from _logits(item)
        elif len(paths := self._parts_of(module)) > 1:
            yield from _split(item, paths, _query_size(module, sibling))
        elif _LAYER.fullmatch(module) or _is_norm(entry):
            yield from _with_residual(item, sibling, defers)
        else:
            yield _with_their_positions(item)

    def _weights(self, item: Stored, by_name: dict[tuple[str, int], Stored]) -> Iterator[Stored]:
        module = item.entry.module or ""
        if len(paths := self._parts_of(module)) > 1:
            output = by_name.get((f"{module.rpartition('.')[0]}.o_proj.weight", 0))
            yield from _split(item, paths, output.entry.shape[-1] if output and output.entry.shape else None)
        elif not _VLLMS_OWN.fullmatch(module):
            yield transposed(item) if _STORED_TRANSPOSED.fullmatch(item.entry.name) else item

    def _parts_of(self, path: str) -> list[str]:
        """The paths that a fused module is split into. It stays whole if transformers' model fuses it too."""
        parent, _, word = path.rpartition(".")
        is_split = word in _FUSED and word not in self._their_words
        return [f"{parent}.{each}" for each in _FUSED[word]] if is_split else [path]

    def _is_part(self, entry: Entry) -> bool:
        word = last_word(entry.module or "")
        return entry.kind != "param" and any(word in parts for parts in _FUSED.values())


def _rescaled_in(vllms: list[ModuleInfo]) -> tuple[str, ...]:
    return _RESCALED if _RESCALES.search(vllms[0].module_class) else ()


def _unpadded(item: Stored, logits: Stored | None, shard: int) -> Stored:
    """vLLM pads the vocabulary of its weights. The logits have the true size."""
    if not (logits and logits.entry.shape and item.entry.shape and _VOCABULARY_WEIGHT.fullmatch(item.entry.name)):
        return item
    rows = item.entry.shape[0]
    real = logits.entry.shape[-1] - shard * rows
    return part(item, 0, 0, real) if 0 < real < rows else item


def _is_own_result(entry: Entry) -> bool:
    """Layers share one rotary module, whose later calls are not its own layer's."""
    return entry.kind == "output" and not entry.call and _VLLMS_OWN.fullmatch(entry.module or "") is not None


def _is_norm(entry: Entry) -> bool:
    return "RMSNorm" in (entry.module_class or "")


def _moved(item: Stored, path: str, rest: str, like: ModuleInfo | None = None) -> Stored:
    place = {} if like is None else {"module_class": like.module_class, "parent": like.parent}
    return changed(item, name=f"{path}.{rest}".lstrip("."), module=path, alias=None, **place)


def _own_name(entry: Entry) -> str:
    return entry.name.removeprefix(f"{entry.module}.")


def _logits(item: Stored) -> Iterator[Stored]:
    head = ModuleInfo("lm_head", "Linear", "")
    if item.entry.kind == "output":
        yield _moved(item, head.path, "output", head)
        yield _moved(item, "", "output.logits", ModuleInfo("", ""))
    elif last_word(item.entry.alias or item.entry.name) == "hidden_states":
        yield _moved(item, head.path, "input.0", head)


def _query_size(module: str, sibling: Sibling) -> int | None:
    """The width of this rank's queries, taken from another tensor of the same attention."""
    found = (sibling(f"{module.rpartition('.')[0]}.{name}") for name in _QUERY_SIZED)
    return next((each.entry.shape[-1] for each in found if each and len(each.entry.shape) >= 2), None)


def _split(item: Stored, paths: list[str], query_size: int | None) -> Iterator[Stored]:
    entry = item.entry
    rest, axis = "output" if entry.kind == "output" else _own_name(entry), 0 if entry.kind == "param" else -1
    width = entry.shape[axis] if entry.shape else 0
    first = width // 2 if len(paths) == 2 else query_size
    ends = None if first is None else [0, first, *([(width + first) // 2] if len(paths) == 3 else []), width]
    for at, path in enumerate(paths):
        if entry.kind == "input" or not width:
            own = item
        elif ends is None:
            own = lost(item, "the sizes of its fused parts are unknown. Capture its attention's o_proj too")
        else:
            own = part(item, axis, ends[at], ends[at + 1])
        yield _moved(own, path, rest)


def _split_weight(weight: Fingerprint, paths: list[str], shapes: Shapes) -> Iterator[Fingerprint]:
    """Splits a fused weight's fingerprint. Each part gets its rows' sums, and the columns' sums keep the fused name."""
    parent, _, word = weight.module.rpartition(".")
    hidden = _hidden_shape(weight.module, shapes)
    if len(weight.shape) == 2 and weight.shape[:1] == hidden != weight.shape[1:]:
        # vLLM stores the weight transposed for its 8-bit kernels.
        weight = transposed_matrix(weight)
    if not (ends := _ends_of_parts(weight.module, weight.key, weight.shape, shapes)):
        unknown = msgspec.structs.replace(weight, unread="the sizes of its fused parts are unknown")
        yield from (msgspec.structs.replace(unknown, module=path) for path in paths)
        return
    for at, path in enumerate(paths):
        yield msgspec.structs.replace(rows_of(weight, ends[at], ends[at + 1]), module=path)
    if weight.data and not weight.is_vector:
        yield columns_of([weight], parent, f"{word}.weight")


def _weight_shapes(modules: list[ModuleInfo]) -> Shapes:
    return {module.path: module.weights.get("weight", ()) for module in modules}


def _hidden_shape(fused: str, shapes: Shapes) -> tuple[int, ...]:
    return shapes.get(f"{fused.rsplit('.', 2)[0]}.input_layernorm", ())


def _ends_of_parts(fused: str, key: str, shape: tuple[int, ...], shapes: Shapes) -> list[int]:
    """The rows at which a fused weight's parts begin and end. Empty for a packed one."""
    parent, _, word = fused.rpartition(".")
    height, hidden, output = (shape or (0,))[0], _hidden_shape(fused, shapes), shapes.get(f"{parent}.o_proj", ())
    queries = next((size for size in output[::-1] if (size,) != hidden), sum(hidden))
    middles = [height // 2] if len(_FUSED[word]) == 2 else [queries, (height + queries) // 2]
    is_plain = key in ("weight", "bias") and shape[1:] in ((), hidden or shape[-1:])
    return [0, *middles, height] if is_plain and 0 < middles[0] < height else []


def _parts(module: ModuleInfo, paths: list[str], shapes: Shapes) -> Iterator[ModuleInfo]:
    ends = {key: _ends_of_parts(module.path, key, shape, shapes) for key, shape in module.weights.items()}
    for at, path in enumerate(paths):
        weights = {key: (own[at + 1] - own[at], *module.weights[key][1:]) for key, own in ends.items() if own}
        yield msgspec.structs.replace(module, path=path, weights=weights)


def _with_residual(item: Stored, sibling: Sibling, defers: bool) -> Iterator[Stored]:
    """vLLM hands on a layer's result and the residual apart, and the next norm adds them."""
    entry, module = item.entry, item.entry.module or ""
    own, word, is_norm = _own_name(entry), last_word(entry.alias or entry.name), _is_norm(entry)
    if own == "output.1" or word == "residual" or (is_norm and own == "input.1"):
        return
    if entry.kind == "output":
        name, residual = "output", None if is_norm else sibling(f"{module}.output.1")
        has_residual = not is_norm and own == "output.0"
    elif word == "hidden_states" or (is_norm and own == "input.0"):
        keys = ("residual", "1" if is_norm else "2")
        name, residual = "input.0", next(filter(None, (sibling(f"{module}.input.{key}") for key in keys)), None)
        # A norm that is given a residual returns one.
        has_residual = not is_norm or residual is not None or sibling(f"{module}.output.0") is not None
    else:
        yield _with_their_positions(item)
        return
    if not (defers and has_residual) or (residual is not None and residual.entry.is_placeholder):
        whole = item
    else:
        whole = total(item, residual) if residual else lost(item, "the filter left out the residual that belongs to it")
    moved = _moved(whole, module, name)
    yield changed(moved, alias=f"{module}.input.hidden_states") if entry.kind == "input" else moved


def _with_their_positions(item: Stored) -> Stored:
    entry = item.entry
    is_positions = entry.module and last_word(entry.alias or entry.name) == "positions"
    return _moved(item, entry.module, "input.position_ids") if entry.module and is_positions else item
