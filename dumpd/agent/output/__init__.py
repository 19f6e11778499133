"""Takes staged batches to the disk on a background thread, and from a spool to the controller."""
