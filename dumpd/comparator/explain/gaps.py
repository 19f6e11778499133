"""Records that were skipped or errored, as a line for each reason."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from dumpd.comparator.judges.excuses import FUSED
from dumpd.comparator.judges.partial_sums import UNPROVEN
from dumpd.comparator.model.records import Comparison
from dumpd.core.wording import counted, listing, numbered, tagged

_ONE_SIDED = ("only in the baseline", "only in the target")


@dataclass
class _Group:
    count: int = 0
    names: dict[str, None] = field(default_factory=dict)
    """With their tags."""
    plain_names: dict[str, None] = field(default_factory=dict)
    steps: set[int] = field(default_factory=set)


class Gaps:
    """Groups the records that are gaps by their reason, and words each group as one line of the summary."""

    def __init__(self) -> None:
        self._groups: dict[str, _Group] = defaultdict(_Group)

    def add(self, record: Comparison) -> None:
        group = self._groups[record.reason or record.status]
        group.count += 1
        group.names[tagged(record.name, record.location.tags)] = None
        group.plain_names[record.name] = None
        group.steps.update(range(record.location.step, (record.location.last_step or record.location.step) + 1))

    @property
    def has_open_sums(self) -> bool:
        return UNPROVEN.reason in self._groups

    def lines(self) -> Iterator[str]:
        # Fused values are a gap mostly because of another, which comes first.
        for reason, group in sorted(self._groups.items(), key=lambda each: each[0] == FUSED.reason):
            where = f"{counted(group.count, 'tensor')} of {numbered('step', sorted(group.steps))}"
            is_whole_file = not any(group.names)
            advice = self._pairing_advice() if reason == _ONE_SIDED[1] else ""
            sentence = reason if reason.endswith((".", "?")) else f"{reason}."
            yield reason if is_whole_file else f"{where} ({listing(group.names, 3)}): {sentence}{advice}"

    def _pairing_advice(self) -> str:
        baseline, target = (self._groups.get(side, _Group()).plain_names for side in _ONE_SIDED)
        if name := next((each for each in target if each in baseline), None):
            return f" The baseline has {name!r} with other tags, or in another step: see grouping_skip_keys."
        if not baseline:
            return ""
        return " Only tensors can pair by value. If these are the same under other names, give renames."
