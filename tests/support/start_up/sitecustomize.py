"""Every Python that a test starts imports this first, since environment.py puts its folder on PYTHONPATH."""

import gc

# At Python's own threshold, a quarter of the time of importing torch and transformers goes to collecting garbage.
# Freezing objects would save more, and would hide them from the tests of leaks and of a process's end.
gc.set_threshold(500_000)
