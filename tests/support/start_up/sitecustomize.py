"""Every Python that a test starts imports this first, since environment.py puts its folder on PYTHONPATH."""

import gc

# At Python's own threshold, a quarter of the time of importing torch and transformers goes to collecting garbage.
gc.set_threshold(50_000)
