"""Chooses the executor: a Dask scheduler's workers if one is named, and otherwise this machine's cores."""

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from dumpd.comparator.measure.executors.base import Executor
from dumpd.comparator.measure.executors.pool import Pool
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened

_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}")


def open_executor(scheduler: str | None, folders: Sequence[Path]) -> Executor:
    """`folders` are the captures, which a scheduler's workers have to see too."""
    if scheduler is None:
        return Pool()
    check_scheduler(scheduler)
    from dumpd.comparator.measure.executors.cluster import Cluster

    return Cluster(scheduler, folders)


def check_scheduler(address: str) -> None:
    """Checks the address without connecting. Given no real address, Dask would start a cluster of its own."""
    if not _ADDRESS.fullmatch(address):
        raise InvalidValueError(
            f"--scheduler cannot be {shortened(address)}. Give a Dask scheduler's address, as in tcp://host:8786."
        )
    if importlib.util.find_spec("distributed") is None:
        raise InvalidValueError("--scheduler needs Dask. Install it with: pip install 'dumpd[dask]'")
