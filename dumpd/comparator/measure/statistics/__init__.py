"""Measures tensors of which at least one side holds only statistics."""
