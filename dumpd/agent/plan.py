"""All that can be worked out about a capture before arming, away from the serving thread."""

from dumpd.agent import topology
from dumpd.agent.selection import Selection
from dumpd.agent.sites import Site
from dumpd.protocol.messages import Identity
from dumpd.protocol.settings import Settings


class Plan:
    def __init__(
        self,
        settings: Settings,
        sites: list[Site],
        identity: Identity,
        min_free_bytes: int = 0,
        agreement_key: str | None = None,
    ) -> None:
        """`agreement_key` is where, in the process group's store, the ranks agree on their eager steps."""
        self.settings = settings
        self.min_free_bytes = min_free_bytes
        self.agreement_key = agreement_key
        self.selection = Selection(settings.filter, identity.rank)
        self.root = sites[0] if sites else None
        self.hooked = [site for site in sites[1:] if not site.obstacle and self.selection.can_match(site)]
        self.weighted = sites if settings.params else []
        self.expected_paths = [site.info.path for site in self.hooked if self.selection.is_likely_to_match(site)]
        self.problems = list(self.selection.blind_spots(sites))
        self.awaited_request = settings.request_id if topology.shares_requests(identity) else None
        """Steps without it are not counted, unless another rank may hold it: ranks must count alike."""
