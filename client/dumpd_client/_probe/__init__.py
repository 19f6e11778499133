"""`probe`, which goes from two servers' URLs to the line at fault. `walk.py` has the order of its steps."""
