"""What the fork server of forks.py imports for all of its children."""

# ruff: noqa: F401
import gc

import torch._dynamo
import torch.distributed.fsdp

from dumpd import attach, record
from tests.support import gloo_jobs, rank

# Each child would otherwise copy all this memory, by collecting it.
gc.freeze()
