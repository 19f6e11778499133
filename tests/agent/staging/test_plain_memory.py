"""The kernel that finds a tensor's bytes must agree with torch's own answers, or leave the tensor to them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dumpd.agent.staging.snapshot import plain_memory, usual_plain_memory

USUAL = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool]
SOME = torch.arange(1.0, 7).reshape(2, 3)


def test_the_kernel_is_in_use():
    assert usual_plain_memory is not plain_memory


@given(st.sampled_from(USUAL), st.lists(st.tuples(st.integers(1, 3), st.integers(0, 6)), max_size=4), st.integers(0, 5))
def test_any_view_is_described_alike(dtype, axes, offset):
    view = torch.arange(60).to(dtype).as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
    assert usual_plain_memory(view) == plain_memory(view)
    assert (usual_plain_memory(view) is not None) == view.is_contiguous()


def with_storage_of(size):
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: with_storage_of(0),
        lambda: with_storage_of(31),
        lambda: SOME[:0],
        lambda: torch._neg_view(SOME),
        lambda: torch._efficientzerotensor(4),
        lambda: SOME.to(torch.complex64).conj(),
        lambda: SOME.to(torch.uint8).view(torch.uint4),
        lambda: SOME.to("meta"),
        lambda: SOME.to_sparse(),
        lambda: SOME.to_sparse_csr(),
        lambda: SOME.to_mkldnn(),
        lambda: torch.quantize_per_tensor(SOME, 1.0, 0, torch.qint32),
        lambda: torch.nested.nested_tensor([SOME, SOME[:1]]),
        lambda: torch._C._functorch._add_batch_dim(SOME, 0, 1),
        lambda: torch._to_functional_tensor(SOME),
    ],
)
def test_what_is_not_its_own_bytes_is_left_to_the_general_path(make):
    assert usual_plain_memory(make()) is None
