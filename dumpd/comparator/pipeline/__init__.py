"""Runs the stages of a comparison in turn."""
