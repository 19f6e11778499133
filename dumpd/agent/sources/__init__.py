"""The places where values come from: module calls, `dump`, operators, training and compiled code."""
