"""Measures how far apart two captures are, and judges nothing."""
