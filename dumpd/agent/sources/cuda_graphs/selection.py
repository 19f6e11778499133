"""Applies a capture's filter to the notes of a model's graphs."""

from msgspec.structs import replace

from dumpd.agent.planning.plan import Plan
from dumpd.agent.sources.cuda_graphs.notes import GraphNotes, GraphRecord, Note

UNSEEN = "dumpd did not see the model's code as it was captured. Attach before the program captures its graphs"
_NEEDS_EAGER = 'a replay shows no "grads" or "ops"'


class Selection:
    """Says which of a graph's values a capture wants, and whether it can have them."""

    def __init__(self, plan: Plan) -> None:
        self._selector = plan.selector
        self._sites = {site.info.path: site for site in plan.sites}
        self._needs_eager = plan.settings.grads or plan.settings.ops

    def decide(self, note: Note) -> bool | None:
        """Returns None where the step or the tags decide."""
        entry = note.entry
        site = None if entry.module is None else self._sites.get(entry.module)
        return None if site is None else self._selector.decide(site, entry.kind, entry.name)

    def wanted(self, notes: GraphNotes) -> list[Note]:
        decided = ((note, self.decide(note) is not False) for note in notes.values)
        return [it._replace(entry=replace(it.entry, selected=may)) for it, may in decided if may or it.entry.role]

    def obstacle(self, record: GraphRecord | None, notes: GraphNotes | None) -> str | None:
        if record is None or notes is None or not notes.was_followed:
            return UNSEEN
        if not (notes.values or notes.calls):
            return None
        return _NEEDS_EAGER if self._needs_eager else record.obstacle
