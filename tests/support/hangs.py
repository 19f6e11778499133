"""Programs for the ranks of gloo_jobs.py: those that hang or lag, and healthy ones that look much like them."""

import contextlib
import ctypes
import datetime
import itertools
import threading
import time

import torch
import torch.distributed as dist


def reduce(group=None, size=4, dtype=torch.float32):
    dist.all_reduce(torch.ones(size, dtype=dtype), group=group)


def forever():
    threading.Event().wait()


def pairs():
    return {pair: dist.new_group(list(pair), group_desc=f"pair{pair[0]}{pair[1]}") for pair in ((0, 1), (1, 2), (0, 2))}


def next_request(group=None):
    dist.broadcast_object_list([None], src=0, group=group)


def steps(rank, model, count=3):
    for _ in range(count):
        model(reduce)


def every_kind(rank, model):
    """Correct calls, of which several differ between the ranks."""
    ones, group = torch.ones, dist.new_group([0, 2], group_desc="ends")
    dist.all_reduce(ones(2, 3) if rank else ones(6))
    dist.gather(ones(2), [ones(2) for _ in range(3)] if rank == 0 else None)
    dist.scatter(ones(2), [ones(2)] * 3 if rank == 0 else None)
    dist.all_gather([ones(2) for _ in range(3)], ones(2))
    dist.all_to_all_single(ones(6), ones(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)
    dist.all_gather_object([None] * 3, "x" * 100 * rank)
    dist.monitored_barrier()
    dist.barrier()
    if rank != 1:
        dist.send(ones(1), 2) if rank == 0 else dist.recv(ones(1), 0)
        reduce(group, dtype=torch.bfloat16)


def under_load(rank, model):
    groups, weights = pairs(), torch.ones(96, 96)

    def layer():
        for pair, group in groups.items():
            if rank in pair:
                dist.all_reduce(weights @ weights, group=group)
        dist.send(weights, 1) if rank == 0 else dist.recv(weights.clone(), 0) if rank == 1 else None
        for root in range(3):
            dist.broadcast(torch.ones(4), root)
        reduce()

    while True:
        model(layer)


def slow_steps(rank, model):
    """Some rank always waits, for a different one each time."""
    for step in itertools.count():
        model(lambda: (time.sleep(0.4 * (step % 3 == rank)), reduce()))  # noqa: B023


def slow_transfers(rank, model):
    """Every look finds rank 1 in the same step, on the same line."""

    def stream():
        while rank < 2:
            (time.sleep(0.2), dist.send(torch.ones(1), 1)) if rank == 0 else dist.recv(torch.ones(1), 0)

    model(stream)


def waits_for_requests(rank, model):
    """Rank 0 is the last at each request, and then gets no more."""
    for _ in range(8):
        time.sleep(0.15 * (rank == 0))
        next_request()
        model(reduce)
    next_request() if rank else None


def idle_pipeline(rank, model):
    steps(rank, model)
    dist.recv_object_list([None], src=rank - 1) if rank else None


def leaves_a_barrier_open(rank, model):
    """As a signal to stop, which the others will join when they are done."""
    signals = dist.new_group()
    work = dist.barrier(signals, async_op=True) if rank == 0 else None
    while not (work and work.is_completed()):
        model(reduce)


def starts_afresh(rank, model, rendezvous):
    """The new groups get the names of the old, whose entries stay in the recorder."""
    group = dist.new_group([0, 1])
    for _ in range(3 * (rank < 2)):
        reduce(group)
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{rendezvous}", world_size=3, rank=rank)
    dist.new_group([0, 1, 2])
    reduce()


def no_tokens(rank, model, then="rests", empty=1):
    """One rank has no tokens, and returns before the collective."""
    control, alone = dist.new_group(group_desc="control"), dist.new_group([empty])
    steps(rank, model)

    def forward(tokens):
        if tokens:
            reduce(size=tokens)

    model(lambda: forward(0 if rank == empty else 4))
    {
        "rests": forever,
        "serves on": lambda: [model(lambda: (time.sleep(0.01), reduce(alone))) for _ in itertools.count()],
        "asks on the same group": next_request,
        "asks on another group": lambda: next_request(control),
    }[then]()


def stalls_behind_another(rank, model):
    """Rank 0 waits for rank 1, which waits for rank 2."""
    groups = pairs()
    model([lambda: reduce(groups[0, 1]), lambda: reduce(groups[1, 2]), forever][rank])


def finishes_early(rank, model):
    group = pairs()[1, 2]
    while rank:
        model(lambda: reduce(group))
    dist.barrier()


def misses_a_monitored_barrier(rank, model):
    dist.monitored_barrier() if rank != 1 else None


def misses_a_broadcast(rank, model):
    next_request() if rank != 2 else None


def times_out(rank, model):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    model(lambda: reduce(group) if rank != 1 else None)


def floods_the_recorder(rank, model):
    """Rank 2 has lost its entries of the group in which the others wait for it."""
    alone = dist.new_group([2])
    steps(rank, model, count=50)
    for _ in range(50 * (rank == 2)):
        reduce(alone)
    reduce() if rank != 2 else None


def differs(rank, model, aspect):
    steps(rank, model)
    odd = rank == 1
    programs = {
        "operation": lambda: dist.broadcast(torch.ones(4), 0) if odd else reduce(),
        "dtype": lambda: reduce(dtype=torch.int32 if odd else torch.float32),
        "size": lambda: dist.broadcast(torch.ones(8 if odd else 4), 0),
        "fatal size": lambda: reduce(size=8 if odd else 4),
        "root": lambda: dist.broadcast(torch.ones(4), 2 if odd else 1),
    }
    model(programs[aspect])


def ring_of_groups(rank, model):
    group = list(pairs().values())[rank]
    model(lambda: reduce(group))


def groups_out_of_order(rank, model):
    """Rank 2 is held up by the two, and is no part of their cycle."""
    first, second = dist.new_group([0, 1]), dist.new_group([0, 1])
    model(lambda: [reduce(group) for group in ([first, second], [second, first], [None])[rank]])


def transfers(rank, model, how):
    one = torch.ones(1)
    programs = {
        "recv": {2: lambda: dist.recv(one, 0)},
        "send": {0: lambda: dist.send(one, 2)},
        "both recv": {0: lambda: dist.recv(one, 2), 2: lambda: dist.recv(one, 0), 1: reduce},
        "tags": {0: lambda: dist.send(one, 2, tag=1), 2: lambda: dist.recv(one, 0, tag=2)},
        "irecv": {2: lambda: dist.irecv(one, 0).wait()},
        "any source": {2: lambda: dist.recv(one)},
    }
    model(programs[how].get(rank, lambda: None))


def recv_between_steps(rank, model):
    dist.recv(torch.ones(1), 0) if rank == 2 else None


def straggles(rank, model):
    """Rank 1 holds up rank 0, which then comes late to rank 2."""
    groups = pairs()

    def layer():
        time.sleep(0.25 * (rank == 1))
        for pair in ((0, 1), (0, 2)):
            reduce(groups[pair]) if rank in pair else None

    for _ in range(7):
        model(layer)


def waits_for_an_earlier_stage(rank, model):
    """Rank 2 is slow, and only rank 1, which receives from it, is seen to be late."""
    group, one = pairs()[0, 1], torch.ones(1)

    def stage():
        time.sleep(0.25 * (rank == 2))
        dist.send(one, 1) if rank == 2 else dist.recv(one, 2) if rank == 1 else None
        reduce(group) if rank < 2 else None

    for _ in range(7):
        model(stage)


def stands_in_the_model(rank, model):
    """As in an engine's own all-reduce, which torch.distributed does not see."""
    model(forever)


def stands_after_the_model(rank, model):
    """As a host does that has run ahead of its device, and waits for the sampled tokens."""
    steps(rank, model)
    forever()


def stands_while_others_idle(rank, model):
    steps(rank, model)
    next_request() if rank else forever()


def stands_beside_a_heartbeat(rank, model):
    group = dist.new_group()
    threading.Thread(target=lambda: [(reduce(group), time.sleep(0.05)) for _ in itertools.count()], daemon=True).start()
    stands_after_the_model(rank, model)


def skips_a_new_group(rank, model):
    dist.new_group() if rank != 1 else forever()


def skips_its_transfers(rank, model):
    model(lambda: dist.irecv(torch.ones(1), 2).wait() if rank != 2 else forever())


def holds_the_gil(rank, model):
    model(lambda: ctypes.PyDLL(None).sleep(600) if rank == 1 else reduce())


def survives_an_exit(rank, model):
    with contextlib.suppress(RuntimeError):
        model(lambda: exit() if rank == 1 else reduce())


def queues_up(rank, model):
    steps(rank, model)
    if rank != 1:
        works = [dist.all_reduce(torch.ones(2, size), async_op=True) for size in (1, 2, 3)]
        works[0].wait()
