"""The release's version, for the client and for dumpd itself."""

__version__ = "0.1.0"
