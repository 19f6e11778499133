"""Lines two sides up: their shards, and their tokens."""
