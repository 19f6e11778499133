"""Reads the PyTorch dumps that msprobe writes, of tensors or statistics, at the levels L0, L1 and mix."""
