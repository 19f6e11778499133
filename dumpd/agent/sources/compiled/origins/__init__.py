"""Reads the code that Inductor keeps with a graph, to tell where the operands of each matrix product come from."""
