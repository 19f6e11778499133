"""The places where tensors come from: module calls, `dump`, operators, training and compiled code."""
