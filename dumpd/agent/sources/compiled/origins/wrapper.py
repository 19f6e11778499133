"""Reads in a graph's wrapper, the Python that launches its kernels, which inputs each product's weight comes from."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from dumpd.agent.sources.compiled.origins.kernels import Kernel, read_kernel
from dumpd.agent.sources.compiled.origins.listing import WEIGHT_PLACES, WORD, Sources, joined

_KERNEL = re.compile(r"^((?:cpp|triton_[a-z]{3})_\w+) = async_compile\.[^\n]*?'''(.*?)'''", re.MULTILINE | re.DOTALL)
_CONSTANT = re.compile(r"^(\w+) = None  #", re.MULTILINE)
_FUNCTION = re.compile(r"def (\w+)\(")
_RUNS_THE_GRAPH = re.compile(r"call|partition_\d+|\w*graph_?\d+")
_UNPACKING = re.compile(r"(\w[\w, ]*) = args")
_PASSING = re.compile(r"(\w*graph_?\d+)_args = \[(.*)\]")
_STATEMENT = re.compile(r"(?:(\w+) = )?([\w.]+)(.*)")
_LIBRARY_CALLS = {f"extern_kernels.{name}": at for name, at in (WEIGHT_PLACES | {"bias_addmm": 2}).items()}
_SIZE = re.compile(r"[su]\d+")


class ProductCall(NamedTuple):
    """A line that multiplies."""

    weight: Sources
    addend: Sources
    number: int
    """That of its result's buffer. Inductor numbers buffers in the graph's order, and may run them in another."""


class Wrapper(NamedTuple):
    """What a wrapper's text shows."""

    inputs: dict[str, list[str]]
    """For each function, the names that it gives to its list of inputs."""
    products: dict[int, ProductCall]
    """By the numbers of their lines."""
    passed: dict[str, list[list[str]]]
    """For each graph inside this one, such as a branch of `torch.cond`, the arguments of each of its calls."""

    def places_of_inputs(self, function: str) -> dict[str, int]:
        """Where its inputs are in its list, by their names and by those that inner graphs give to them."""
        places = {name: at for at, name in enumerate(self.inputs[function])}
        for graph, calls in reversed(self.passed.items()):  # A graph is defined before the one that calls it.
            named = zip(self.inputs.get(graph, ()), calls[0], strict=False) if len(calls) == 1 else ()
            places |= {name: places[given] for name, given in named if given in places}
        return places


@dataclass
class _Buffer:
    """Views of one buffer share this."""

    sources: Sources
    is_written: bool = True
    """Memory that is reused keeps its last value until then, which a kernel that works in place reads."""

    def write(self, sources: Sources) -> None:
        self.sources, self.is_written = joined([self.sources, sources]) if self.is_written else sources, True


def read_wrapper(source: str) -> Wrapper:
    reader, function = _Reader(source), ""
    for number, line in enumerate(map(str.strip, source.split("\n")), 1):
        if begun := _FUNCTION.match(line):
            function = begun[1]
        elif not _RUNS_THE_GRAPH.fullmatch(function):
            pass
        elif unpacked := _UNPACKING.fullmatch(line):
            reader.unpack(function, WORD.findall(unpacked[1]))
        elif passing := _PASSING.fullmatch(line):
            reader.wrapper.passed.setdefault(passing[1], []).append(passing[2].split(", "))
        elif statement := _STATEMENT.match(line):
            reader.run(number, *statement.groups())
    return reader.wrapper


class _Reader:
    """Follows the statements in their order. A branch is a function of its own."""

    def __init__(self, source: str) -> None:
        self.wrapper = Wrapper({}, {}, {})
        self._kernels = {name: read_kernel(code) for name, code in _KERNEL.findall(source)}
        self._buffers = {name: _Buffer(frozenset({name})) for name in _CONSTANT.findall(source)}

    def unpack(self, function: str, names: list[str]) -> None:
        self.wrapper.inputs[function] = names
        for name in names:
            self._buffers.setdefault(name, _Buffer(frozenset({name})))

    def run(self, line: int, target: str | None, callee: str, rest: str) -> None:
        if callee in ("del", "return") or callee.startswith("assert_") or _SIZE.fullmatch(target or ""):
            return
        names = [each for each in (callee, *WORD.findall(rest)) if each in self._buffers]
        if kernel := self._kernels.get(callee.removesuffix(".run")):
            self._launch(line, kernel, dict(zip(kernel.parameters, names, strict=False)))
        elif target and callee.startswith(("empty_strided", "alloc_from_pool")):
            self._buffers[target] = _Buffer(frozenset(), is_written=False)
        elif target and names and (callee in (names[0], "reinterpret_tensor")):
            held = self._buffers[names[0]]
            self._buffers[target] = _Buffer(held.sources, is_written=False) if rest.endswith("# reuse") else held
        elif names:
            self._call(line, target, callee, names)

    def _launch(self, line: int, kernel: Kernel, names: dict[str, str]) -> None:
        if kernel.weight is not None and kernel.flows:
            weight = self._sources_of([names[each] for each in kernel.weight if each in names])
            self.wrapper.products[line] = ProductCall(weight, frozenset(), _number(names.get(kernel.flows[0].written)))
        for written, read in (each for each in kernel.flows if each.written in names):
            self._buffers[names[written]].write(self._sources_of([names[each] for each in read if each in names]))

    def _call(self, line: int, target: str | None, callee: str, names: list[str]) -> None:
        """An operator writes what it returns, and any buffer that it is given unwritten."""
        read = [each for each in names if self._buffers[each].is_written]
        if len(names) > (place := _LIBRARY_CALLS.get(callee, len(names))):
            addend = self._sources_of(names[: place - 1])
            weight = self._buffers[names[place]].sources
            self.wrapper.products[line] = ProductCall(weight, addend, _number(target or names[-1]))
        sources = self._sources_of(read)
        for name in set(names).difference(read):
            self._buffers[name].write(sources)
        if target:
            self._buffers[target] = _Buffer(sources)

    def _sources_of(self, names: list[str]) -> Sources:
        return joined(self._buffers[each].sources for each in names)


def _number(buffer: str | None) -> int:
    return int(found[1]) if (found := re.fullmatch(r"\w*buf(\d+)", buffer or "")) else -1
