"""The types that every stage shares: a comparison's options, and the records that it answers with."""
