"""The one pass over tensors' bytes, and where it runs: in this process, on other cores or on a cluster."""
