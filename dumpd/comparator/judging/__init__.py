"""Tells bugs from rounding noise, and names the cause."""
