"""Judges weights and buffers by their fingerprints."""
