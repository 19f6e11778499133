"""The report as one HTML file that needs nothing else. Its verdict is plain HTML, and a script draws the rest."""

import base64
import functools
import gzip
import hashlib
from importlib import resources
from typing import Any

import jinja2
import msgspec

from dumpd.comparator.explain.figures import DECADES, Figures
from dumpd.comparator.model.records import Cause, Coverage, Scope
from dumpd.core.wording import printable, shortened
from dumpd.report import wording

_MAX_DATA_BYTES = 9_000_000
_STATUSES = ("passed", "failed", "skipped", "errored")
_DIFF_FIELDS = ("rel_l2", "worst_token_l2", "cosine", "max_abs_diff", "mean_abs_diff", "mismatches")
_STATS_FIELDS = ("mean", "std", "min", "max")


class HtmlReport:
    """Builds the HTML report. It takes the records as JSON lines, which is how the controller keeps them."""

    def __init__(self) -> None:
        self._texts: dict[str, int] = {}
        self._rows: list[tuple[bytes, bytes, bool]] = []
        """Each record's outline, its details, and whether it passed.

        They are kept as JSON, which takes a fifth of the memory.
        """
        self._numbers: dict[tuple[str, int, str, int], int] = {}
        self._config: dict[str, Any] = {}
        self._summary: dict[str, Any] = {}

    def add(self, line: bytes) -> None:
        record = msgspec.json.decode(line)
        if record["type"] == "config":
            self._config = record["config"]
        elif record["type"] == "summary":
            self._summary = record
        elif "status" in record:
            place, diff = record["location"], record.get("diff") or record.get("estimate") or {}
            self._numbers.setdefault((record["name"], place["step"], place["replica"], place["call"]), len(self._rows))
            # JSON has no infinity, so a null error is one.
            error = diff.get(
                "median_token_l2" if record["status"] == "passed" else "worst_token_l2", diff.get("rel_l2", 0)
            )
            outline = [self._text(record["name"]), place["step"], _STATUSES.index(record["status"])]
            outline += [_short(error), _short(diff.get("tolerance"))]
            encoded = map(msgspec.json.encode, (outline, self._details(record)))
            self._rows.append((next(encoded), next(encoded), record["status"] == "passed"))

    def render(self, figures: Figures, sides: tuple[str, str] | None = None) -> str:
        """`sides` name the baseline and the target, where their paths would not."""
        summary = self._summary
        causes = [msgspec.convert(each, Cause) for each in (summary["cause"], *summary["other_causes"]) if each]
        data, left_out = self._packed(figures, causes)
        baseline, target = sides or (self._config.get("baseline_path"), self._config.get("target_path"))
        coverage = summary["tokens"] and wording.coverage_line(msgspec.convert(summary["tokens"], Coverage))
        facts = {"summary": summary, "causes": causes, "baseline": baseline, "target": target, "coverage": coverage}
        facts["scope"] = summary.get("scope") and msgspec.convert(summary["scope"], Scope)
        parts = {"style": asset("theme.css") + asset("report.css"), "script": _script(), "script_hash": script_hash()}
        return _template().render(**facts, **parts, data=data, left_out=left_out, wording=wording)

    def _packed(self, figures: Figures, causes: list[Cause]) -> tuple[str, str | None]:
        """Returns the script's data, and words for what had to be left out to keep the file small enough to attach."""
        rest = {
            "texts": self._texts_within(0, len(self._rows)),
            "elements": {
                number: [each.histogram, each.worst]
                for each in figures.elements
                if (number := self._numbers.get((each.name, each.step, each.replica, each.call))) is not None
            },
            "decades": list(DECADES),
            "tokens": figures.tokens,
            "tokenErrors": [(printable(row), cells) for row, cells in figures.errors.items()],
            "tokensLeftOut": figures.tokens_left_out,
            "cause": next((self._first_failure(cause) for cause in causes), None),
        }
        count, cause = len(self._rows), rest["cause"] if isinstance(rest["cause"], int) else 0
        left_out, reach, are_all_detailed = None, count, True
        while True:
            rows = (
                b"null"
                if abs(at - cause) > reach
                else b"[%s,%s]" % (outline, details if are_all_detailed or not has_passed else b"null")
                for at, (outline, details, has_passed) in enumerate(self._rows)
            )
            text = b'{"rows":[%s],%s' % (b",".join(rows), msgspec.json.encode(rest)[1:])
            if len(data := base64.b64encode(gzip.compress(text, 6, mtime=0))) <= _MAX_DATA_BYTES or not reach:
                return data.decode(), left_out
            if are_all_detailed:
                are_all_detailed, left_out = False, "the statistics of tensors that passed"
            else:
                reach //= 2
                left_out = f"tensors more than {reach:,} from the cause, and the statistics of those that passed"
                rest["texts"] = self._texts_within(cause - reach, cause + reach)

    def _texts_within(self, first: int, last: int) -> list[str]:
        """The table of texts, with a blank for each name that only rows outside that range have."""
        unused = {key[0] for key in self._numbers} - {
            key[0] for key, at in self._numbers.items() if first <= at <= last
        }
        return ["" if text in unused else printable(text[:400]) for text in self._texts]

    def _first_failure(self, cause: Cause) -> int | None:
        # A record that covers several steps has the number of the first.
        named = ((key[1], at) for key, at in self._numbers.items() if (key[0], key[2]) == (cause.name, cause.replica))
        found = [(-step, at) for step, at in named if step <= cause.step and not self._rows[at][2]]
        return min(found)[1] if found else None

    def _details(self, record: dict[str, Any]) -> list[Any]:
        place, diff, reason = record["location"], record.get("diff"), record.get("reason") or ""
        if "values_equal" in record:
            values = (shortened(record[f"{side}_value"], 120) for side in ("baseline", "target"))
            reason = f"{reason} The baseline has {next(values)}, and the target {next(values)}.".strip()
        tags = {"replica": place["replica"], **({"call": place["call"]} if place["call"] else {}), **place["tags"]}
        return [
            self._text(reason),
            self._text(", ".join(f"{tag} {value}" for tag, value in tags.items())),
            diff and [_short(diff[field], 7 if field == "cosine" else 3) for field in _DIFF_FIELDS],
            [self._held(record[side]) for side in ("baseline", "target") if side in record],
        ]

    def _held(self, held: dict[str, Any]) -> list[Any]:
        layout = wording.layout_line(held["layout"], held["layout_from"], held["ranks"])
        stats = [_short(held["stats"][field]) if held["stats"] else None for field in _STATS_FIELDS]
        return [self._text(f"{held['dtype']} {held['shape']}"), self._text(layout), *stats, held["nan"], held["inf"]]

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))


@functools.cache
def asset(name: str) -> str:
    return (resources.files("dumpd.report") / "assets" / name).read_text("utf-8")


def script_hash() -> str:
    """The script's hash for a Content-Security-Policy, under which no other script can run."""
    return f"sha256-{base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode()}"


def _script() -> str:
    return "".join(map(asset, ("dom.js", "charts.js", "tensors.js", "report.js")))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = lambda value: printable(str(value)[:2000])
    return environment.from_string(asset("report.html"))


def _short(value: float | None, digits: int = 3) -> float | None:
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value
