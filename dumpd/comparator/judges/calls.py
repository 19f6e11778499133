"""One call of a module, with the values that it was given, passed to its children and returned."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from dumpd.comparator.measure.measurement import Measurement


@dataclass(eq=False)
class Call:
    """One call of a module, as far as it was captured."""

    module: str
    parent: "Call | None"
    number: int | None = None
    """None until one of its own values is seen."""
    inputs: list[Measurement] = field(default_factory=list)
    inner: list[Measurement] = field(default_factory=list)
    """What it gave to its children and got from them, in order."""
    outputs: list[Measurement] = field(default_factory=list)
    children: set[str] = field(default_factory=set)

    @property
    def members(self) -> list[Measurement]:
        return [*self.inputs, *self.inner, *self.outputs]

    def lineage(self) -> Iterator["Call"]:
        """Itself, and then the calls that enclose it."""
        call: Call | None = self
        while call:
            yield call
            call = call.parent
