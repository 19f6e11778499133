"""What the commands and Python programs share: finding a capture wherever it is, and comparing two."""
