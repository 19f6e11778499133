"""The agent's lines in the model server's log."""

import logging

logger = logging.getLogger("dumpd")


class Complaints:
    """A fault that lasts is retried every second, and must not fill somebody else's log."""

    def __init__(self) -> None:
        self._last = ""

    def __call__(self, complaint: str) -> None:
        if complaint != self._last:
            self._last = complaint
            logger.warning("dumpd %s", complaint)
