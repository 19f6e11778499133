"""Captures gradients, weights and the optimizer's state."""
