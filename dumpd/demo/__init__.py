"""`dumpd demo`: two real serving jobs, a planted bug, and the probe that finds it."""
