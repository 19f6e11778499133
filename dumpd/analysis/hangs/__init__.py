"""Says why ranks hang or lag, from what each told of itself. Plain functions, with no I/O and no torch."""
