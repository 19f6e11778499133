"""What the controller can ask a rank: for each topic, its arguments and its result."""
# ruff: noqa: RUF012  # pydantic copies a default, and ruff cannot see that these are its models.

from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from dumpd.protocol.messages import MessagePart, Result, Whole

Arguments = TypeVar("Arguments", bound=BaseModel)


@dataclass(frozen=True)
class Topic(Generic[Arguments, Result]):
    """One kind of question, with the types of its arguments and of its result."""

    name: str
    arguments: type[Arguments]
    result: type[Result]


class NoArguments(MessagePart):
    """The arguments of a topic that takes none."""


class StackFrame(MessagePart):
    """One frame of a Python stack."""

    file: str
    line: int
    function: str


class BlockingCall(MessagePart):
    """The torch.distributed function that a thread stands in. `wait` is that of a send or recv begun earlier."""

    op: str
    group: str | None = None
    peer: int | None = None
    """The world rank at the other end of a send or recv, or the root of a collective."""
    tag: int = 0
    dtype: str | None = None


class Thread(MessagePart):
    """One of a rank's threads, with its stack."""

    id: int
    name: str
    frames: list[StackFrame]
    call: BlockingCall | None = None
    role: Literal["idle", "working"] | None = None
    """Whether it is known to wait for a request. None for one that has no part in the model's work."""
    has_ended: bool = False
    """It ran steps in a loop, and is gone. Its frames are those of its last step."""


class FrontEnd(MessagePart):
    """A process on the rank's host that may take its requests over HTTP."""

    pid: int
    threads: list[Thread] = []
    """Those that have a request in hand, and tasks likewise."""
    is_silent: bool = False


class Threads(MessagePart):
    """The result of `stacks`."""

    threads: list[Thread]


class FlightRecord(MessagePart):
    """One operation in torch's flight recorder."""

    order: int
    """Counts all that the rank has issued through this back end."""
    seq: int
    op: str
    is_p2p: bool = False
    peer: int | None = None
    input_sizes: list[list[int]] = []
    output_sizes: list[list[int]] = []
    dtype: str | None = None
    state: Literal["unfinished", "finished", "failed"] = "finished"
    issued_at: float
    duration: float | None = None
    thread: int | None = None


class GroupRecords(MessagePart):
    """What a rank's flight recorder holds for one back end of one process group."""

    name: str
    description: str
    backend: str
    members: list[int]
    reached: int | None = None
    """The rank has issued no collective with a higher `seq`."""
    counter: int | None = None
    """The back end's own count of operations. gloo's includes sends and recvs, which leave no other trace."""
    entries: list[FlightRecord] = []
    is_unread: bool = False
    """Its recorder is not safe to read, so only its counter is known."""


UNREAD = (
    "Before torch 2.14.1, reading the flight recorder of NCCL or XCCL can crash a rank, so dumpd only counts their "
    "collectives. Upgrade torch to have them listed, and to find mismatches and stragglers among them. "
    "dumpd also only counts them while a rank captures a CUDA graph."
)


class ActivityQuery(MessagePart):
    """The arguments of `look`."""

    limit: Whole
    """How many finished operations to give for each group."""


class RankActivity(MessagePart):
    """What one rank is doing at one moment."""

    at: float
    step: Whole
    in_model: bool
    has_work: bool = False
    """Its engine says that it is not idle."""
    world_rank: int | None = None
    world_size: int | None = None
    groups: list[GroupRecords] = []
    threads: list[Thread] = []
    front_ends: list[FrontEnd] = []
    blind_spots: list[str] = []
    """Why some collectives leave no record, with the remedy."""


class PreviewQuery(MessagePart):
    """The arguments of `preview`."""

    settings: dict[str, Any]
    """As in an order."""


class Module(MessagePart):
    """One of the model's modules, and whether the filter matches it."""

    path: str
    module_class: str
    layer_id: int | None = None
    matches: bool = False


class PreviewMatches(MessagePart):
    """The result of `preview`."""

    modules: list[Module]
    warnings: list[str]


class RequestQuery(MessagePart):
    """The arguments of `request`."""

    request_id: str
    keeps_watching: bool


class RequestSeen(MessagePart):
    """The result of `request`."""

    was_seen: bool


REQUEST = Topic("request", RequestQuery, RequestSeen)
STACKS = Topic("stacks", NoArguments, Threads)
LOOK = Topic("look", ActivityQuery, RankActivity)
PREVIEW = Topic("preview", PreviewQuery, PreviewMatches)
