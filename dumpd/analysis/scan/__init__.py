"""`dumpd scan`: where NaN or Inf first arose in one capture. It needs no torch."""
