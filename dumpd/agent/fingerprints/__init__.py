"""Takes a small fingerprint of each weight and buffer. dumpd/store/fingerprints.py defines it."""
