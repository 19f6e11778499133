"""Works out all that can be known of a capture before it is armed, away from the serving thread."""

from dumpd.agent.ownership.vocabulary import vocabulary_of
from dumpd.agent.planning.selection import TensorSelector
from dumpd.agent.runtime import topology
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.sites import Site
from dumpd.core.errors import InvalidValueError
from dumpd.protocol.messages import Identity
from dumpd.protocol.settings import Settings


class Plan:
    """A capture's settings, applied to one rank's model. It holds the model, so nothing keeps it after arming."""

    def __init__(
        self,
        settings: Settings,
        sites: list[Site],
        identity: Identity,
        *,
        is_offline: bool,
        min_free_bytes: int = 0,
        shared_key: str | None = None,
    ) -> None:
        """`shared_key` is where, in the process group's store, the ranks agree on eager steps and on a trigger."""
        self.settings = settings
        self.is_offline = is_offline
        """Whether this is `record`, whose model waits for the disk and for devices, and which has no default limits."""
        self.limits = settings if is_offline else settings.with_default_limits()
        self.min_free_bytes = min_free_bytes
        self.rank = identity.rank
        self.rank_count = sum(map(settings.selects_rank, range(identity.size)))
        """How many of the replica's ranks capture."""
        key = shared_key if identity.size > 1 and topology.in_process_group() else None
        self.eager_key = key if settings.eager else None
        self.trigger_key = _trigger_key(key) if settings.trigger and self.rank_count > 1 else None
        self.keeps_statistics = settings.mode == "stats" or settings.trigger is not None
        self.selector = TensorSelector(settings, identity.rank)
        self.root = sites[0] if sites else None
        self.sites = sites
        self.hooked = [site for site in sites[1:] if not site.obstacle and self.selector.can_match(site)]
        self.in_compiled_code = [site for site in sites if self.selector.looks_into(site)]
        self.operator_paths = {
            site.info.path for site in (*sites[:1], *self.hooked) if self.selector.can_match_operators(site)
        }
        if settings.ops or settings.request_id is not None:
            dispatch.prepare_modes()
        self.vocabulary = vocabulary_of(sites, settings.filter) if settings.request_id is not None else frozenset()
        self.weighted = sites if settings.params else []
        self.selected = [site for site in sites if self.selector.selects_module(site)]
        self.expected_paths = [
            site.info.path for site in (*self.hooked, *self.in_compiled_code) if self.selector.is_likely_to_match(site)
        ]
        self.problems = list(self.selector.blind_spots(sites))
        self.awaited_request = settings.request_id if topology.shares_requests(identity) else None
        """If set, only steps that hold this request count. It is not set where ranks are given different requests,
        since all ranks must count alike."""


def _trigger_key(shared_key: str | None) -> str:
    if shared_key is None:
        raise InvalidValueError(
            '"trigger" needs a process group, whose store tells the other ranks when one fires. '
            'Call init_process_group first, or watch a single rank with "ranks".'
        )
    return f"{shared_key}/trigger"
