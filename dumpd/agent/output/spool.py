"""Keeps a rank's files until the controller has them, when the two share no folder."""

import contextlib
import itertools
import math
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from dumpd.core.errors import ConflictError
from dumpd.protocol.messages import HEARTBEAT_SECONDS, Ticket
from dumpd.store.format.files import make_folder, rank_folder, write_atomically
from dumpd.store.format.journal import read_lines
from dumpd.store.format.records import JOURNAL_FILE, MANIFEST_FILE, End, Segment
from dumpd.store.format.segments import checksum
from dumpd.store.format.tokenizer import TOKENIZER_FILE
from dumpd.store.leases import Lease
from dumpd.store.space import bytes_under

SPOOL_FOLDER = ".spool"

_TICKET_FILE = "ticket.json"
_LINES_PER_ROUND = 64
_BYTES_PER_ROUND = 2**20

Send = Callable[[Path, int, int], None]
"""Delivers a file's first `size` bytes, of which `offset` are known to have arrived, or raises."""


class SpooledCapture:
    """One rank's part of one capture. Its lease tells other agents that it is being looked after."""

    def __init__(self, lease: Lease, ticket: Ticket, is_written: Callable[[], bool]) -> None:
        self.lease = lease
        self.ticket = ticket
        self.is_written = is_written
        self.is_gone = False
        self.waiting_bytes = 0
        self._files = rank_folder(lease.folder, ticket.replica, ticket.rank)
        self._journal_bytes = 0
        self._measured_at = -math.inf

    @classmethod
    def create(cls, spool: Path, ticket: Ticket, is_written: Callable[[], bool]) -> "SpooledCapture":
        make_folder(folder := spool / f"{_host_mark()}-{uuid.uuid4().hex}")
        capture = cls(Lease(folder, alone=True), ticket, is_written)
        try:
            write_atomically(folder / _TICKET_FILE, [ticket.model_dump_json().encode()])
        except OSError:
            capture.remove()
            raise
        return capture

    def measure_now_and_then(self) -> None:
        if time.monotonic() - self._measured_at > HEARTBEAT_SECONDS:
            self.waiting_bytes = max(0, bytes_under(self._files) - self._journal_bytes)
            self._measured_at = time.monotonic()

    def deliver_more(self, send: Send) -> bool:
        """Sends the next round of files, and returns whether there was one.

        Each journal line is sent after its file, so the controller's copy is readable at any moment.
        """
        files, journal_bytes = self._next_round()
        # This comes after the journal has been read, since only a line there proves that the manifest is complete.
        if not self._journal_bytes:
            self._hand_over(self._files / MANIFEST_FILE, send)
        for file in files:
            self._hand_over(file, send)
        if journal_bytes == self._journal_bytes:
            return False
        send(self._files / JOURNAL_FILE, journal_bytes, self._journal_bytes)
        self._journal_bytes = journal_bytes
        return True

    def remove(self) -> None:
        shutil.rmtree(self.lease.folder, ignore_errors=True)
        self.lease.close()
        self.is_gone = True

    def _hand_over(self, path: Path, send: Send) -> None:
        # A file that is no longer here was delivered before an interruption.
        if path.exists():
            send(path, path.stat().st_size, 0)
            with contextlib.suppress(OSError):  # A disk that has turned read-only must still be emptied.
                path.unlink()

    def _next_round(self) -> tuple[list[Path], int]:
        """Gives the files to send, and the size of the journal that lists them.

        Nothing of a round can be read until the round has ended. So a large file begins a new round, and holds up no
        earlier line.
        """
        files: list[Path] = []
        journal_bytes, file_bytes = self._journal_bytes, 0
        for line, line_end in itertools.islice(read_lines(self._files / JOURNAL_FILE, journal_bytes), _LINES_PER_ROUND):
            # A damaged line is delivered like any other, so that readers can report it.
            names = [line.file] if isinstance(line, Segment | End) and line.file else []
            own = [self._files / Path(name).name for name in names + [TOKENIZER_FILE] * isinstance(line, End)]
            file_bytes += (size := sum(file.stat().st_size for file in own if file.exists()))
            if size and file_bytes > _BYTES_PER_ROUND and journal_bytes > self._journal_bytes:
                break
            files += own
            journal_bytes = line_end
        return files, journal_bytes


def abandoned_captures(spool: Path, job: str) -> Iterator[SpooledCapture]:
    """Finds the captures that an earlier process of this job left in the spool."""
    for ticket_file in spool.glob(f"{_host_mark()}-*/{_TICKET_FILE}"):
        with contextlib.suppress(OSError, ValueError, ConflictError):
            ticket = Ticket.model_validate_json(ticket_file.read_bytes())
            if ticket.job == job:
                yield SpooledCapture(Lease(ticket_file.parent, alone=True), ticket, lambda: True)


def _host_mark() -> str:
    """Marks a folder as this host's. Hosts may share a spool over the network, and cannot see each other's locks."""
    return checksum(os.fsencode(socket.gethostname()))[:8]
