"""The kernels run in the served process, so none may read or write outside what it is given."""

import ctypes
import mmap

import numpy as np
import pytest

from dumpd import kernels
from dumpd.store.format.dtypes import element_type
from dumpd.store.format.statistics import ROW, weights

FLOAT32, BFLOAT16 = kernels.FORMATS["float32"], kernels.FORMATS["bfloat16"]
WEIGHTS = weights(0, ROW + 4)
FOUR = np.ones(4, np.float32)


def before_a_guard_page(values):
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    placed = pages[size - values.nbytes : size].view(values.dtype)
    placed[:] = values
    return placed


@pytest.mark.parametrize("dtype", kernels.FORMATS)
def test_nothing_past_the_end_is_touched(dtype):
    code = kernels.FORMATS[dtype]
    for count in (*range(1, 35), ROW - 1, ROW, ROW + 1, 3 * ROW + 17):
        x, y = (before_a_guard_page(np.full(count, value, element_type(dtype))) for value in (2, -1))
        table, out = before_a_guard_page(weights(0, ROW - (-count // ROW))), before_a_guard_page(np.zeros(9))
        assert kernels.summary_sums(x, code, table, 0)[:4] == (2, 2, 2 * count, 4 * count)
        assert kernels.pair_sums(x, code, y, code, out) == ((2, -1), (2, -1), 3, 0)
        assert (out / count).tolist() == [4, 1, 9, 2, -1, 3, 2, 1, 3]
        kernels.softmax_sums(x, code, y, code, out := before_a_guard_page(np.ones(6)))
        assert out.tolist() == [0, 0, count, 0, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_widened_exactly(dtype):
    values, code = np.arange(2**16).astype(np.uint16).view(element_type(dtype)), kernels.FORMATS[dtype]
    totals = [kernels.summary_sums(values[at : at + 1], code, WEIGHTS, 0)[2] for at in range(2**16)]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(totals, values.astype(np.float64))


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        ("summary_sums", (FOUR, 3, WEIGHTS, 0)),
        ("summary_sums", (b"odd", BFLOAT16, WEIGHTS, 0)),
        ("summary_sums", (FOUR, FLOAT32, WEIGHTS[:ROW], 0)),
        ("summary_sums", (FOUR, FLOAT32, WEIGHTS, 4)),
        ("summary_sums", (FOUR, FLOAT32, WEIGHTS, -1)),
        ("pair_sums", (FOUR, FLOAT32, FOUR, BFLOAT16, np.zeros(9))),
        ("pair_sums", (FOUR, FLOAT32, FOUR, -1, np.zeros(9))),
        ("pair_sums", (FOUR, FLOAT32, FOUR, FLOAT32, np.zeros(8))),
        ("pair_sums", (FOUR, FLOAT32, FOUR, FLOAT32, np.zeros(27))),
        ("softmax_sums", (FOUR, FLOAT32, FOUR, BFLOAT16, np.zeros(6))),
        ("softmax_sums", (FOUR[:0], FLOAT32, FOUR[:0], FLOAT32, np.zeros(6))),
        ("softmax_sums", (FOUR, FLOAT32, FOUR, FLOAT32, np.zeros(18))),
    ],
)
def test_arguments_that_do_not_fit_are_refused(kernel, arguments):
    with pytest.raises(ValueError, match="must"):
        getattr(kernels, kernel)(*arguments)
