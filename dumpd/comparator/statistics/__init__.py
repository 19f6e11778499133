"""Compares two captures of which at least one holds only statistics."""
