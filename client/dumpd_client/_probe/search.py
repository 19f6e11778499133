"""Sends a request as often as it takes to compare every module and token, and stops at the first cause."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from dumpd_client._models import Cause, Summary
from dumpd_client._operations import Operation
from dumpd_client._probe.findings import HAS_NO_LINE, Finding, answers_differ, with_remarks
from dumpd_client._probe.pieces import MAX_FILTER_LENGTH, WHOLE, ModuleTree, Piece
from dumpd_client._probe.recording import Deployment, Recorder, Recording
from dumpd_client._probe.servers import Prompt, with_new_prefix

_LIKELY_TO_FIT = 0.6
"""A piece is tried only if it has at most this share of the modules of one that was too large."""


class Judge(Protocol):
    """Whoever compares a probe's captures."""

    def compare(self, baseline: str | None, target: str, more: dict[str, Any]) -> Operation[Summary]:
        """Without a baseline, it compares with the reference. It adds the options in `more` to the user's."""

    def keep_only(self, kept: str | None) -> Operation[None]:
        """Ends and deletes every other comparison that it has on the controller. It raises nothing of its own."""


class Search:
    """Remembers what it has learned of the deployments, of which the target is the first."""

    def __init__(
        self, deployments: list[Deployment], recorder: Recorder, judge: Judge, progress: Callable[[str], None]
    ) -> None:
        self.say = progress
        self.tree = ModuleTree(module for each in deployments for module in each.modules)
        self.target_modules = {module.path for module in deployments[0].modules}
        self.was_hidden = False
        """Whether compiled code has hidden modules that a capture was to check."""
        self._deployments, self._recorder, self._judge = deployments, recorder, judge
        self._too_large = math.inf
        """The fewest modules that have not fitted into one capture."""
        self._changes_prompt = False
        self._has_open_sums = False
        """Whether a piece has ended in partial sums, which the ranks add up only in a later module."""
        self._is_eager = False
        """Whether the compiled servers now run the probe's requests eagerly."""

    def go_eager(self) -> bool:
        """Returns whether that changes anything."""
        if self._is_eager or not any(each.is_compiled for each in self._deployments):
            return False
        self.say("Compiled code hides some modules, so the request now runs eagerly.")
        self._is_eager = True
        return True

    def follow(self, prompt: Prompt, count: int) -> Operation[list[Finding]]:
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
            self.say(f"The servers part at new token {alike + 1}. Both now go on from the target's.")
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
            parts, size = self.tree.split(piece), self.tree.size_of(piece) if piece.parent is None else 0
            wanted = piece.with_results_around if self._has_open_sums else piece.filter
            if parts and (size > _LIKELY_TO_FIT * self._too_large or len(wanted) > MAX_FILTER_LENGTH):
                waiting += reversed(parts)
                continue
            self.say(f"Capturing {piece}.")
            sent, recordings = yield from self.record(prompt, count, may_give_up=bool(parts), filter=wanted)
            is_too_large = bool(parts) and recordings[-1].overflowed
            is_unneeded = piece != WHOLE and all(each.ran_nothing for each in recordings)
            if is_too_large or is_unneeded or any(each.wants_eager and not each.capture.tensors for each in recordings):
                yield from self._recorder.discard([each.capture.id for each in recordings])
                if is_too_large:
                    self.say("That is too large for one capture, so it is taken in parts.")
                    self._too_large = min(self._too_large, size or math.inf)
                    waiting += reversed(parts)
                continue
            finding = yield from self.compare(sent, count, recordings)
            if finding.has_open_sums and wanted != piece.with_results_around:
                self._has_open_sums = True
                seen.remove(piece)
                waiting.append(piece)
                yield from self._recorder.discard(finding.captures)
            elif (cause := finding.summary.cause) is None:
                agreeing.append(finding)
                yield from self._recorder.discard(finding.captures if piece != WHOLE else [])
            elif cause.kind in HAS_NO_LINE or (
                self.tree.shows_all_of(piece, cause.module)
                and not (piece.parent is not None and any(each.capture.fused for each in recordings))
            ):
                return [finding]
            else:
                suspects.append((cause, finding))
                waiting += [Piece((member,)) for member in piece.members if member == cause.module]
        # A difference that was seen stands, even if no closer look has shown it again.
        return [max(suspects, key=lambda each: _closeness(each[0]))[1]] if suspects else agreeing

    def record(
        self, prompt: Prompt, count: int, *, may_give_up: bool = False, **settings: Any
    ) -> Operation[tuple[Prompt, list[Recording]]]:
        """Captures the same request on each server. With `may_give_up`, it stops at a capture that overflows."""
        sent = with_new_prefix(prompt) if self._changes_prompt and isinstance(prompt, str) else prompt
        recordings: list[Recording] = []
        for deployment in self._deployments:
            eager = self._is_eager and deployment.is_compiled
            made = yield from self._recorder.record(deployment, sent, count, eager=eager, **settings)
            recordings.append(made)
            is_hidden = made.wants_eager and not (settings["filter"] and made.ran_nothing)
            deployment.is_compiled |= is_hidden or made.capture.fused > 0
            # Fused code is checked by the values on both sides of it, and a piece may end between the two.
            self.was_hidden |= is_hidden or (made.capture.fused > 0 and bool(settings["filter"]))
            if made.lacks_prefix and not self._changes_prompt:
                self.say(f"The {deployment.server.role} has cached the prompt, so a new number will go before it.")
                self._changes_prompt = True
            elif is_hidden and (self._is_eager or "ops" in settings):
                self._is_eager = True
            elif may_give_up and made.overflowed:
                break
            else:
                continue
            yield from self._recorder.discard([each.capture.id for each in recordings])
            return (yield from self.record(prompt, count, may_give_up=may_give_up, **settings))
        return sent, recordings

    def compare(self, prompt: Prompt, count: int, recordings: list[Recording]) -> Operation[Finding]:
        target, *baseline = (each.capture.id for each in recordings)
        self.say(f"Comparing {target} with {baseline[0] if baseline else 'the reference'}.")
        have_parted = answers_differ(recordings)
        more: dict[str, Any] = {"common_tokens": True} if have_parted else {}
        # Where a good server answers the same, the sampler is right, whatever penalties both apply.
        if (have_parted or not baseline) and recordings[0].prompt_tokens:
            more["greedy_from"] = recordings[0].prompt_tokens
        summary = yield from self._judge.compare(next(iter(baseline), None), target, more)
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
        target, answer = self._deployments[0].server, parted.recordings[0].answer
        if all(each.server.takes_ids for each in self._deployments) and answer.prompt_ids and answer.new_ids:
            return answer.prompt_ids + answer.new_ids[:count]
        shorter = yield from target.complete(parted.prompt, count, self._recorder.new_request_id())
        return f"{parted.prompt}{shorter.text}"


def _closeness(cause: Cause) -> tuple[int, bool]:
    """A cause in a deeper module says more, as does one whose inputs were seen."""
    return len(cause.module.split(".")) if cause.module else 0, not cause.may_start_earlier
