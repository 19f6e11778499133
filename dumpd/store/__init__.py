"""Captures on disk: their format, the writer that the agent uses, and the readers of each format."""
