"""A typed client for the dumpd controller's HTTP API."""

from dumpd_client._clients import AsyncDumpClient, DumpClient
from dumpd_client._errors import (
    ConflictError,
    ControllerError,
    DumpClientError,
    InvalidRequestError,
    NotFoundError,
    TimedOutError,
    UnreachableError,
)
from dumpd_client._inspection import Collectives, Diagnosis, Preview, Stacks
from dumpd_client._models import (
    CaptureInfo,
    Cause,
    ComparisonInfo,
    ComparisonPage,
    JobState,
    PendingComparison,
    RankState,
    RecordPage,
    State,
    Summary,
    TensorInfo,
    TensorPage,
)
from dumpd_client._version import __version__ as __version__

__all__ = [
    "AsyncDumpClient",
    "CaptureInfo",
    "Cause",
    "Collectives",
    "ComparisonInfo",
    "ComparisonPage",
    "ConflictError",
    "ControllerError",
    "Diagnosis",
    "DumpClient",
    "DumpClientError",
    "InvalidRequestError",
    "JobState",
    "NotFoundError",
    "PendingComparison",
    "Preview",
    "RankState",
    "RecordPage",
    "Stacks",
    "State",
    "Summary",
    "TensorInfo",
    "TensorPage",
    "TimedOutError",
    "UnreachableError",
]
