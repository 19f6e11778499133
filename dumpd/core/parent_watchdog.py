"""Ends a child process when its parent ends, even if the parent was killed outright.

The parent holds the child's stdin open, and the kernel closes that pipe however the parent ends.
`python -m dumpd.core.parent_watchdog MODULE ARGUMENTS...` runs any module under this watch.
"""

import os
import runpy
import sys
import threading
from collections.abc import Callable


def exit_with_parent(on_line: Callable[[bytes], object] = lambda line: None) -> None:
    """Reads stdin on a thread, hands each line to `on_line`, and ends the process once stdin closes."""

    def watch() -> None:
        # Python aborts at exit if a thread still holds the lock of sys.stdin, so this thread has a reader of its own.
        with open(0, "rb", closefd=False) as stdin:
            for line in stdin:
                on_line(line)
        os._exit(0)

    threading.Thread(target=watch, name="dumpd-parent-watchdog", daemon=True).start()


if __name__ == "__main__":
    exit_with_parent()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
