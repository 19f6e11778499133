import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.triton

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from dumpd.agent.staging.cuda.kernel import summarize
source = triton.compiler.ASTSource(summarize, {"table": "*i64", "figures": "*fp64", "ROW": "constexpr"}, {"ROW": 1024})
print(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["cubin"][:4])
"""


def test_the_kernel_compiles_for_an_h100(tmp_path):
    assert "ELF" in run_python(COMPILE, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
