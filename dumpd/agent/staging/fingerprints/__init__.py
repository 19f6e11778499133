"""Takes a small fingerprint of each weight and buffer. dumpd/store/format/fingerprints.py defines it."""
