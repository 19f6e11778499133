"""Sets Python's garbage collector for a process that does nothing but compare."""

import gc

_YOUNG_OBJECTS = 100_000
"""This is more objects than a round's metadata usually has. Reference counting frees those, so a scan finds nothing."""


def collect_seldom() -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    # Imported modules are never freed, so the collector need not scan them.
    gc.freeze()
