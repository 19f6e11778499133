"""How shards make a whole tensor: as declared, as placed, or as inferred."""
