"""Snapshots keep their bytes for as long as they are held, and their memory goes back afterwards."""

import errno
import mmap
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import dumpd
from dumpd.agent.session import tracker
from dumpd.agent.staging import arena as arena_module
from dumpd.agent.staging.arena import Arena

SLAB = 16 * mmap.PAGESIZE


@pytest.fixture
def slabs(monkeypatch):
    """Those that are still mapped. They are small, so that a few values fill one."""
    mapped = weakref.WeakSet()

    class Slab(mmap.mmap):
        def __init__(self, *args, **kwargs):
            mapped.add(self)

    monkeypatch.setattr(arena_module, "SLAB_BYTES", SLAB)
    monkeypatch.setattr(mmap, "mmap", Slab)
    return mapped


def filled(arena, byte, size):
    return arena.copy(memoryview(bytes([byte]) * size))


def test_held_copies_outlast_the_reuse_of_their_neighbours_on_any_thread(slabs):
    arena = Arena(lambda: 8 * SLAB)

    def churn(seed):
        draw, held = random.Random(seed), {}
        for number in range(500):
            size = draw.choice([0, 1, 63, 5000, SLAB // 2 + 1, SLAB - 1, SLAB, SLAB + 1, 3 * SLAB + 7])
            held[draw.randrange(6)] = filled(arena, byte := 1 + number % 255, size), bytes([byte]) * size
            if not number % 97:
                arena.release()
            assert all(bytes(copy) == original for copy, original in held.values())

    with ThreadPoolExecutor() as threads:
        list(threads.map(churn, range(3)))
    arena.release()
    assert not slabs


@pytest.mark.parametrize("derive", [lambda copy: copy[8:], lambda copy: np.frombuffer(copy, np.uint8)[8:].reshape(-1)])
def test_any_view_of_a_copy_holds_its_slab(slabs, derive):
    arena = Arena(lambda: 8 * SLAB)
    view = derive(filled(arena, 1, SLAB))
    for _ in range(3):
        filled(arena, 2, SLAB)
    assert (bytes(view), len(slabs)) == (b"\1" * (SLAB - 8), 2)


def test_no_more_lies_idle_than_may(slabs):
    arena = Arena(lambda: 2 * SLAB)
    burst = [filled(arena, 1, SLAB) for _ in range(10)]
    burst.clear()
    burst.append(filled(arena, 2, SLAB))
    assert len(slabs) == 3


def test_a_copy_that_outlives_its_capture_holds_only_its_own_slab(slabs):
    arena = Arena(lambda: 100 * SLAB)
    survivor, *others = (filled(arena, byte, SLAB) for byte in range(1, 10))
    del others[:4]
    arena.release()
    others.clear()
    assert (len(slabs), bytes(survivor)) == (1, b"\1" * SLAB)


def test_a_process_that_locks_its_memory_is_still_captured(slabs, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(mmap.mmap, "madvise", refuse)
    arena, size = Arena(lambda: 0), SLAB // 2 + 1
    assert [bytes(filled(arena, byte, size)) for byte in (1, 2)] == [b"\1" * size, b"\2" * size]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_write_into_its_parents_copies():
    copy = filled(Arena(lambda: 0), 1, 100)
    if not (child := os.fork()):
        copy[:] = bytes(100)
        os._exit(0)
    os.waitpid(child, 0)
    assert bytes(copy) == b"\1" * 100


@pytest.mark.parametrize("elements", [10, SLAB // 8, SLAB])
def test_a_buffer_that_changes_in_place_is_stored_as_it_was_and_all_memory_goes_back(
    slabs, tmp_path, monkeypatch, elements
):
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", str(16 * SLAB))
    buffer = torch.zeros(elements)
    with dumpd.record(tmp_path):
        budget = tracker.trackers[-1].captures.budget
        for number in range(40):
            buffer.numpy()[-1] = number // 2  # Unseen by the tensor's version counter.
            dumpd.dump(f"x{number}", buffer)
    assert (budget.used, len(slabs)) == (0, 0)
    capture = dumpd.load(tmp_path)
    assert [capture.tensor(f"x{number}")[-1] for number in range(40)] == [number // 2 for number in range(40)]
