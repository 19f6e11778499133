"""Measures a process's live memory from within, where a leak of a few bytes a capture shows. RSS would hide it."""

import ctypes
import gc
import json
import os
import signal
import sys
import tracemalloc
from pathlib import Path

_MORE_THAN_THE_TABLE_HOLDS = 500_000
_NAMES_AT_A_TIME = 1000
_SMALLEST_TABLE_BYTES = 2**18


def trace():
    tracemalloc.start()
    # pathlib interns each new name, and sooner or later Python rebuilds its table of interned strings, once at a
    # larger size. That step of some MiB is taken now, so that it falls into no measurement.
    for first in range(0, _MORE_THAN_THE_TABLE_HOLDS, _NAMES_AT_A_TIME):
        before = tracemalloc.get_traced_memory()[0]
        for number in range(first, first + _NAMES_AT_A_TIME):
            sys.intern(f"name {number}")
        if tracemalloc.get_traced_memory()[0] - before > _SMALLEST_TABLE_BYTES:
            return


def in_use():
    gc.collect()
    # The interpreter's cache of attribute names keeps thousands of strings, and which ones is chance.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    # What the allocator keeps of the deepest queue so far is no leak.
    getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: 0)(0)
    return {"live bytes": tracemalloc.get_traced_memory()[0], "objects": len(gc.get_objects())}


def answer_signals():
    """The first SIGUSR1 starts the tracing, and each one is answered on stdout."""

    def answer(*_):
        if not tracemalloc.is_tracing():
            trace()
        print(json.dumps(in_use()), flush=True)

    signal.signal(signal.SIGUSR1, answer)


def environment_for_asking(folder):
    """Makes any Python program that is started with it answer `ask`."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(f"{Path(__file__).read_text()}\nanswer_signals()\n")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    # glibc otherwise learns to keep large freed blocks, such as that table, in each thread's arena, beyond any trim.
    return {"PYTHONPATH": path, "MALLOC_MMAP_THRESHOLD_": str(2**17)}


def ask(process):
    process.send_signal(signal.SIGUSR1)
    return json.loads(process.stdout.readline())
