"""Reads each format that a capture may have."""
