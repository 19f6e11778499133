"""Tells a convention from a bug by what follows: a difference is a convention only if the next common values agree.

What is found to be one is left out or rearranged. All else stays paired as it is, for the judges to decide.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from dumpd.comparator.ports.matches import NEAR, WITNESSES, Claims, Match, NoiseProfile
from dumpd.comparator.ports.search import Proposal

_VANISHED, _SURELY_VANISHED = 4, 12
"""How many times smaller a difference must have become: if what is left may be rounding, and in any case."""
_CARRIED, _LEAST_SHARE = 0.35, 0.15
"""A difference is carried on if it has this cosine with a later one, which holds at least this share of it."""


def confirmed(proposals: Sequence[Proposal], floor: float) -> list[Match]:
    """The matches to compare by, in the frame's order."""
    claims = Claims(floor, (each.match for each in proposals))
    single_claims = Claims(floor, (each.match for each in proposals if not each.match.value.is_a_sum))
    rivalled = {each for each in proposals if not each.is_certain and claims.has_a_rival(each.match)}
    later = _LaterMatches(NoiseProfile(floor, [each.match for each in proposals if each not in rivalled]))
    returned = Counter[Hashable](
        it.match.contents for it in proposals if it not in rivalled and it.match.value.entry.kind == "output"
    )
    vanished, borne_out, followed = set[Proposal](), set[Hashable](), set[Hashable]()
    for each in reversed(proposals):
        if each.match.arrangement.is_in_order or not _is_filtered(each.match) or later.follows(each.match):
            followed.add(each.match.layers_rule)
        if fallback := each.fallback:
            is_taken = fallback.contents != each.match.contents and (
                single_claims.has_a_rival(fallback) or not later.follows(fallback)
            )
            borne_out.update([each.match.layers_rule] * (is_taken or later.shows_nothing_of(fallback)))
        if each in rivalled and _may_share_its_source(each.match, returned, later):
            rivalled.remove(each)
        is_a_jump = not each.is_certain and (each in rivalled or not later.noise.explains(each.match))
        if is_a_jump and (later.shows_nothing_of(each.match) or later.cannot_tell(each.match)):
            vanished.add(each)
        elif each not in rivalled:
            later.prepend(each.match)
    layers: dict[Hashable, list[Proposal]] = defaultdict(list)
    for each in proposals:
        layers[each.match.layers_rule].append(each)
    refuted = {rule for rule, own in layers.items() if _is_refuted(own, vanished, rivalled, later.noise)}
    refuted |= layers.keys() - followed
    beaten = {each for each in rivalled if each in vanished or each.match.value.is_a_sum}
    kept = [each for each in proposals if not (each.match.layers_rule in refuted or each in beaten)]
    # A table is made long before a layer uses it. If its difference shows there, it differs wherever it is passed.
    shown = {(it.match.value.content, it.match.contents) for it in kept if it.match.error < NEAR}
    passed_on = (it for it in proposals if it.is_certain or (it.match.value.content, it.match.contents) in shown)
    return [
        each.fallback if each.fallback and each.match.layers_rule not in borne_out else each.match
        for each in sorted({*kept, *passed_on}, key=lambda each: each.match.value.position)
    ]


def _may_share_its_source(match: Match, returned: Counter[Hashable], later: "_LaterMatches") -> bool:
    """Two values have one counterpart if a bug changes what the other side only hands on, as a wrapper or dropout does.

    `returned` says how many of the frame's modules return each counterpart unchanged.
    """
    if match.value.is_a_sum or match.arrangement.is_scaled or not match.arrangement.straightened.is_identity:
        return False
    theirs = [each.entry.kind == "output" for each in match.sources[0][1].holders]
    is_left_over = match.sample.holders[0].entry.kind == "output" and sum(theirs) > max(
        theirs[0], returned[match.contents]
    )
    return is_left_over or later.carries(match)


def _is_filtered(match: Match) -> bool:
    return any(each.terms[0].side.is_filtered for each in (match.value, match.sources[0][0]))


def _is_refuted(layers: list[Proposal], vanished: set[Proposal], rivalled: set[Proposal], noise: NoiseProfile) -> bool:
    """Whether a rule pairs two different things. One that holds well in some layer shows a bug in the others."""
    if not (own := [each for each in layers if each not in rivalled]):
        return True
    gone = [each.match.error for each in layers if each in vanished or each in rivalled]
    lasting = [each for each in own if each not in vanished and not noise.explains(each.match)]
    return len(gone) >= max(1, len(lasting)) and _VANISHED * min(each.match.error for each in own) > min(gone)


class _LaterMatches:
    """The matches after the one at hand, as the frame is gone through backwards."""

    def __init__(self, noise: NoiseProfile) -> None:
        self.noise = noise
        self._later: list[Match] = []

    def prepend(self, match: Match) -> None:
        if match.sample.is_float:
            self._later.append(match)

    def follows(self, match: Match) -> bool:
        """Whether a later pair is made from it. Under a filter all may be of other branches, as keys are."""
        value = match.value
        if (last := next((it.value for it in self._later if it.value.content != value.content), None)) is None:
            return False
        has_returned = bool(value.fed) and value.fed[0].position <= self._later[0].value.position
        return (
            has_returned
            or value.entry.layer_id is None
            or value.entry.module is None
            or last.entry.layer_id != value.entry.layer_id
        )

    def shows_nothing_of(self, match: Match) -> bool:
        """Whether its difference is gone in the values that follow."""
        if not (self.follows(match) and (witnesses := self._witnesses(match))) or self.carries(match):
            return False
        shown = max(each.error for each in witnesses)
        return shown * (_VANISHED if shown <= self.noise.limit_at(match.value) else _SURELY_VANISHED) < match.error

    def cannot_tell(self, match: Match) -> bool:
        """Two values that are not even near, with nothing that follows from them, may as well be different things."""
        return match.error > NEAR and not self.follows(match)

    def carries(self, match: Match) -> bool:
        """A difference that is added to a large residual stream may be as small as its rounding, and still be there."""
        for each in self._witnesses(match):
            if each.sample.family == match.sample.family and each.difference.shape == match.difference.shape:
                # Rounding is in proportion to each element, and a massive one would otherwise decide alone.
                own, later = match.difference / each.sizes, each.difference / each.sizes
                lengths = float(np.linalg.norm(own)), float(np.linalg.norm(later))
                if np.vdot(own, later) > lengths[0] * max(_CARRIED * lengths[1], _LEAST_SHARE * lengths[0]):
                    return True
        return False

    def _witnesses(self, match: Match) -> list[Match]:
        """The next few new tensors, up to the result of the call that the value goes into."""
        value, fed, found = match.value, match.value.fed, dict[Hashable, Match]()
        for each in (it for it in reversed(self._later) if it.sample.holders[0].position > value.position):
            if len(found) == WITNESSES or (found and fed and each.value.position > fed[-1].position):
                break
            # A copy with other axes is no witness of itself. If the call returns one, the difference goes on outside.
            if each.contents != match.contents or not math.isclose(each.error, match.error, rel_tol=0.2):
                found.setdefault(each.value.content, each)
            elif each.value in fed:
                fed = each.value.fed or fed
        return list(found.values())
