"""Words the agent's faults, and writes them to the model server's log."""

import logging

from dumpd.agent.runtime.plain_data import plain_text

logger = logging.getLogger("dumpd")


class WarningLog:
    """Logs a warning unless it repeats the last one, so that a fault that is retried does not fill the log."""

    def __init__(self) -> None:
        self._last = ""

    def __call__(self, warning: str) -> None:
        if warning != self._last:
            self._last = warning
            logger.warning("dumpd %s", warning)


def describe(error: BaseException) -> str:
    """Gives the error's class and the start of its message, on one line."""
    first_line = plain_text(str(error).partition("\n")[0][:200])
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
