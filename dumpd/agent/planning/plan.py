"""All that can be worked out about a capture before arming, away from the serving thread."""

from dumpd.agent.output.trigger.consensus import Ballot
from dumpd.agent.ownership.vocabulary import vocabulary_of
from dumpd.agent.planning.selection import Selection
from dumpd.agent.runtime import topology, torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.sites import Site
from dumpd.core.errors import InvalidValueError
from dumpd.protocol.messages import Identity
from dumpd.protocol.settings import Settings


class Plan:
    def __init__(
        self,
        settings: Settings,
        sites: list[Site],
        identity: Identity,
        min_free_bytes: int = 0,
        shared_key: str | None = None,
    ) -> None:
        """`shared_key` is where, in the process group's store, the ranks agree on eager steps and on a trigger."""
        self.settings = settings
        self.min_free_bytes = min_free_bytes
        self.rank = identity.rank
        key = shared_key if identity.size > 1 and topology.in_process_group() else None
        self.agreement_key = key if settings.eager else None
        self.ballot = _ballot(settings, identity, key) if settings.trigger else None
        self.selection = Selection(settings, identity.rank)
        self.root = sites[0] if sites else None
        self.hooked = [site for site in sites[1:] if not site.obstacle and self.selection.can_match(site)]
        self.operator_paths = {
            site.info.path for site in (*sites[:1], *self.hooked) if self.selection.can_match_operators(site)
        }
        if settings.ops or settings.request_id is not None:
            dispatch.prepare_modes()
        self.vocabulary = vocabulary_of(sites, settings.filter) if settings.request_id is not None else frozenset()
        self.weighted = sites if settings.params else []
        self.selected = [site for site in sites if self.selection.selects_module(site)]
        self.expected_paths = [site.info.path for site in self.hooked if self.selection.is_likely_to_match(site)]
        self.problems = list(self.selection.blind_spots(sites))
        self.awaited_request = settings.request_id if topology.shares_requests(identity) else None
        """Steps without it are not counted, unless another rank may hold it: ranks must count alike."""


def _ballot(settings: Settings, identity: Identity, key: str | None) -> Ballot:
    voters = sum(map(settings.selects_rank, range(identity.size)))
    if voters > 1 and key is None:
        raise InvalidValueError(
            '"trigger" needs a process group, whose store tells the other ranks when one fires. '
            'Call init_process_group first, or watch a single rank with "ranks".'
        )
    return Ballot(torch_private.default_store() if voters > 1 else None, f"{key}/trigger", voters)
