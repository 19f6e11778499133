"""The controller's state, in one SQLite file under its folder. Each row is a JSON document."""

import contextlib
import fcntl
import functools
import logging
import sqlite3
from pathlib import Path
from typing import Literal, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from dumpd.controller.state.disk import DiskQueue
from dumpd.core.errors import ConflictError, DumpdError, UnreadableError
from dumpd.store.format.files import make_folder, private_opener

logger = logging.getLogger("dumpd")

DATABASE_VERSION = 1
STATE_FOLDER = ".dumpd"

Table = Literal["jobs", "runs", "captures", "comparisons"]
Row = TypeVar("Row", bound=BaseModel)

_TABLES = "".join(
    f"CREATE TABLE IF NOT EXISTS {table} (key TEXT PRIMARY KEY, document TEXT NOT NULL);" for table in get_args(Table)
)
_SETUP = (
    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
    f"BEGIN; {_TABLES} PRAGMA user_version = {DATABASE_VERSION}; COMMIT;"
)


class Database:
    """Keeps the controller's rows across restarts.

    They are read once at the start. Writes are queued, and one that fails is held in memory and tried again.
    """

    def __init__(self, root: Path, timeout: float) -> None:
        self.folder = root / STATE_FOLDER
        self.fault: str | None = None
        """Why the latest changes are only in memory. /state shows it."""
        self.loss: str | None = None
        """What was lost because the file was damaged. It is shown for as long as this controller runs."""
        self._connection: sqlite3.Connection | None = None
        self._unwritten: dict[tuple[Table, str], str | None] = {}
        """Each row's document, or None to delete it. Only the disk's thread touches this."""
        self._has_tables = self._is_retry_due = False
        try:
            make_folder(self.folder, parents=True, exist_ok=True)
            self._lock = open(self.folder / "lock", "w", opener=private_opener)  # noqa: SIM115
        except OSError as error:
            raise DumpdError(
                f"Cannot keep captures in {root}: {error.strerror}. Give --dir a writable folder."
            ) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._flush()
        except BlockingIOError:
            self._lock.close()
            raise ConflictError(
                f"Another controller is using {root}. Stop it, or give this one another --dir."
            ) from None
        except BaseException:
            self._lock.close()
            raise
        self.was_read = self._connection is not None
        """False if the file could not be opened at the start. It may then hold rows that `load` did not return."""
        self.disk = DiskQueue("state", timeout)

    def load(self, table: Table, kind: type[Row]) -> list[Row]:
        connection, rows = self._connection, []
        if not (connection and connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone()):
            return []
        for key, document in connection.execute(f"SELECT key, document FROM {table} ORDER BY rowid"):
            try:
                rows.append(kind.model_validate_json(document))
            except ValidationError:
                logger.warning("Ignoring the damaged row %r among the database's %s.", key, table)
        return rows

    def save(self, table: Table, key: str, row: BaseModel) -> None:
        self.disk.later(functools.partial(self._write, table, key, row.model_dump_json()))

    def delete(self, table: Table, key: str) -> None:
        self.disk.later(functools.partial(self._write, table, key, None))

    def retry(self) -> None:
        """Writes what the disk has refused so far."""
        if self._is_retry_due:
            self._is_retry_due = False
            self.disk.later(self._flush)

    def close(self) -> None:
        self.retry()
        self.disk.close()
        if self._connection is not None:
            self._connection.close()
        self._lock.close()

    def _write(self, table: Table, key: str, document: str | None) -> None:
        self._unwritten[table, key] = document
        self._flush()

    def _flush(self) -> None:
        try:
            self._connection = self._connection or self._open_or_replace(self.folder / "state.db")
            if not self._has_tables:
                self._connection.executescript(_SETUP)
                self._has_tables = True
            for (table, key), document in list(self._unwritten.items()):
                if document is None:
                    self._connection.execute(f"DELETE FROM {table} WHERE key = ?", (key,))
                else:
                    self._connection.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", (key, document))
                del self._unwritten[table, key]
            self.fault = None
        except (sqlite3.Error, OSError) as error:
            if self._connection is not None:
                self._connection.rollback()
            fault = (
                f"Cannot use {self.folder}/state.db ({error}). Settings and results are held in memory until that "
                "works, and a restart would lose them. Free some space there, or check the file's owner and mode."
            )
            if self.fault is None:
                logger.warning("%s", fault)
            self.fault, self._is_retry_due = fault, True

    def _open_or_replace(self, path: Path) -> sqlite3.Connection:
        """Sets a damaged file aside. Captures do not need it, and the controller must start to stop or delete them."""
        try:
            return _open(path)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError as error:
            aside = path.replace(path.with_suffix(".damaged"))
            path.with_suffix(".db-wal").unlink(missing_ok=True)
            self.loss = (
                f"The database was damaged ({error}), and is kept as {aside}. Settings and comparisons' results "
                "were lost, and earlier captures are no longer deleted for the quota or the retention time."
            )
            logger.warning("%s", self.loss)
            return _open(path)


def _open(path: Path) -> sqlite3.Connection:
    """Opens the file and writes nothing to it, so that the controller can start on a full disk and make room."""
    with contextlib.ExitStack() as on_failure:
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        on_failure.callback(connection.close)
        # With the lock held for good, the write-ahead log needs no shared memory, which network volumes lack.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > DATABASE_VERSION:
            raise UnreadableError(
                f"{path} has version {version}, and this dumpd reads up to {DATABASE_VERSION}. Upgrade dumpd."
            )
        if (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        on_failure.pop_all()
        return connection
