"""One comparison of a probe, and how several become one verdict."""

from collections.abc import Iterable
from dataclasses import dataclass

from dumpd_client._models import Summary
from dumpd_client._probe.recording import Recording
from dumpd_client._probe.servers import Prompt

HAS_NO_LINE = ("different_weights", "different_inputs")
_COUNTS = ("total", "passed", "failed", "skipped", "errored")
_SENTENCES = ("problems", "notes", "setup_differences")


@dataclass
class Finding:
    """A request, its captures with the target's first, and their comparison."""

    prompt: Prompt
    count: int
    recordings: list[Recording]
    summary: Summary

    @property
    def captures(self) -> list[str]:
        return [each.capture.id for each in self.recordings]

    @property
    def answers_differ(self) -> bool:
        return answers_differ(self.recordings)

    @property
    def parts_after(self) -> int | None:
        """How many tokens the servers generated alike, if they then went on with different ones."""
        partings = (self.summary.tokens or {}).get("partings")
        return int(partings[0]["position"]) - self.recordings[0].prompt_tokens if partings else None

    @property
    def covers_decoding(self) -> bool:
        return self.parts_after != 0 and all(each.capture.steps > 1 for each in self.recordings)

    @property
    def has_open_sums(self) -> bool:
        return self.summary.cause is None and self.summary.has_open_sums

    @property
    def notes(self) -> list[str]:
        """What the servers answered, and how they ran."""
        said = (f"the {each.deployment.server.role} answers {each.answer.text[:80]!r}" for each in self.recordings)
        prompt = repr(self.prompt[:80]) if isinstance(self.prompt, str) else f"{len(self.prompt)} token ids"
        eager = " and the ".join(each.deployment.server.role for each in self.recordings if each.is_eager)
        how = [f"The {eager} ran this request eagerly, outside compiled code and graphs."] * bool(eager)
        return [f"To {prompt}, {' and '.join(said)}.", *how]


def answers_differ(recordings: list[Recording]) -> bool:
    first, last = recordings[0].answer, recordings[-1].answer
    if first.new_ids and last.new_ids:
        # Two engines may spell the same tokens differently.
        is_one_engine = recordings[0].deployment.server.engine == recordings[-1].deployment.server.engine
        return first.new_ids != last.new_ids or (is_one_engine and first.text != last.text)
    return (first.text, first.new_tokens) != (last.text, last.new_tokens)


def with_remarks(summary: Summary, problems: Iterable[str] = (), notes: Iterable[str] = ()) -> Summary:
    gaps = list(dict.fromkeys([*problems, *summary.problems]))
    verdict = "incomplete" if gaps and summary.verdict == "match" else summary.verdict
    return summary.model_copy(
        update={"verdict": verdict, "problems": gaps, "notes": [*dict.fromkeys(notes), *summary.notes]}
    )


def merged(summaries: list[Summary]) -> Summary:
    """Joins comparisons that found no cause and that together cover every module. It is a match only if each is."""
    # The one that has the model's outputs comes first, and gives all that is not joined here.
    first, *others = sorted(summaries, key=lambda each: not each.outputs)
    if not others:
        return first
    joined = first.model_dump()
    joined |= {key: sum(getattr(each, key) for each in summaries) for key in _COUNTS}
    joined |= {
        key: list(dict.fromkeys(text for each in summaries for text in getattr(each, key))) for key in _SENTENCES
    }
    widest = max(summaries, key=lambda each: (each.detection_limit or {}).get("worst") or 0)
    narrower = {each.detection_note for each in summaries} - {widest.detection_note}
    joined["notes"] = [note for note in joined["notes"] if note not in narrower]
    joined |= {"detection_note": widest.detection_note, "has_open_sums": any(it.has_open_sums for it in summaries)}
    joined["verdict"] = "match" if all(each.verdict == "match" for each in summaries) else "incomplete"
    joined["effects"] = None  # Each piece ranks only its own modules.
    if limits := [each.detection_limit for each in summaries if each.detection_limit]:
        known = {key: [limit for each in limits if (limit := each[key]) is not None] for key in limits[0]}
        joined["detection_limit"] = {key: max(each, default=None) for key, each in known.items()}
    if bits := [each.bitwise for each in summaries if each.bitwise]:
        joined["bitwise"] = {key: sum(each[key] for each in bits) for key in bits[0]}
    if first.scope:
        scopes = [each.scope for each in summaries if each.scope]
        joined["scope"] |= {
            "filters": {whose: text for whose, text in first.scope["filters"].items() if whose == "comparison"},
            "left_out": list(dict.fromkeys(kind for each in scopes for kind in each["left_out"])),
        }
    return Summary.model_validate(joined)
