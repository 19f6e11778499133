"""Judges gradients, optimizer state, and the weights that an optimizer has moved."""
