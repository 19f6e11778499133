"""Front ends that hold a request, or do not answer, while the ranks behind them do nothing."""

from collections.abc import Mapping, Sequence

from dumpd.analysis.hangs.findings import calls_of, sentence
from dumpd.protocol.topics import FrontEnd, RankActivity

_FRAMES_SHOWN = 6


def find_stuck_front_ends(
    ranks: Mapping[tuple[str, int], Sequence[RankActivity]], stuck_after: float
) -> tuple[dict[str, str], bool]:
    """The evidence by replica, and whether the looks suffice. `ranks` are one host's, by replica and rank."""
    moving = (
        looks for looks in ranks.values() if looks[0].step != looks[-1].step or any(each.in_model for each in looks)
    )
    served = {each.pid for looks in moving for each in looks[-1].front_ends}
    found, is_settled = {}, True
    for (replica, _), looks in ranks.items():
        for pid in sorted({each.pid for each in looks[-1].front_ends} - served):
            views = [next((each for each in look.front_ends if each.pid == pid), FrontEnd(pid=pid)) for look in looks]
            if (words := _standing(views)) is None:
                continue
            if (seconds := looks[-1].at - looks[0].at) < stuck_after:
                is_settled = False
            else:
                found[replica] = sentence(
                    f"no step began for {seconds:.1f} s, while the front end in process {pid} {words}"
                )
    return found, is_settled


def _standing(views: list[FrontEnd]) -> str | None:
    if all(view.is_silent for view in views):
        return "did not answer. It is frozen, or holds the GIL"
    answered = [view for view in views if not view.is_silent]
    for thread in answered[-1].threads:
        if all(any(each.id == thread.id for each in view.threads) for view in answered):
            return f"was busy with one request, in {calls_of(thread, _FRAMES_SHOWN) or thread.name}"
    return None
