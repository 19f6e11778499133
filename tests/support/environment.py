"""Sets what numpy and torch read as they are imported. pytest loads this plugin before any conftest.py imports them."""

import gc
import os
from pathlib import Path

# The models are tiny, so more threads would only spin, and fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Inductor would try each of the CPU's vector extensions in a process of its own, and compile kernels that take several
# times as long. The graphs are the same with scalar kernels.
os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="0", TORCHINDUCTOR_COMPILE_THREADS="1")
# Collecting the tests imports much and frees little. conftest.py turns the collector on again.
gc.disable()
_start_up = str(Path(__file__).parent / "start_up")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _start_up]))
