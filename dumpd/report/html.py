"""The report as one HTML file that needs nothing else. Its verdict is plain HTML, and a script draws the rest."""

import base64
import functools
import hashlib
from collections import defaultdict
from importlib import resources
from typing import Any

import jinja2
import msgspec

from dumpd.comparator.explain.elements import DECADES
from dumpd.comparator.model.figures import NOT_FINITE, Figures
from dumpd.comparator.model.names import layer_path
from dumpd.comparator.model.records import Cause, Effect, Summary
from dumpd.core.wording import listing, printable, shortened
from dumpd.report import wording
from dumpd.report.html_tensors import STATES, TensorTable

_SCRIPTS = ("dom.js", "plots.js", "order.js", "heat.js", "outputs.js", "tree.js", "panel.js", "report.js")


class HtmlReport:
    """Builds the HTML report. It takes the records as JSON lines, which is how the controller keeps them."""

    def __init__(self) -> None:
        self._tensors = TensorTable()
        self._config: dict[str, Any] = {}
        self._summary: Summary | None = None
        self._is_by_statistics = False

    def add(self, line: bytes) -> None:
        record = msgspec.json.decode(line)
        if record["type"] == "config":
            self._config = record["config"]
        elif record["type"] == "summary":
            # The notes have the detection limit in words, and JSON has turned an infinite one into null.
            self._summary = msgspec.convert({**record, "detection_limit": None}, Summary)
        elif "status" in record:
            self._is_by_statistics |= "estimate" in record
            self._tensors.add(record)

    def render(self, figures: Figures, sides: tuple[str, str] | None = None) -> str:
        """`sides` name the baseline and the target, where their paths would not."""
        summary, tensors = self._summary, self._tensors
        assert summary is not None
        cause = summary.cause and tensors.number_of_cause(summary.cause)
        data, left_out = tensors.packed({**self._pictures(figures, summary), "cause": cause}, cause or 0)
        baseline, target = sides or (self._config.get("baseline_path"), self._config.get("target_path"))
        return _template().render(
            summary=summary,
            baseline=baseline,
            target=target,
            headline=wording.headline(summary, is_scan=not baseline, is_by_statistics=self._is_by_statistics),
            tokens_of=functools.partial(_tokens_of, figures),
            layers=_by_layer(summary.effects or []),
            tensors=tensors,
            states=STATES,
            data=data,
            left_out=left_out,
            wording=wording,
            style=asset("theme.css") + asset("report.css"),
            script=_script(),
            script_hash=_script_hash(),
        )

    def _pictures(self, figures: Figures, summary: Summary) -> dict[str, Any]:
        tensors, outputs, cause = self._tensors, summary.outputs, summary.cause
        numbers, of_elements = tensors.numbers_of(figures.tensors), tensors.numbers_of([*figures.elements])
        logits = functools.cache(lambda step: outputs and tensors.number_in_step(outputs.name, step))

        def cell(row: str, column: int, error: float) -> tuple[float | None, int | None, bool]:
            at, has_failed = figures.sources.get(row, {}).get(column, (None, False))
            return None if error >= NOT_FINITE else error, None if at is None else numbers[at], has_failed

        return {
            "elements": {
                number: [each.histogram, each.worst, each.worst_tokens]
                for number, each in zip(of_elements, figures.elements, strict=True)
                if number is not None
            },
            "decades": list(DECADES),
            "tokens": figures.tokens,
            "hasTexts": figures.has_texts,
            "heat": [
                (printable(row), {column: cell(row, column, error) for column, error in errors.items()})
                for row, errors in figures.errors.items()
            ],
            "tokensLeftOut": figures.tokens_left_out,
            "outputs": [(each, logits(each.step)) for each in figures.outputs],
            "causeTokens": _places_of(figures, cause) if cause else [],
        }


def _places_of(figures: Figures, cause: Cause) -> list[tuple[int, int, int, bool]]:
    """The step, sequence and position of each of a cause's tokens, and whether it is an encoder's."""
    own = {at for at, key in enumerate(figures.tensors) if key.name in (cause.name, cause.baseline_name)}
    columns = (column for row in figures.sources.values() for column, (at, _) in row.items() if at in own)
    is_source = any(figures.tokens[column].is_source for column in columns)
    return [(cause.step, *each, is_source) for each in zip(cause.sequences, cause.tokens, strict=True)]


def _tokens_of(figures: Figures, cause: Cause) -> str:
    """The texts of a cause's tokens, or their ids."""
    texts = {(each.step, each.sequence, each.position, each.is_source): each.text for each in figures.tokens}
    found = filter(None, map(texts.get, _places_of(figures, cause)))
    return listing([shortened(each, 30) if figures.has_texts else f"id {each}" for each in found])


def _by_layer(effects: list[Effect]) -> list[Effect]:
    """Adds up the effects of the modules inside each numbered layer."""
    layers: dict[str, list[Effect]] = defaultdict(list)
    for each in effects:
        layers[layer_path(each.module)].append(each)
    summed = (Effect(name, sum(each.share for each in own), None) for name, own in layers.items())
    return sorted(summed, key=lambda each: -each.share) if len(layers) < len(effects) else []


@functools.cache
def asset(name: str) -> str:
    return (resources.files("dumpd.report") / "assets" / name).read_text("utf-8")


def _script_hash() -> str:
    """The script's hash for a Content-Security-Policy, under which no other script can run."""
    return f"sha256-{base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode()}"


def _script() -> str:
    return "\n".join(map(asset, _SCRIPTS))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = lambda value: printable(str(value)[:2000])
    return environment.from_string(asset("report.html"))
