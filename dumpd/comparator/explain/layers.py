"""Tells a layer that is left out or repeated from one with wrong weights, by whose weights the module holds."""

from collections.abc import Iterator
from dataclasses import replace

from dumpd.comparator.judges.context import Context
from dumpd.comparator.measure.ported_weights import by_module, weights_error
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.model.records import Cause
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.weights import ReplicaWeights, Weight
from dumpd.comparator.ports.arrangements import Arrangement
from dumpd.comparator.ports.modules import ModuleLink

_SAME, _NEARER = 0.01, 4
"""Weights are the same within bfloat16's rounding, and clearly nearer than those of any other layer."""

Modules = dict[str, list[Weight]]


def with_its_layer(cause: Cause, module: str, paired: str, context: Context, *, call: int = 0) -> Cause:
    """The cause lies in the target's `module`, which runs where the baseline runs `paired`."""
    baseline, target = (by_module(ReplicaWeights(side, side.replicas[0])) for side in context.sides)
    if not (holders := _sure_holders(module, baseline, target, context)) or paired in holders:
        return cause
    holder = next((each for each in holders if in_any_layer(each) == in_any_layer(paired)), holders[0])
    words = f"{module} has the weights of the baseline's {holder}, and runs where the baseline runs {paired}."
    expected, ran = (_that_ran(*each) for each in zip((paired, module), (baseline, target), context.sides, strict=True))
    # If another layer runs with the weights of `paired` or `holder`, they are misloaded, whichever layer is missing.
    # Each is put in this module's place, since a port has no links behind its first fault.
    moved = (target | {module: target[each]} for each in ran - {module})
    others = (_sure_holders(module, baseline, each, context) for each in moved)
    if call:
        words += " The target calls it again, so it repeats a layer."
    elif len(ran) < len(expected) and not any({paired, holder} & set(each) for each in others):
        words += " The target leaves out that layer."
    elif len(ran) > len(expected):
        words += " The two do not run the same layers."
    else:
        cause.evidence += f" {words} Weights may be loaded, or layers run, in another order."
        return cause
    cause.kind, cause.evidence = "different_layers", words
    return cause


def _sure_holders(module: str, baseline: Modules, target: Modules, context: Context) -> list[str]:
    """The baseline's modules whose weights it holds. There are none where another layer's would fit as well."""
    found = sorted(_holders(module, baseline, target, context), key=lambda each: each[0])
    if not found or found[0][0] > _SAME or any(error <= _NEARER * found[0][0] for error, _ in found[1:2]):
        return []
    return found[0][1]


def _holders(module: str, baseline: Modules, target: Modules, context: Context) -> Iterator[tuple[float, list[str]]]:
    """The baseline's modules whose weights it may hold, each with how far they are from its own."""
    port = context.port
    links = port.modules if port else [ModuleLink(module, (module,), Arrangement.of(None, [0]), 0)]
    if port and port.frame == "baseline":
        own = [each for each in links if module in each.sources]
        for names in _in_each_layer([each.module for each in own], baseline) if own else ():
            moved = (replace(link, module=name) for link, name in zip(own, names, strict=True))
            yield max(weights_error(link, baseline, target) for link in moved), names
    elif link := next((each for each in links if each.module == module), None):
        for names in _in_each_layer(list(link.sources), baseline):
            yield weights_error(replace(link, sources=tuple(names)), target, baseline), names


def _in_each_layer(names: list[str], modules: Modules) -> Iterator[list[str]]:
    """A single module may also be one outside the layers, as the final norm is when the last layer is left out."""
    yield from map(list, zip(*(_siblings(each, modules) for each in names), strict=False))
    yield from ([each] for each in modules if len(names) == 1 and each == in_any_layer(each) != names[0])


def _siblings(module: str, modules: Modules) -> list[str]:
    return [each for each in modules if in_any_layer(each) == in_any_layer(module)]


def _that_ran(module: str, modules: Modules, side: Side) -> set[str]:
    """The module in each layer where it ran. A port's sides share the frame's tree, so that cannot say."""
    idle = {path for rank in side.replicas[0].ranks if rank.end for path in rank.end.never_ran}
    return set(_siblings(module, modules)) - idle
