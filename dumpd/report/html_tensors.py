"""The HTML report's table of tensors, in the compact form that its script reads."""

import base64
import gzip
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from dumpd.comparator.model.figures import TensorKey
from dumpd.comparator.model.records import Cause, Location
from dumpd.core.wording import printable, shortened, tagged
from dumpd.report import wording

STATES = {
    "passed": "good",
    "failed": "bad",
    "failed, allowed": "warn",
    "not compared": "warn",
    "errored": "warn",
    "undecided, covered": "",
    "undecided": "",
}
"""What a record's status means for the verdict, each with its tone. The script knows them by their order."""

_NUMBERS = {state: number for number, state in enumerate(STATES)}
_MAX_DATA_BYTES = 9_000_000
_MAX_EXAMPLES = 4
_DIFF_FIELDS = ("rel_l2", "median_token_l2", "worst_token_l2", "cosine", "max_abs_diff", "mean_abs_diff", "mismatches")
_STATS_FIELDS = ("mean", "std", "min", "max")


class _Row(NamedTuple):
    """One record. Most of it is kept as JSON, which takes a fifth of the memory."""

    key: TensorKey
    state: str
    outline: bytes
    details: bytes


@dataclass
class Undecided:
    """The records that are undecided for one reason, and that do not change the verdict."""

    count: int = 0
    examples: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    """For the first few names: the row, and the names of what covers it."""


class TensorTable:
    """Takes the records of tensors and values, and numbers them as rows."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.undecided: dict[str, Undecided] = defaultdict(Undecided)
        self._rows: list[_Row] = []
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._texts: dict[str, int] = {}

    def add(self, record: dict[str, Any]) -> None:
        name, place, state = record["name"], msgspec.convert(record["location"], Location), _state_of(record)
        if state.startswith("undecided"):
            group = self.undecided[record["reason"] or state]
            group.count += 1
            if len(group.examples) < _MAX_EXAMPLES:
                group.examples.setdefault(tagged(name, place.tags), (len(self._rows), record.get("covered_by", [])))
        self.counts[state] += 1
        self._by_name[name].append(len(self._rows))
        other = record.get("paired_with") or name
        texts = self._text(name), self._text(tagged("", place.tags)), self._text("" if other == name else other)
        outline = [*texts, place.step, place.last_step, _NUMBERS[state], *map(_short, _error_and_limit(record))]
        encoded = map(msgspec.json.encode, (outline, self._details(record, place)))
        self._rows.append(_Row(TensorKey.of(name, place), state, *encoded))

    def numbers_of(self, keys: list[TensorKey]) -> list[int | None]:
        rows = (at for name in {each.name for each in keys} for at in reversed(self._by_name.get(name, ())))
        known = {_hashable(self._rows[at].key): at for at in rows}
        return [known.get(_hashable(each)) for each in keys]

    def number_of_cause(self, cause: Cause) -> int | None:
        """A record that covers several steps has the number of the first, and a scan's has its rank as a tag."""
        found = [
            (-key.step, key.tags.get("rank", cause.ranks[:1]) not in cause.ranks, at)
            for name in {cause.name, cause.baseline_name or cause.name}
            for at, key, state in self._named(name)
            if (state, key.replica) == ("failed", cause.replica) and key.step <= cause.step
            if cause.tags.items() <= key.tags.items()
        ]
        return min(found)[-1] if found else None

    def number_in_step(self, name: str, step: int) -> int | None:
        found = [(-key.step, at) for at, key, _ in self._named(name) if key.step <= step]
        return min(found)[1] if found else None

    def number_of_module(self, module: str) -> int | None:
        """Its first result that failed, or else its first result."""
        names = (f"{module}.{rest}".lstrip(".") for rest in ("output", "output.0", "output.logits"))
        found = [(state != "failed", at) for name in names for at, _, state in self._named(name)]
        return min(found)[1] if found else None

    def packed(self, rest: dict[str, Any], cause: int) -> tuple[str, str | None]:
        """Returns the script's data, and words for what had to be left out to keep the file small enough to attach."""
        left_out, reach, are_all_detailed = None, len(self._rows), True
        while True:
            rows = (
                b"null"
                if abs(at - cause) > reach
                else b"[%s,%s]" % (row.outline, row.details if are_all_detailed or row.state != "passed" else b"null")
                for at, row in enumerate(self._rows)
            )
            own = {**rest, "states": list(STATES.items()), "texts": self._texts_within(cause - reach, cause + reach)}
            text = b'{"rows":[%s],%s' % (b",".join(rows), msgspec.json.encode(own)[1:])
            if len(data := base64.b64encode(gzip.compress(text, 6, mtime=0))) <= _MAX_DATA_BYTES or not reach:
                return data.decode(), left_out
            if are_all_detailed:
                are_all_detailed, left_out = False, "the statistics of tensors that passed"
            else:
                reach //= 2
                left_out = f"tensors more than {reach:,} from the cause, and the statistics of those that passed"

    def _named(self, name: str) -> Iterator[tuple[int, TensorKey, str]]:
        return ((at, self._rows[at].key, self._rows[at].state) for at in self._by_name.get(name, ()))

    def _texts_within(self, first: int, last: int) -> list[str]:
        """The table of texts, with a blank for each name that only rows outside that range have."""
        unused = {name for name, rows in self._by_name.items() if not any(first <= at <= last for at in rows)}
        return ["" if text in unused else printable(text[:400]) for text in self._texts]

    def _details(self, record: dict[str, Any], place: Location) -> list[Any]:
        diff = record.get("diff")
        sentences = [record.get("reason"), diff and (diff.get("failure") or {}).get("words")]
        if "values_equal" in record:
            values = (shortened(record[f"{side}_value"], 120) for side in ("baseline", "target"))
            sentences.append(f"The baseline has {next(values)}, and the target {next(values)}")
        return [
            [self._text(each[0].upper() + each[1:].rstrip(".") + ".") for each in sentences if each],
            self._text(f"replica {place.replica}" + f", call {place.call}" * bool(place.call)),
            diff and [_short(diff[name], 7 if name == "cosine" else 3) for name in _DIFF_FIELDS],
            [self._held(record[side]) for side in ("baseline", "target") if side in record],
            list(map(self._text, record.get("covered_by", ()))),
            diff and [diff["max_diff_coord"], _short(diff["baseline_at_max"], 7), _short(diff["target_at_max"], 7)],
        ]

    def _held(self, held: dict[str, Any]) -> list[Any]:
        layout = wording.layout_line(held["layout"], held["layout_from"], held["ranks"])
        stats = [_short(held["stats"][name]) if held["stats"] else None for name in _STATS_FIELDS]
        return [self._text(f"{held['dtype']} {held['shape']}"), self._text(layout), *stats, held["nan"], held["inf"]]

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))


def _state_of(record: dict[str, Any]) -> str:
    status, is_allowed = record["status"], record.get("allowed")
    if status == "skipped" and is_allowed:
        return "undecided, covered" if record.get("covered_by") else "undecided"
    return "not compared" if status == "skipped" else "failed, allowed" if status == "failed" and is_allowed else status


def _error_and_limit(record: dict[str, Any]) -> tuple[float | None, float | None]:
    """The figure that decided, and its limit. The error is None where no error on a scale tells why it failed."""
    diff, estimate = record.get("diff"), record.get("estimate")
    if estimate:
        return estimate["rel_l2"], estimate["tolerance"]
    if not diff:
        return 0 if record["status"] == "passed" else None, None
    if record["status"] != "failed":
        return diff["median_token_l2"], diff["tolerance"]
    if (failure := diff.get("failure")) and failure["error"]:
        return failure["error"], failure["limit"]
    is_by_size = not (diff["mismatches"] or record["reason"] or (failure and diff["tolerance"]))
    return diff["rel_l2" if failure else "worst_token_l2"] if is_by_size else None, diff["tolerance"]


def _hashable(key: TensorKey) -> tuple[object, ...]:
    tags = msgspec.json.encode(key.tags, order="sorted")
    return key.name, key.step, key.replica, key.call, key.baseline_shift, tags


def _short(value: float | None, digits: int = 3) -> float | None:
    """Rounds a figure, but no whole number, which may be a token's id."""
    is_rounded = isinstance(value, float) and not (value.is_integer() and abs(value) <= 2**53)
    return float(f"{value:.{digits}g}") if is_rounded else value
