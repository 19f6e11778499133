"""Captures the results of the operators and collectives that a selected module runs."""
