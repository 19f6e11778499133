"""Reads each format that a capture may have, behind the interface in `interface.py`.

To add a format, implement `CaptureFormat` in a file or folder here, and add it to `registry.FORMATS`.
"""
