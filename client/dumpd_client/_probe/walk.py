"""The order of a probe: find the jobs, compare one request, narrow down, and look at the operators."""

import math
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dumpd_client import _operations as operations
from dumpd_client._errors import DumpClientError, InvalidRequestError
from dumpd_client._models import Cause, Summary
from dumpd_client._operations import Operation
from dumpd_client._probe.findings import Finding, answers_differ, merged, with_remarks
from dumpd_client._probe.lines import operator_that_made
from dumpd_client._probe.pieces import MAX_FILTER_LENGTH, WHOLE, ModuleTree, Piece
from dumpd_client._probe.recording import Deployment, Recorder, Recording, modules_of
from dumpd_client._probe.servers import Prompt, Server

DEFAULT_PROMPT = "The three largest cities in France, from north to south, are"
DEFAULT_MAX_TOKENS = 8
_HAS_NO_LINE = ("different_weights", "different_inputs")
_LIKELY_TO_FIT = 0.6
"""A piece is tried only if it has at most this share of the modules of one that was too large."""

Judge = Callable[[str | None, str, dict[str, Any]], Operation[Summary]]
"""Compares a baseline's capture, or else the reference, with a target's. It adds the given options to the user's."""


@dataclass
class Outcome:
    """A probe's verdict, and the comparisons that it is made of."""

    summary: Summary
    comparisons: list[str]


def probe(
    target: str,
    *,
    baseline: str | None = None,
    reference: str | None = None,
    model: str | None = None,
    prompt: str = DEFAULT_PROMPT,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    max_bytes: int | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Operation[Summary]:
    """Find the module, rank, token and line at which the server at the URL `target` goes wrong.

    `baseline` is a good server's URL, and `reference` a name from `dumpd serve --reference`. `options` are `compare`'s.
    `progress` is called with a sentence at each stage.
    """
    made: list[str] = []

    def judge(trusted: str | None, suspect: str, more: dict[str, Any]) -> Operation[Summary]:
        summary = yield from operations.compare(trusted, suspect, reference=reference, **{**options, **more})
        made.append(summary.id)
        return summary

    walk = Walk(target, baseline, judge, has_reference=reference is not None, max_bytes=max_bytes, progress=progress)
    summary = (yield from walk.run(model, prompt, max_tokens)).summary
    for comparison in (each for each in made if each != summary.id):
        yield from operations.delete_comparison(comparison)
    return summary


class Walk:
    """One probe. However it ends, it leaves no capture running."""

    def __init__(
        self,
        target: str,
        baseline: str | None,
        judge: Judge,
        *,
        has_reference: bool,
        max_bytes: int | None,
        progress: Callable[[str], None] | None,
    ) -> None:
        if has_reference == (baseline is not None):
            raise InvalidRequestError(400, "Give either --baseline, a good server's URL, or --reference, a model.")
        self._servers = [Server("target", target), *([] if baseline is None else [Server("baseline", baseline)])]
        self._judge = judge
        self._say = progress or (lambda sentence: None)
        self._recorder = Recorder(max_bytes, self._say)
        self._deployments: list[Deployment] = []
        self._tree = ModuleTree([])
        self._too_large = math.inf
        """The fewest modules that have not fitted into one capture."""
        self._changes_prompt = False
        self._is_eager = False
        """Whether the compiled servers now run the probe's requests eagerly."""
        self._was_hidden = False
        """Whether compiled code has hidden modules that a capture was to check."""

    def run(self, model: str | None, prompt: str, count: int) -> Operation[Outcome]:
        if not (isinstance(prompt, str) and prompt):
            raise InvalidRequestError(400, "The prompt is empty, or is no text. Give some words, or leave it out.")
        if type(count) is not int or count < 1:
            raise InvalidRequestError(400, f"The servers cannot generate {count!r} tokens. Ask for 1 or more.")
        try:
            yield from self._find_jobs(model, prompt)
            return (yield from self._search(prompt, count))
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._recorder.undo()
            raise

    def _find_jobs(self, model: str | None, prompt: str) -> Operation[None]:
        for server in self._servers:
            yield from server.connect(model)
        for server in self._servers:
            server.fixes_length = all(each.takes_ids for each in self._servers)
            # The user's prompt must not come into a prefix cache yet.
            self._deployments.append((yield from self._recorder.find(server, _with_new_prefix(prompt[:100]))))
        target, baseline = self._deployments[0], self._deployments[-1]
        if target is not baseline and (target.job.job, target.replicas) == (baseline.job.job, baseline.replicas):
            raise InvalidRequestError(
                400, f"Both URLs lead to the same replica of {target.job.job}. Give another server as the baseline."
            )
        modules = []
        for deployment in self._deployments:
            modules += yield from modules_of(deployment)
        self._tree = ModuleTree(modules)

    def _search(self, prompt: Prompt, count: int) -> Operation[Outcome]:
        """Checks what the servers really run, and goes eager only where that leaves a question open."""
        findings = yield from self._follow(prompt, count)
        verdicts = {each.summary.verdict for each in findings}
        if "diverged" not in verdicts and (self._was_hidden or verdicts != {"match"}) and self._go_eager():
            findings = yield from self._follow(prompt, count)
        if not findings:
            raise DumpClientError(
                "No capture holds a module of the request, even when run eagerly. See `dumpd status`."
            )
        if findings[-1].summary.cause:
            return (yield from self._explain(findings[-1]))
        return (yield from self._conclude(findings))

    def _go_eager(self) -> bool:
        """Returns whether that changes anything."""
        if self._is_eager or not any(each.is_compiled for each in self._deployments):
            return False
        self._say("Compiled code hides some modules, so the request now runs eagerly.")
        self._is_eager = True
        return True

    def _follow(self, prompt: Prompt, count: int) -> Operation[list[Finding]]:
        """Compares `count` new tokens. Gives all the findings, or only one that has a cause."""
        findings: list[Finding] = []
        while True:
            swept = yield from self._sweep(prompt, count)
            if swept and swept[-1].summary.cause:
                return swept
            findings += swept
            partings = [(alike, each) for each in swept if (alike := each.parts_after) is not None and alike >= 0]
            if not partings or count == 1:
                return findings
            alike, parted = min(partings, key=lambda each: each[0])
            self._say(f"The servers part at new token {alike + 1}. Both now go on from the target's.")
            prompt, count = (yield from self._continued(parted, alike + 1)), max(1, count - alike - 1)

    def _sweep(self, prompt: Prompt, count: int) -> Operation[list[Finding]]:
        """Compares every module, in as few pieces as fit. Gives all the findings, or only one that has a cause."""
        waiting, seen = [WHOLE], set[Piece]()
        agreeing: list[Finding] = []
        suspects: list[tuple[Cause, Finding]] = []
        while waiting:
            if (piece := waiting.pop()) in seen:
                continue
            seen.add(piece)
            parts, size = self._tree.split(piece), self._tree.size_of(piece) if piece.parent is None else 0
            if parts and (size > _LIKELY_TO_FIT * self._too_large or len(piece.filter) > MAX_FILTER_LENGTH):
                waiting += reversed(parts)
                continue
            self._say(f"Capturing {piece}.")
            sent, recordings = yield from self._record(prompt, count, may_give_up=bool(parts), filter=piece.filter)
            is_too_large = bool(parts) and recordings[-1].overflowed
            is_unneeded = piece != WHOLE and all(each.ran_nothing for each in recordings)
            if is_too_large or is_unneeded or any(each.wants_eager and not each.capture.tensors for each in recordings):
                yield from self._recorder.discard([each.capture.id for each in recordings])
                if is_too_large:
                    self._say("That is too large for one capture, so it is taken in parts.")
                    self._too_large = min(self._too_large, size or math.inf)
                    waiting += reversed(parts)
                continue
            finding = yield from self._compare(sent, count, recordings)
            if (cause := finding.summary.cause) is None:
                agreeing.append(finding)
                yield from self._recorder.discard(finding.captures if piece != WHOLE else [])
            elif cause.kind in _HAS_NO_LINE or (
                self._tree.shows_all_of(piece, cause.module)
                and not (piece.parent is not None and any(each.capture.fused for each in recordings))
            ):
                return [finding]
            else:
                suspects.append((cause, finding))
                waiting += [Piece((member,)) for member in piece.members if member == cause.module]
        # A difference that was seen stands, even if no closer look has shown it again.
        return [max(suspects, key=lambda each: _closeness(each[0]))[1]] if suspects else agreeing

    def _record(
        self, prompt: Prompt, count: int, *, may_give_up: bool = False, **settings: Any
    ) -> Operation[tuple[Prompt, list[Recording]]]:
        """Captures the same request on each server. With `may_give_up`, it stops at a capture that overflows."""
        sent = _with_new_prefix(prompt) if self._changes_prompt and isinstance(prompt, str) else prompt
        recordings: list[Recording] = []
        for deployment in self._deployments:
            eager = self._is_eager and deployment.is_compiled
            made = yield from self._recorder.record(deployment, sent, count, eager=eager, **settings)
            recordings.append(made)
            is_hidden = made.wants_eager and not (settings["filter"] and made.ran_nothing)
            deployment.is_compiled |= is_hidden or made.capture.fused > 0
            # Fused code is checked by the values on both sides of it, and a piece may end between the two.
            self._was_hidden |= is_hidden or (made.capture.fused > 0 and bool(settings["filter"]))
            if made.lacks_prefix and not self._changes_prompt:
                self._say(f"The {deployment.server.role} has cached the prompt, so a new number will go before it.")
                self._changes_prompt = True
            elif is_hidden and (self._is_eager or "ops" in settings):
                self._is_eager = True
            elif may_give_up and made.overflowed:
                break
            else:
                continue
            yield from self._recorder.discard([each.capture.id for each in recordings])
            return (yield from self._record(prompt, count, may_give_up=may_give_up, **settings))
        return sent, recordings

    def _compare(self, prompt: Prompt, count: int, recordings: list[Recording]) -> Operation[Finding]:
        target, *baseline = (each.capture.id for each in recordings)
        self._say(f"Comparing {target} with {baseline[0] if baseline else 'the reference'}.")
        have_parted = answers_differ(recordings)
        more: dict[str, Any] = {"common_tokens": True} if have_parted else {}
        # Where a good server answers the same, the sampler is right, whatever penalties both apply.
        if (have_parted or not baseline) and recordings[0].prompt_tokens:
            more["greedy_from"] = recordings[0].prompt_tokens
        summary = yield from self._judge(next(iter(baseline), None), target, more)
        problems = []
        for each in recordings:
            role = each.deployment.server.role
            if each.overflowed:
                problems.append(f"One module of the {role} does not fit. Raise --max-bytes, or shorten the prompt.")
            elif each.lacks_prefix:
                problems.append(f"The {role}'s capture lacks the prompt's first tokens. Turn its prefix cache off.")
            elif have_parted and summary.tokens and summary.tokens[f"{role}_compared"] < each.prompt_tokens:
                problems.append("The servers turn the prompt into different tokens. Compare their tokenizers.")
        return Finding(prompt, count, recordings, with_remarks(summary, problems))

    def _continued(self, parted: Finding, count: int) -> Operation[Prompt]:
        """The prompt with the target's first `count` tokens after it."""
        target, answer = self._servers[0], parted.recordings[0].answer
        if all(each.takes_ids for each in self._servers) and answer.prompt_ids and answer.new_ids:
            return answer.prompt_ids + answer.new_ids[:count]
        shorter = yield from target.complete(parted.prompt, count, self._recorder.new_request_id())
        return f"{parted.prompt}{shorter.text}"

    def _explain(self, finding: Finding) -> Operation[Outcome]:
        notes: list[str] = []
        try:
            finding = yield from self._look_closer(finding, notes)
        except DumpClientError as error:  # The verdict stands without its line.
            notes.append(f"No line is named, since a further capture failed: {error}")
        # The other captures go, so that each job's newest is the one that the report is about.
        yield from self._recorder.undo(kept=finding.captures)
        cause = finding.summary.cause
        if cause and cause.kind not in _HAS_NO_LINE and not cause.tokens and finding.summary.tokens:
            notes.append(f"No token stands out: the difference is spread over the tokens of step {cause.step}.")
        notes += [_answers_of(finding), *_how_it_ran(finding)]
        return Outcome(with_remarks(finding.summary, notes=notes), [finding.summary.id])

    def _look_closer(self, finding: Finding, notes: list[str]) -> Operation[Finding]:
        """Gives the finding that says most, with its line, and adds to `notes` what a reader should know of that."""
        cause = finding.summary.cause
        if cause is None or cause.module is None or cause.kind in _HAS_NO_LINE:
            return finding
        if not self._go_eager():
            notes += yield from self._find_line(finding, cause, cause.module)
            return finding
        eager = yield from self._follow(finding.prompt, finding.count)
        if eager and eager[-1].summary.cause:
            return (yield from self._look_closer(eager[-1], notes))
        if eager and all(each.summary.verdict == "match" for each in eager):
            notes.append("Run eagerly, the request matches. So only the compiled code or a graph has the fault.")
        else:
            notes.append("No line is named. An eager run shows no fault, but could not be compared in full.")
        return finding

    def _find_line(self, finding: Finding, cause: Cause, module: str) -> Operation[list[str]]:
        """Puts the line into the cause, and gives what a reader should know of it."""
        self._say(f"The first difference is in {module or 'the root'}. Capturing its operators.")
        count, wanted = min(finding.count, cause.step + 1), self._tree.operators_of(module)
        sent, recordings = yield from self._record(finding.prompt, count, filter=wanted, ops=True, fingerprints=False)
        # Two implementations have few operators in common, so those of only one of them say nothing.
        again = None if finding.summary.pairs else (yield from self._compare(sent, count, recordings)).summary
        if again and again.verdict == "match":
            return ["No line is named, since the fault did not show when the request was sent again."]
        if (closer := again and again.cause) and closer.module == module and closer.source:
            cause.source, cause.code = closer.source, closer.code
            if "Only the baseline runs" in closer.evidence:
                return ["That line is the baseline's, and the target runs nothing like it."]
            if "may start earlier" in closer.evidence and any(each.capture.dropped for each in recordings):
                return ["The fault may lie just before that line, since some operators could not be captured."]
            return []
        if maker := (yield from operator_that_made(cause, recordings[0].capture.id)):
            cause.source, cause.code = maker.tags["source"], maker.tags["code"]
            return ["That line makes the tensor. The fault may lie before it, as the runs' operators do not pair."]
        if any(each.overflowed for each in recordings):
            return ["No line is named, since that module's operators do not fit. Raise --max-bytes."]
        return ["No line is named, since none of that module's operators is seen to make the difference."]

    def _conclude(self, findings: list[Finding]) -> Operation[Outcome]:
        first, problems = findings[0], []
        notes = [_answers_of(first), *_how_it_ran(first)]
        if len(findings) > 1:
            notes.append(f"This joins {len(findings)} comparisons, which together cover every module.")
        with_logits = [each for each in findings if each.summary.outputs] or findings
        for parted in (each for each in with_logits if each.answers_differ):
            if (parted.summary.outputs or {}).get("top1_changed"):
                notes.insert(0, "The servers answer differently, and their logits are near enough to tie.")
            elif not parted.summary.problems:
                problems.append(
                    "The servers answer differently, and no tie in their logits explains that. "
                    "Compare their samplers, their rules for stopping, and how they turn tokens into text."
                )
        if first.count > 1 and not any(each.covers_decoding for each in findings):
            problems.append(
                "No step of decoding was compared, since the answers ended or parted. Try another --prompt."
            )
        for recording in (each for each in first.recordings if each.is_eager):
            server = recording.deployment.server
            served = yield from server.complete(first.prompt, first.count, self._recorder.new_request_id())
            if served.text != recording.answer.text:
                problems.append(
                    f"The {server.role} answers {served.text!r} from its compiled code, and otherwise when it runs "
                    "eagerly. Only the eager run was compared in full, so look at the compiled code or its graphs."
                )
        summary = with_remarks(merged([each.summary for each in findings]), problems, notes)
        yield from self._recorder.keep_only([summary.baseline, summary.target])
        return Outcome(summary, [each.summary.id for each in findings])


def _answers_of(finding: Finding) -> str:
    said = (f"the {each.deployment.server.role} answers {each.answer.text[:80]!r}" for each in finding.recordings)
    prompt = repr(finding.prompt[:80]) if isinstance(finding.prompt, str) else f"{len(finding.prompt)} token ids"
    return f"To {prompt}, {' and '.join(said)}."


def _how_it_ran(finding: Finding) -> list[str]:
    roles = " and the ".join(each.deployment.server.role for each in finding.recordings if each.is_eager)
    return [f"The {roles} ran this request eagerly, outside compiled code and graphs."] * bool(roles)


def _with_new_prefix(prompt: str) -> str:
    """It takes the place of an earlier one, so that the tokens keep their positions."""
    return f"{secrets.randbelow(10**9):09} {re.sub(r'^[0-9]{9} ', '', prompt)}"


def _closeness(cause: Cause) -> tuple[int, bool]:
    """A cause in a deeper module says more, as does one whose inputs were seen."""
    return len(cause.module.split(".")) if cause.module else 0, "may start earlier" not in cause.evidence
