"""Sets Python's garbage collector for a process that does nothing but compare."""

import gc

_YOUNG_OBJECTS = 100_000
"""Above what a round's metadata usually comes to. Counting references frees that, so scanning it finds nothing."""


def collect_seldom() -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.freeze()  # What was imported stays.
