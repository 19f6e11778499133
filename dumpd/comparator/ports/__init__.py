"""Pairs by value what names leave unpaired, as between two implementations of one model.

One side is the *frame*, whose modules and names the comparison goes by. The other side's values are rearranged to fit.
"""
