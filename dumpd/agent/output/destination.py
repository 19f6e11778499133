"""Decides where a rank writes a capture: straight into the controller's folder, or into its own spool."""

import contextlib
import queue
import threading
from dataclasses import dataclass
from pathlib import Path

from dumpd.agent.output.spool import SPOOL_FOLDER
from dumpd.core.environment import Environment
from dumpd.core.errors import DumpdError, NoDiskSpaceError, UnreadableError
from dumpd.core.wording import size_in_words
from dumpd.protocol.messages import CaptureOrder
from dumpd.store.format.files import make_folder, read_versioned
from dumpd.store.format.records import CAPTURE_MANIFEST_FILE, CaptureManifest
from dumpd.store.space import bytes_under, require_room


@dataclass(frozen=True)
class Destination:
    """The folder that a rank writes to."""

    folder: Path
    is_spool: bool


def find_destination(order: CaptureOrder, environment: Environment, timeout: float) -> Destination:
    """Chooses the folder, and checks that it has room.

    Another thread asks the disk, so that a disk which hangs does not stop the rank's heartbeat.
    """
    outcome: queue.SimpleQueue[Destination | Exception] = queue.SimpleQueue()

    def look() -> None:
        try:
            outcome.put(_shared_folder(order, environment) or _spool(environment))
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=look, name="dumpd-disk", daemon=True).start()
    try:
        found = outcome.get(timeout=timeout)
    except queue.Empty:
        raise DumpdError(f"its disk did not answer within {timeout:g} s. Check the volume at {order.folder}.") from None
    if isinstance(found, Exception):
        raise found
    return found


def _shared_folder(order: CaptureOrder, environment: Environment) -> Destination | None:
    """Looks for the capture's folder at the controller's own path, and then at the same place under DUMPD_DIR."""
    for folder in () if environment.spool else (Path(order.folder), environment.dir / environment.job / order.name):
        # Another controller's capture can lie at the very same path on this host.
        with contextlib.suppress(UnreadableError):
            if read_versioned(folder / CAPTURE_MANIFEST_FILE, CaptureManifest).token == order.token:
                require_room(folder, environment.min_free_bytes)
                return Destination(folder, is_spool=False)
    return None


def _spool(environment: Environment) -> Destination:
    spool = environment.dir / SPOOL_FOLDER
    try:
        make_folder(spool, parents=True, exist_ok=True)
    except OSError as error:
        raise NoDiskSpaceError(
            f"it does not share the controller's folder, and cannot make {spool}: {error.strerror}. "
            "Set its DUMPD_DIR to a writable folder."
        ) from None
    require_room(spool, environment.min_free_bytes)
    if environment.max_bytes and (held := bytes_under(spool)) > environment.max_bytes:
        raise NoDiskSpaceError(
            f"{spool} still holds {size_in_words(held)}, over DUMPD_MAX_BYTES. Wait until it is collected."
        )
    return Destination(spool, is_spool=True)
