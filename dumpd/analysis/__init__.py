"""What needs no second run: `replay`, `scan` and `export` of one capture, and the diagnosis of `hangs`."""
