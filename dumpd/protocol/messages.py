"""The wire protocol. A message is one JSON frame, and those that steer a rank carry their sender's whole state."""

import json
import zlib
from importlib import metadata
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from dumpd.core.errors import DumpdError, InvalidValueError, TooLargeError
from dumpd.core.wording import listing, shortened
from dumpd.protocol.names import MAX_RANKS, check_name
from dumpd.protocol.settings import Settings
from dumpd.protocol.validation import validated

PROTOCOL_VERSION = 1
HEARTBEAT_SECONDS = 1.0
REDIAL_SECONDS = 5.0
"""An agent that has heard nothing for this long makes a new connection."""
SETTLE_SECONDS = 0.1
"""Before a capture's first step, work that starts this long after the last forward pass belongs to the next one."""
MAX_MESSAGE_BYTES = 2**20
MAX_WIRE_BYTES = MAX_MESSAGE_BYTES + 33
"""The sockets' own limit, which also counts what CURVE adds to each frame."""
MAX_ANSWER_BYTES = 64 * 2**20
"""The limit on an answer's JSON, which travels compressed in one message."""
SAME_RELEASE = "Install the same release of dumpd for the agents and the controller."

try:
    RELEASE = metadata.version("dumpd")
except metadata.PackageNotFoundError:  # Run from a folder of source.
    RELEASE = "unknown"

Phase = Literal["armed", "recording", "flushing", "done"]
JobName = Annotated[str, AfterValidator(lambda name: check_name(name, "job"))]
CaptureName = Annotated[str, AfterValidator(lambda name: check_name(name, "capture"))]
Whole = Annotated[int, Field(ge=0, lt=2**63)]


class ProtocolError(DumpdError):
    """A frame that is not a message of this protocol version."""


class VersionError(ProtocolError):
    """A dumpd message of another protocol version."""


class MessagePart(BaseModel):
    """The base of everything that travels between an agent and the controller."""

    # Unknown fields are ignored, so that a later release can add some without a new version.
    # pydantic's string cache would keep the names, tokens and checksums of thousands of past captures.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, cache_strings=False)


class _Message(MessagePart):
    # Every version must keep these two, so that peers which do not fit can say so.
    protocol: int = PROTOCOL_VERSION
    release: str = RELEASE

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()


class Identity(MessagePart):
    """Which rank an agent is, and where it runs."""

    job: JobName
    replica: str
    rank: Whole
    size: Annotated[int, Field(gt=0, le=MAX_RANKS)]
    """How many ranks the replica has."""
    parallel: dict[str, tuple[int, int]]
    host: str
    pid: int


class WindowReport(MessagePart):
    """How far one rank has come with one capture."""

    token: str
    name: str
    phase: Phase
    first: Whole
    """The first step that had not begun when the rank was armed."""
    stop_reason: str | None = None
    fired: str | None = None
    """What set the trigger off, in words."""
    dropped: Whole = 0
    warnings: list[str] = []
    failure: str | None = None
    """Set when the rank could not arm, or could not leave its own account in the capture's folder."""
    late: str | None = None
    """What the last step turned out to lack, after the rank had written its account."""


class ResourceUsage(MessagePart):
    """What dumpd costs one rank: the first three at this moment, the others since it attached."""

    queue_bytes: Whole = 0
    queue_limit_bytes: Whole = 0
    spool_bytes: Whole = 0
    written_bytes: Whole = 0
    dropped_tensors: Whole = 0
    hook_seconds: float = 0.0


class Status(_Message):
    """Agent to controller: the rank's whole state. It is sent as a heartbeat, on a change, and for a new `serial`."""

    identity: Identity
    serial: Whole
    """The serial of the last `Desired` that the rank applied."""
    step: Whole
    """Steps begun since attach."""
    quiet_seconds: Annotated[float, Field(ge=0)]
    """Time since the model last ran; 0 while it runs."""
    windows: list[WindowReport] = []
    usage: ResourceUsage = ResourceUsage()
    warnings: list[str] = []
    """About how the process was attached to, such as an adapter that does not fit."""
    leaving: bool = False


class CaptureOrder(MessagePart):
    """Tells a rank to make one capture. Without `start` it arms the rank, and with `start` it seals the window."""

    token: str
    name: CaptureName
    folder: str
    settings: dict[str, Any]
    """Only the settings that differ from their defaults, so that an older agent fails only if a new one is used."""
    seal_within: float
    """Seconds after which a rank that is still not sealed gives up."""
    start: Whole | None = None

    def read_settings(self) -> Settings:
        return read_settings(self.settings)


def read_settings(given: dict[str, Any]) -> Settings:
    """Refuses a setting that this release does not know, since ignoring it would make the wrong capture."""
    if unknown := sorted(given.keys() - Settings.model_fields.keys()):
        raise InvalidValueError(f"it runs dumpd {RELEASE}, which has no setting {listing(unknown)}. {SAME_RELEASE}")
    return validated(Settings, given)


class Question(MessagePart):
    """Something that the controller wants to know of a rank. Answering changes nothing there."""

    id: str
    topic: str
    arguments: dict[str, Any] = {}


class Desired(_Message):
    """Controller to agent: what the rank must be doing now. Without an order, it must not capture."""

    serial: Whole
    order: CaptureOrder | None = None
    called_off: list[str] = []
    """The latest captures that were ended on purpose. One whose order just vanishes was cut short by a fault."""
    questions: list[Question] = []
    """Those that this rank has not answered yet."""


class Answer(_Message):
    """Agent to controller. A second frame holds the topic's result, as `pack` makes it."""

    question: str
    failure: str | None = None
    heard_at: float
    sent_at: float
    """This and `heard_at` are by the rank's wall clock, which lets the controller set it against its own."""


class Ticket(MessagePart):
    """Names the capture and the rank that a spool's files belong to."""

    job: JobName
    name: CaptureName
    token: str
    replica: str
    rank: Whole


class Chunk(_Message):
    """Agent to controller, on a connection of its own. A second frame holds the file's bytes from `offset` on."""

    ticket: Ticket
    file: CaptureName
    size: Whole
    checksum: str
    """The checksum of the bytes from `base` up to `size`."""
    offset: Whole
    base: Whole = 0
    """How much of a journal has been delivered before, so that one which grows for hours is not read again."""


class Receipt(_Message):
    """The answer to a `Chunk`."""

    have: Whole = 0
    """How many of the file's bytes the controller holds. All of them means verified and in place."""
    refusal: str | None = None
    is_final: bool = False
    """The refusal will stand, because the capture no longer exists."""


Message = TypeVar("Message", Status, Desired, Answer, Chunk, Receipt)
Result = TypeVar("Result", bound=BaseModel)


def decode(kind: type[Message], frame: bytes) -> Message:
    _read_fields(frame)
    try:
        return kind.model_validate_json(frame)
    except ValidationError as error:
        raise _malformed(kind, error) from None


def decode_header(frame: bytes) -> Answer | Chunk:
    """The first of an agent's two frames."""
    return decode(Answer, frame) if "question" in _read_fields(frame) else decode(Chunk, frame)


def pack(result: BaseModel) -> bytes:
    text = result.model_dump_json(exclude_defaults=True).encode()
    if len(text) > MAX_ANSWER_BYTES or len(packed := zlib.compress(text)) > MAX_MESSAGE_BYTES:
        raise TooLargeError(f"Its answer of {len(text):,} bytes does not fit into a message. Ask for less.")
    return packed


def unpack(kind: type[Result], packed: bytes) -> Result:
    try:
        return kind.model_validate_json(zlib.decompressobj().decompress(packed, MAX_ANSWER_BYTES))
    except zlib.error:
        raise ProtocolError("It sent an answer that cannot be unpacked.") from None
    except ValidationError as error:
        raise _malformed(kind, error) from None


def _read_fields(frame: bytes) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(frame)
        version = fields["protocol"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ProtocolError("It sent something that is not a dumpd message.") from None
    if version != PROTOCOL_VERSION:
        raise VersionError(
            f"It runs dumpd {shortened(fields.get('release', 'unknown'), 30)}, which speaks protocol "
            f"{shortened(version, 20)}, and this process runs dumpd {RELEASE!r}, which speaks {PROTOCOL_VERSION}. "
            f"{SAME_RELEASE}"
        )
    return fields


def _malformed(kind: type[BaseModel], error: ValidationError) -> ProtocolError:
    fault = error.errors()[0]
    return ProtocolError(f"It sent a malformed {kind.__name__}: {shortened(fault['loc'])}: {fault['msg']}.")
