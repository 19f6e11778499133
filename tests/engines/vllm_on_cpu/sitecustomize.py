"""Each of vLLM's processes imports thousands of modules, and collecting garbage less often makes that quicker."""

import gc

gc.set_threshold(50_000)
