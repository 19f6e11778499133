"""Captures from CUDA graphs: it notes where values lie as a graph is captured, and later adds copies to the graph."""
