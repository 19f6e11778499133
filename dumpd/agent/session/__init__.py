"""Counts a model's steps, and begins and ends its captures and their steps."""
