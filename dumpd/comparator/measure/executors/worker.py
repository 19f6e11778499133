"""One of the pool's processes. Its stdin is a socket to its parent, and it ends when that closes."""

import contextlib
from multiprocessing.connection import Connection

from dumpd.comparator.measure.executors.gc_tuning import collect_seldom
from dumpd.comparator.measure.jobs import run_jobs


def main() -> None:
    collect_seldom()
    with Connection(0) as parent, contextlib.suppress(EOFError, ConnectionError):
        parent.send(None)
        while True:
            parent.send(run_jobs(parent.recv()))


if __name__ == "__main__":
    main()
