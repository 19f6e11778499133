"""Works out which token of one run is which token of the other, however each run batched them."""
