"""Every kind of value comes back as it was, or is counted as dropped."""

import asyncio

import numpy as np
import pytest
import torch

import dumpd
from tests.support.captures import dumped

QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)} - set(QUANTIZED), key=str)


def raw(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_round_trips_bit_for_bit(tmp_path, dtype):
    bits = torch.randint(2 if dtype is torch.bool else 256, (4, 3 * dtype.itemsize), dtype=torch.uint8)
    capture = dumped(tmp_path, {"x": bits.view(dtype), "view": bits.view(dtype)[::2]})

    assert (capture.tensor("x").dtype, capture.status) == (dtype, "complete")
    assert torch.equal(raw(capture.tensor("x")), bits)
    assert torch.equal(raw(capture.tensor("view")), bits[::2])


GRID = torch.arange(24.0).reshape(4, 6)
FORMS = {
    "transposed": GRID.T,
    "sliced": GRID[1:, ::2],
    "offset": GRID[2],
    "expanded": GRID[:1].expand(3, 6),
    "scalar": GRID[1, 1],
    "empty": GRID[:0],
    "conjugate": (GRID * 1j).conj(),
    "negated": (GRID * 1j).conj().imag,
    "channels last": GRID.reshape(1, 4, 2, 3).to(memory_format=torch.channels_last),
    "needs grad": GRID.clone().requires_grad_() * 2,
    "parameter": torch.nn.Parameter(GRID),
    "sparse": GRID.to_sparse(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_comes_back_dense(tmp_path, form):
    assert torch.equal(dumped(tmp_path, {"x": FORMS[form]}).tensor("x"), FORMS[form].to_dense())


@pytest.mark.filterwarnings("ignore")
def test_quantized_nested_and_numpy_values(tmp_path):
    nested = torch.nested.nested_tensor([GRID[:1], GRID[1:]], layout=torch.jagged)
    values = {"q": torch.quantize_per_tensor(GRID, 0.5, 0, torch.qint8), "n": nested, "a": np.arange(6)[::-2]}
    capture = dumped(tmp_path, values)
    assert torch.equal(capture.tensor("q"), GRID)
    assert torch.equal(capture.tensor("n.1"), GRID[1:])
    assert capture.tensor("a").tolist() == [5, 3, 1]


def test_what_cannot_be_stored_is_counted_with_its_reason(tmp_path):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    values = {"meta": torch.ones(2, device="meta"), "freed": freed, "object": object(), "lazy": lambda: 1 / 0}
    capture = dumped(tmp_path, {**values, "fine": GRID})

    assert capture.names() == ["fine"]
    for problem, reason in zip(capture.problems, ("meta", "freed", "neither", "ZeroDivisionError"), strict=True):
        assert "dropped 1 tensor" in problem
        assert reason in problem


def test_a_view_past_the_end_of_its_shrunken_storage_is_not_read(tmp_path):
    shrunken = torch.ones(2**24)
    shrunken.untyped_storage().resize_(8)
    assert "freed" in dumped(tmp_path, {"x": shrunken}).problems[0]


@pytest.mark.parametrize("name", ["a/b", "../../up", "a___b=c", "x" * 260, "__metadata__", "naïve 名前", "", "\n"])
def test_any_name_is_kept_as_it_is(tmp_path, name):
    capture = dumped(tmp_path, {name: GRID, "other": GRID + 1})
    assert capture.names() == [name, "other"]
    assert torch.equal(capture.tensor(name), GRID)


def test_tags_context_and_lazy_values(tmp_path):
    @dumpd.context(phase="decode")
    def decode():
        dumpd.dump("x", lambda: GRID, layer_id=3, rank="mine")

    with dumpd.record(tmp_path, filter='phase == "decode" and layer_id == 3'):
        dumpd.dump("x", lambda: pytest.fail("computed though not selected"), layer_id=3)
        decode()

    capture = dumpd.load(tmp_path)
    assert capture.status == "complete"
    assert torch.equal(capture.tensor("x", phase="decode", layer_id=3, rank=0), GRID)


def test_a_decorated_generator_has_its_tags_and_its_consumer_does_not(tmp_path):
    @dumpd.context(phase="stream")
    def tokens():
        yield dumpd.dump("x", 1)
        dumpd.dump("x", 2)

    @dumpd.context(phase="async")
    async def more():
        yield dumpd.dump("x", 3)

    async def consume():
        async for _ in more():
            dumpd.dump("x", 0)

    with dumpd.record(tmp_path):
        for _ in tokens():
            dumpd.dump("x", 0)
        asyncio.run(consume())
    assert [tags.get("phase") for tags in dumpd.load(tmp_path).tags()] == ["stream", None, "stream", "async", None]


def test_dump_and_step_do_nothing_when_nothing_captures():
    computed = []
    dumpd.dump("x", lambda: computed.append(1))
    dumpd.step()
    assert not computed
