"""Every Python that a test starts imports this first, since environment.py puts its folder on PYTHONPATH.

Importing torch and transformers makes a million objects that live as long as the process. By Python's own settings,
scanning them for garbage takes a third of a short process's time. Here each is scanned once, and not again at exit.
"""

import atexit
import gc

gc.set_threshold(500_000)
gc.callbacks.append(lambda phase, _: phase == "stop" and gc.freeze())
atexit.register(gc.freeze)
