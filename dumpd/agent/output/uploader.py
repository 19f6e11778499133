"""Takes spooled files to the controller, on a thread and a connection of its own so that no command waits for them."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path

from dumpd.agent.output.spool import SPOOL_FOLDER, SpooledCapture, abandoned_captures
from dumpd.agent.runtime.link import ControllerLink
from dumpd.agent.runtime.warning_log import WarningLog, describe
from dumpd.core.environment import Environment
from dumpd.core.errors import DumpdError
from dumpd.protocol.messages import HEARTBEAT_SECONDS, Chunk, Receipt, Ticket, decode
from dumpd.store.format.files import file_checksum

_LARGEST_CHUNK = 512 * 2**10
_SMALLEST_CHUNK = 16 * 2**10
_RECEIPT_SECONDS = 5.0
_POLL_SECONDS = 0.05


class _RefusedError(DumpdError):
    """The controller cannot take this capture now, which says nothing of the others."""


class _UnwantedError(DumpdError):
    """The controller no longer has the capture."""


class SpoolUploader:
    """Uploads spooled captures in rounds. Its thread runs only while there is something to deliver."""

    def __init__(self, environment: Environment, on_delivery: Callable[[], None]) -> None:
        self.spool = environment.dir / SPOOL_FOLDER
        self._environment = environment
        self._on_delivery = on_delivery
        self._captures: list[SpooledCapture] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._chunk_bytes = _LARGEST_CHUNK
        self._warn = WarningLog()

    @property
    def waiting_bytes(self) -> int:
        return sum(capture.waiting_bytes for capture in list(self._captures))

    def take(self, *captures: SpooledCapture) -> None:
        """Starts delivering these captures, and any that an earlier process left."""
        with self._lock:
            self._captures += captures
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="dumpd-uploader", daemon=True)
                thread.start()
                self._thread = thread

    def stop(self, timeout: float) -> None:
        """Waits up to `timeout`.

        What is not delivered by then stays in the spool, for the job's next process on this host.
        """
        if (thread := self._thread) is not None:
            thread.join(timeout)
            self._stopping.set()

    def let_go_after_fork(self) -> None:
        """Closes the child's copies of the leases.

        If it outlived its parent, they would keep a successor from delivering.
        """
        for capture in self._captures:
            capture.lease.close()

    def _run(self) -> None:
        with contextlib.suppress(OSError):
            self.take(*abandoned_captures(self.spool, self._environment.job))
        link: ControllerLink | None = None
        while self._has_work():
            try:
                if not self._deliver(link := link or ControllerLink(self._environment, is_control=False)):
                    self._stopping.wait(_POLL_SECONDS)
            except Exception as error:
                reason = str(error) if isinstance(error, DumpdError) else f"{describe(error)}."
                self._warn(f"keeps captured files in {self.spool}, and will send them later. {reason}")
                if link is not None:
                    link.disconnect()
                self._stopping.wait(HEARTBEAT_SECONDS)
        if link is not None:
            link.close()

    def _has_work(self) -> bool:
        with self._lock:
            while self._stopping.is_set() and self._captures:
                self._captures.pop().lease.close()
            if not self._captures:
                self._thread = None
            return bool(self._captures)

    def _deliver(self, link: ControllerLink) -> bool:
        """Sends one round of each capture. Returns whether any had something to send."""
        captures, was_busy = list(self._captures), False
        first_error: Exception | None = None
        for capture in captures:
            capture.measure_now_and_then()
        for capture in captures:
            was_written = capture.is_written()
            try:
                had_more = capture.deliver_more(functools.partial(self._send_file, link, capture.ticket))
            except _UnwantedError as refusal:
                self._warn(f"discards its files of {capture.ticket.job}/{capture.ticket.name}. {refusal}")
                had_more = False
            except (_RefusedError, OSError) as error:
                first_error = first_error or error
                continue
            was_busy |= had_more
            if was_written and not had_more:
                capture.remove()
                with self._lock:
                    self._captures.remove(capture)
                self._on_delivery()
        if first_error and not was_busy:
            raise first_error
        return was_busy

    def _send_file(self, link: ControllerLink, ticket: Ticket, path: Path, size: int, offset: int) -> None:
        base, checksum = offset, file_checksum(path, size, offset)
        with path.open("rb") as file:
            while True:
                file.seek(offset)
                chunk = Chunk(ticket=ticket, file=path.name, size=size, checksum=checksum, offset=offset, base=base)
                receipt = self._exchange(link, chunk.encode(), file.read(min(self._chunk_bytes, size - offset)))
                if receipt.refusal:
                    raise (_UnwantedError if receipt.is_final else _RefusedError)(receipt.refusal)
                if (offset := receipt.have) >= size:
                    return
                if offset < base:  # The controller has lost what it had.
                    base, checksum = 0, file_checksum(path, size)

    def _exchange(self, link: ControllerLink, *frames: bytes) -> Receipt:
        """Sends one chunk and waits for its receipt, so that files never queue up in the network ahead of a
        heartbeat."""
        deadline, is_sent = time.monotonic() + _RECEIPT_SECONDS, False
        while (left := deadline - time.monotonic()) > 0 and not self._stopping.is_set():
            is_sent = is_sent or link.send(*frames)
            if answers := link.receive(left, until_writable=not is_sent):
                if deadline - time.monotonic() > _RECEIPT_SECONDS * 3 / 4:
                    self._chunk_bytes = min(_LARGEST_CHUNK, 2 * self._chunk_bytes)
                return decode(Receipt, answers[-1])
        # The link may be working, but too slow for a chunk of this size.
        self._chunk_bytes = _SMALLEST_CHUNK
        raise DumpdError("The controller does not answer.")
