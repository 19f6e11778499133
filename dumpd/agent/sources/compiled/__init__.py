"""Captures module calls from inside compiled code: by watching Inductor's graphs, or by taps with `compiled=True`."""
