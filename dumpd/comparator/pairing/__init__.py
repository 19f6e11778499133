"""Groups each side's shards by name, and pairs the two sides."""
