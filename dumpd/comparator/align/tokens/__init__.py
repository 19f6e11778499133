"""Which token of one run is which token of the other, however each was batched."""
