"""The controller's log and its audit log. A thread writes each, and neither ever shows the token."""

import contextlib
import copy
import json
import logging
import queue
from collections.abc import Iterator
from datetime import datetime, timezone
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler
from pathlib import Path
from typing import Any

from dumpd.core.wording import printable

audit_logger = logging.getLogger("dumpd.audit")

_AUDIT_FILE_BYTES = 8 * 2**20
_AUDIT_FILES_KEPT = 4
_MAX_WAITING_LINES = 10_000
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, token: str | None) -> None:
        super().__init__()
        self._as_json = as_json
        self._token = token

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, timezone.utc)
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if not self._as_json:
            return (
                f"{at.astimezone():%H:%M:%S} {printable(self._hide(record.getMessage()))}\n{self._hide(trace)}".strip()
            )
        fields = {"time": at.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
        fields |= {"logger": record.name, "message": record.getMessage(), **({"exception": trace} if trace else {})}
        fields |= {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        return json.dumps({key: self._hide(value) for key, value in fields.items()}, default=str)

    def _hide(self, value: Any) -> Any:
        """Nothing logs the token on purpose, but a user can paste it anywhere."""
        if isinstance(value, dict):
            return {key: self._hide(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self._hide, value))
        return value.replace(self._token, "[token]") if self._token and isinstance(value, str) else value


class _BoundedQueueHandler(QueueHandler):
    def prepare(self, record: logging.LogRecord) -> logging.LogRecord:
        return logging.makeLogRecord({"msg": self.format(copy.copy(record))})

    def enqueue(self, record: logging.LogRecord) -> None:
        # A log that nobody drains must not take the controller's memory.
        if self.queue.qsize() < _MAX_WAITING_LINES:  # type: ignore[attr-defined]
            super().enqueue(record)


@contextlib.contextmanager
def logging_to_stderr(*, as_json: bool, token: str | None) -> Iterator[None]:
    logging.raiseExceptions = False  # Otherwise a full disk would add a traceback to every audited request.
    logging.getLogger("dumpd").setLevel(logging.INFO)
    with _writing(logging.getLogger(), logging.StreamHandler(), _Formatter(as_json, token)):
        yield


@contextlib.contextmanager
def auditing_to(path: Path, token: str | None) -> Iterator[None]:
    file = RotatingFileHandler(path, maxBytes=_AUDIT_FILE_BYTES, backupCount=_AUDIT_FILES_KEPT - 1, delay=True)
    with _writing(audit_logger, file, _Formatter(True, token)):
        yield


@contextlib.contextmanager
def _writing(logger: logging.Logger, target: logging.Handler, formatter: logging.Formatter) -> Iterator[None]:
    lines: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    handler, listener = _BoundedQueueHandler(lines), QueueListener(lines, target)
    handler.setFormatter(formatter)
    logger.addHandler(handler)
    listener.start()
    try:
        yield
    finally:
        logger.removeHandler(handler)
        listener.stop()
        with contextlib.suppress(OSError):
            target.close()
