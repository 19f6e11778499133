"""Lines the two sides up. `layouts` puts shards together, and `tokens` pairs tokens that were batched differently."""
