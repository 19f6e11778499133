"""The pairs as a user reads and writes them: one rule for all the layers in which it holds."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dumpd.comparator.model.names import LAYER_NUMBER
from dumpd.comparator.model.options import Label
from dumpd.comparator.model.pair_rules import PairRule, as_ranges, numbers_in
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.ports.arrangements import Arrangement
from dumpd.comparator.ports.matches import Match
from dumpd.comparator.ports.nearest import cost_of
from dumpd.comparator.ports.samples import SampledRun, Value
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened, suggestion, tagged

_LAYER_IN_A_NAME = re.compile(r"(?<!put\.)(?<!\d)(0|[1-9]\d{0,5})(?!\d)")
_PLACEHOLDER = re.compile(r"\{i([+-]\d{1,6})?\}")


def rules_of(matches: Sequence[Match], frame: Label) -> list[dict[str, Any]]:
    """The rules that give these matches, in the form of the option `pairs`."""
    groups: dict[object, list[tuple[int | None, Match]]] = defaultdict(list)
    for match in matches:
        layer = _layer_of(match.value.terms[0])[1]
        groups[tuple(_names(match, layer)), match.arrangement.digest, match.arrangement.scales].append((layer, match))
    rules = []
    for members in groups.values():
        (layer, match), arrangement = members[0], members[0][1].arrangement
        own, *theirs = _names(match, layer if len(members) > 1 else None)
        rule: dict[str, Any] = {frame: own, _other(frame): theirs[0] if arrangement.is_identity else theirs}
        rule |= {"layers": as_ranges([each or 0 for each, _ in members])} if len(members) > 1 else {}
        rule |= {} if arrangement.picked is None else {"columns": as_ranges(arrangement.picked.tolist())}
        rules.append(rule | ({"scale": list(arrangement.scales)} if arrangement.is_scaled else {}))
    return rules


def in_words(rule: dict[str, Any], frame: Label) -> str:
    theirs, columns = rule[_other(frame)], rule.get("columns", "")
    words = theirs if isinstance(theirs, str) else " | ".join(theirs)
    words += f", columns {columns}" if 0 < len(columns) < 30 else ", with its columns rearranged" * bool(columns)
    scales = ", times " + " | ".join(f"{each:.4g}" for each in rule["scale"]) if "scale" in rule else ""
    return f"{rule[frame]} is the {_other(frame)}'s {words}{scales}."


def pinned(rules: Sequence[PairRule], frame: SampledRun, other: SampledRun) -> dict[Value, Match | None]:
    """What the user's rules say of the frame's values. None is for one that is to have no counterpart."""
    label, found = frame.side.label, dict[Value, Match | None]()
    indexes = [{_spelled(value): value for value in run.values} for run in (frame, other)]
    for rule in rules:
        own, theirs = getattr(rule, label), getattr(rule, _other(label))
        if not isinstance(own, str):
            raise InvalidValueError(
                f"This comparison rearranges the {_other(label)}'s tensors, so a pair needs one name for its {label}, "
                f"and not {shortened(own)}. --write-pairs shows the form."
            )
        for layer in numbers_in(rule.layers) if rule.layers else [None]:
            value = _looked_up(own, layer, indexes[0], frame)
            sources = [
                _looked_up(each, layer, indexes[1], other)
                for each in ([theirs] if isinstance(theirs, str) else theirs or ())
            ]
            if value and all(sources):
                found[value] = _match(rule, value, list(filter(None, sources))) if sources else None
    return found


def _looked_up(text: str, layer: int | None, index: dict[str, Value], run: SampledRun) -> Value | None:
    name = text if layer is None else _PLACEHOLDER.sub(lambda found: str(layer + int(found[1] or 0)), text)
    if name not in index and not run.side.is_filtered:
        raise InvalidValueError(
            f"A pair names {shortened(name, 200)}, and the {run.side.label} has no such tensor."
            f"{suggestion(name, index)} Correct the pair, or take it out."
        )
    return index.get(name)


def _match(rule: PairRule, value: Value, sources: list[Value]) -> Match:
    """A rule leaves the axes open, so they are those under which the two are nearest."""
    columns = np.array(numbers_in(rule.columns)) if rule.columns else None
    matches = []
    for own in value.samples:
        fitting = ([it for it in each.samples if it.row_kind == own.row_kind] for each in sources)
        for samples in itertools.islice(itertools.product(*fitting), 256):
            arrangement = Arrangement.of(columns, [each.width for each in samples], rule.scale)
            if arrangement.width <= own.width and arrangement.columns.max() < sum(arrangement.widths):
                matches.append(Match(value, own, tuple(zip(sources, samples, strict=True)), arrangement))
    if not matches:
        shapes = (f"{_spelled(each)} {list(each.entry.shape)}" for each in (value, *sources))
        raise InvalidValueError(
            f"The tensors of a pair do not fit: {', '.join(shapes)}. Say which `columns` to take, as in 0-63."
        )
    return min(matches, key=lambda each: (each.arrangement.width < each.sample.width, cost_of(each)))


def _other(label: Label) -> Label:
    return "baseline" if label == "target" else "target"


def _names(match: Match, layer: int | None) -> list[str]:
    return [_spelled(each, layer) for each in (match.value, *(source for source, _ in match.sources))]


def _spelled(value: Value, layer: int | None = None) -> str:
    """With `layer`, its own layer's number is written as an offset from that one."""

    def terms() -> Iterator[str]:
        for bundle in value.terms:
            text, (place, own) = _text_of(bundle), _layer_of(bundle)
            if layer is None or own is None:
                yield text
            else:
                yield text[: place[0]] + ("{i}" if own == layer else f"{{i{own - layer:+}}}") + text[place[1] :]

    return " + ".join(terms())


def _text_of(bundle: Bundle) -> str:
    return tagged(bundle.entry.name, bundle.tags) + (f"@{bundle.call}" if bundle.call else "")


def _layer_of(bundle: Bundle) -> tuple[tuple[int, int], int | None]:
    """Where the layer's number is in its text, and that number."""
    module = bundle.entry.module
    found = _LAYER_IN_A_NAME.search(_text_of(bundle)) if module is None else LAYER_NUMBER.search(module)
    return (found.span(), int(found[0])) if found else ((0, 0), None)
