"""The device path. A test with the `gpu` fixture runs on the simulated device, and on a real one if there is one."""

import contextlib
import json
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dumpd
from dumpd.agent.session.tracker import trackers
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.cuda.memory import DeviceMemory, device_memory_of
from dumpd.agent.staging.cuda.transfer import CudaTransfer
from tests.support.captures import assert_same_statistics, compared, recorded
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import run_python, wait_until

MIB = 2**20


def grid(dtype=torch.float32):
    return torch.arange(-600.0, 600).reshape(30, 40).to(dtype)


def same(stored, expected):
    return torch.equal(*(each.cpu().contiguous().view(torch.uint8) for each in (stored, expected)))


def test_outputs_are_bit_identical_and_the_model_never_waits(gpu, controller):
    torch.manual_seed(0)
    model = gpu.put(torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), Function(lambda x: x.T)))
    tokens = gpu.put(torch.randn(8, 256))
    bare = model(tokens)
    job = controller.attach(model)
    with controller.client.capture(job=job, fingerprints=False), gpu.no_waiting():
        captured = model(tokens)

    capture = controller.finished(job)
    assert capture.status == "complete"
    assert torch.equal(captured, bare)
    assert same(capture.tensor("output"), bare)


def test_a_model_is_captured_whole(gpu, tmp_path):
    with torch.utils._mode_utils.no_dispatch():
        model, tokens = llama(layers=1), prompt()
    on_gpu = recorded(tmp_path, gpu.put(model), gpu.put(tokens))
    with torch.utils._mode_utils.no_dispatch():
        on_cpu = recorded(tmp_path, llama(layers=1), tokens)
        assert (on_gpu.status, on_gpu.names()) == ("complete", on_cpu.names())
        assert compared(on_cpu, on_gpu).verdict == "match"


def test_each_copy_is_in_the_order_of_the_stream_that_made_the_tensor(gpu, tmp_path):
    def on_two_streams(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            gpu.fall_behind()
            dumpd.dump("beside", beside := x + 1)
            beside.add_(100)
        dumpd.dump("freed", x + 2)
        result = x + 3  # It gets the memory of the last.
        torch.cuda.current_stream().wait_stream(side)
        return result

    model, side, zeros = Function(on_two_streams), torch.cuda.Stream(), gpu.put(torch.zeros(2**16))
    with dumpd.record(tmp_path, model):
        model(zeros).add_(100)
    capture = dumpd.load(tmp_path)
    assert [capture.tensor(name).unique().tolist() for name in ("beside", "freed", "output")] == [[1], [2], [3]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex128], ids=str)
def test_strided_views_round_trip(gpu, tmp_path, dtype):
    values = gpu.put(grid(dtype))
    stored = recorded(tmp_path, Function(lambda: {"rows": values[::2], "one": values[3, 3], "none": values[:0]}))
    assert same(stored.tensor("output.rows"), values.view(torch.uint8)[::2])
    assert same(stored.tensor("output.one").reshape(1), values[3, 3:4])
    assert stored.tensor("output.none").shape == (0, 40)


def test_record_loses_nothing_to_a_small_ring(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", str(2**15))
    value, large = gpu.put(grid()), gpu.put(torch.arange(2.0**14))
    with dumpd.record(tmp_path):
        budget = trackers[-1].captures.budget
        for _ in range(40):
            dumpd.dump("x", value.add_(1))
        dumpd.dump("large", large)

    capture = dumpd.load(tmp_path)
    assert all(same(capture.tensor("x", call=call), grid() + call + 1) for call in range(40))
    assert same(capture.tensor("large"), large)
    assert (capture.status, budget.used, device_memory_of(budget)) == ("complete", 0, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64], ids=str)
def test_statistics_agree_with_their_definition(gpu, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("dumpd.agent.staging.cuda.stager.SMALL_BYTES", 2**12)
    monkeypatch.setattr("dumpd.agent.staging.cuda.stager._LARGE_SHARE", 2**30)
    monkeypatch.setattr("dumpd.agent.staging.cuda.stager._CHUNK", 2**12)
    values = gpu.put(torch.arange(9003.0).sin().mul(9).round().to(dtype))
    special = gpu.put(torch.tensor([1, 0, math.nan, math.inf, -math.inf, 3e38]))
    model = Function(lambda: {"long": values, "strided": values[:900:3], "empty": values[:0], "special": special})
    with dumpd.record(tmp_path / "brief", model, mode="stats"), gpu.no_waiting():
        model()
    whole, brief = recorded(tmp_path, model), dumpd.load(tmp_path / "brief")
    assert brief.problems == []
    assert_same_statistics(brief, whole, rel=1e-3)


def test_a_trigger_saves_the_steps_that_led_to_it(gpu, tmp_path):
    batches = gpu.put(torch.tensor([[step, math.nan if step == 30 else 1] for step in range(40)]))
    model = Function(lambda x: x + 0)
    with dumpd.record(tmp_path, model, trigger={"when": "nan", "keep": 3}), gpu.no_waiting():
        for batch in batches:
            model(batch)
    capture = dumpd.load(tmp_path)
    assert [capture.tensor("output", step=step)[0] for step in range(capture.steps)] == [28, 29, 30]


def test_a_trigger_examines_a_tensor_whose_values_found_no_room(gpu, controller, monkeypatch):
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", str(2**16))
    ones = gpu.put(torch.ones(256, 256))
    model = Function(lambda last: ones * last)
    job = controller.attach(model)
    controller.client.enable(job=job, trigger={"when": "nan", "keep": 1}, filter='kind == "output"')
    model(1.0), model(math.nan)

    (stored,), _ = controller.finished(job).replicas[0].ranks[0].read_step(0)
    assert (stored.entry.stats.nan, "the queue was full" in stored.entry.dropped) == (256 * 256, True)


def test_nothing_is_recorded_into_a_graph_and_what_came_before_it_is_kept(gpu, tmp_path):
    graph, stream, tokens = torch.cuda.CUDAGraph(), torch.cuda.Stream(), gpu.put(torch.ones(4))
    with contextlib.ExitStack() as recording, torch.cuda.stream(stream):
        recording.enter_context(dumpd.record(tmp_path))
        gpu.fall_behind()
        dumpd.dump("before", tokens + 1)
        graph.capture_begin()
        dumpd.dump("inside", output := tokens * 2)
        recording.close()  # The batch is sent and waited for while its stream captures.
        graph.capture_end()
    torch.cuda.synchronize()
    tokens.fill_(3)
    graph.replay()

    capture = dumpd.load(tmp_path)
    assert (output.tolist(), capture.tensor("before").tolist()) == ([6] * 4, [2] * 4)
    assert "a CUDA graph was being captured" in capture.problems[0]


@pytest.mark.parametrize("settings", [{}, {"mode": "stats"}, {"trigger": "nan"}], ids=str)
def test_a_value_costs_one_copy_and_a_step_one_transfer(simulated_gpu, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("dumpd.agent.staging.cuda.stager.SMALL_BYTES", 32)  # Two of the four values are larger.
    model, tokens, launches = (
        simulated_gpu.put(mlp()),
        simulated_gpu.put(torch.ones(2, 4)),
        simulated_gpu.timeline.launches,
    )
    with torch.no_grad(), dumpd.record(tmp_path, model, fingerprints=False, filter='kind == "output"', **settings):
        launches.clear()
        reserved = len(simulated_gpu.memory.allocations)
        model(tokens)
        allocated = len(simulated_gpu.memory.allocations) - reserved

    main = torch.cuda.current_stream()
    own = [name for stream, name in launches if stream is main and not name.startswith(("aten.addmm", "aten.relu"))]
    assert own == ["aten.copy_.default"] * 4
    # The second is the byte that says that the first has arrived.
    assert [name for stream, name in launches if stream is not main] == ["a transfer to the host"] * 2
    assert allocated <= 3, "more than the model's own three results"


@pytest.mark.parametrize(("free", "peak", "ring"), [(900, 0, 256), (100, 0, 50), (100, 80, 10), (100, 100, 0)])
def test_the_ring_takes_at_most_half_of_what_the_model_can_spare(simulated_gpu, controller, free, peak, ring):
    memory, model, tokens = simulated_gpu.memory, simulated_gpu.put(mlp()), simulated_gpu.put(torch.ones(2, 4))
    bare = model(tokens)
    torch.cuda.empty_cache()
    memory.held_elsewhere, memory.peak = memory.free - free * MIB, memory.reserved + peak * MIB
    job, before = controller.attach(model), memory.allocated
    with controller.client.capture(job=job, fingerprints=False):
        assert memory.allocated - before == ring * MIB
        assert torch.equal(model(tokens), bare)

    capture = controller.finished(job)
    assert (capture.status, "had no room" in str(capture.problems)) == (
        ("complete", False) if ring else ("incomplete", True)
    )
    wait_until(lambda: memory.allocated - before < MIB)


def test_a_later_capture_gets_the_ring_that_torch_has_cached_and_no_more(simulated_gpu):
    memory, device = simulated_gpu.memory, torch.ones(1).device
    memory.held_elsewhere = memory.free - 100 * MIB

    def ring_size():
        size = DeviceMemory(256 * MIB).ring_of(device).size
        torch.cuda.synchronize()
        return size // MIB

    assert [ring_size() for _ in range(3)] == [50] * 3
    memory.held_elsewhere -= 2 * MIB
    assert (ring_size(), memory.free // MIB) == (50, 52)
    torch.cuda.empty_cache()
    memory.held_elsewhere = memory.total - memory.reserved - 60 * MIB
    memory.peak = 0
    assert ring_size() == 30


def test_a_value_that_a_kernel_changes_between_two_modules_is_stored_as_each_saw_it(gpu, tmp_path):
    def forward(x):
        hidden = model.first(x)
        version = hidden._version
        hidden.data.mul_(2)  # As after an engine's all-reduce, only the bytes show the change.
        assert hidden._version == version
        return model.second(hidden)

    model = Function(forward, first=Function(lambda x: x + 1), second=torch.nn.Identity())
    capture = recorded(tmp_path, model, gpu.put(torch.ones(2**12)))
    assert [capture.tensor(name).unique().item() for name in ("first.output", "second.input.0")] == [2, 4]
    keys = {each.entry.name: each.entry.key for each in capture.replicas[0].ranks[0].read_step(0)[0]}
    assert keys["first.output"] != keys["second.input.0"] == keys["second.output"] == keys["output"]


def test_a_stuck_device_fills_the_ring_and_the_model_runs_on(simulated_gpu, controller):
    memory, model = simulated_gpu.memory, Function(lambda x: x + 1)
    values, memory.held_elsewhere = simulated_gpu.put(torch.zeros(2**15)), memory.free - 2 * MIB
    job = controller.attach(model)
    with controller.client.capture(job=job, fingerprints=False, filter='name == "output"'):
        simulated_gpu.timeline.running.clear()
        with simulated_gpu.no_waiting():
            for _ in range(12):
                values = model(values)
        simulated_gpu.timeline.running.set()
        ring = device_memory_of(trackers[-1].captures.budget).ring_of(values.device)
        wait_until(lambda: not ring.used)
        model(values)

    capture = controller.finished(job)
    steps = [capture.replicas[0].ranks[0].read_step(step)[0][0].entry for step in range(13)]
    kept = [step for step, entry in enumerate(steps) if not entry.dropped]
    assert (kept, capture.status) == ([*range(7), 12], "incomplete")
    assert [capture.tensor("output", step=step).unique().tolist() for step in kept] == [[step + 1] for step in kept]


def test_the_room_of_a_discarded_batch_is_reused_only_once_the_device_is_done(simulated_gpu):
    budget, values = Budget(2**16), simulated_gpu.put(torch.zeros(10_000))
    ring = DeviceMemory(budget.limit).ring_of(values.device)
    simulated_gpu.timeline.running.clear()
    transfer = CudaTransfer(budget.arena)
    transfer.copy(ring, values)
    transfer.send()
    del transfer
    assert ring.take(values.nbytes, 0) is None
    simulated_gpu.timeline.running.set()
    assert ring.take(values.nbytes, 0) is not None


def test_the_simulated_device_notices_a_read_out_of_order(simulated_gpu):
    values, faults = torch.ones(4), simulated_gpu.timeline.faults
    pinned = torch.zeros(4, pin_memory=True)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        pinned.copy_(values, non_blocking=True)
    assert faults.pop() == "a transfer to the host is not ordered after aten.ones.default on another stream"
    del values
    torch.empty(4).zero_()  # It gets the same memory.
    assert faults.pop() == "aten.zero_.default is not ordered after a transfer to the host on another stream"
    assert pinned.tolist() == [0] * 4
    side.synchronize()
    assert pinned.tolist() == [1] * 4


@pytest.mark.cuda
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradients_and_operators_are_seen_from_the_backward_thread(tmp_path, reentrant):
    def train(device, path=None):
        block = mlp().to(device)
        model = Function(lambda x: checkpoint(block, x, use_reentrant=reentrant), block=block)
        optimizer = torch.optim.Adam(model.parameters())
        with dumpd.record(path, model, grads=True, params=True, ops=True) if path else contextlib.nullcontext():
            for _ in range(3):
                model(torch.arange(8.0, device=device).view(2, 4).requires_grad_()).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return list(model.parameters())

    train("cpu", tmp_path / "cpu")
    assert all(map(torch.equal, train("cuda", tmp_path / "gpu"), train("cuda")))
    on_cpu, on_gpu = dumpd.load(tmp_path / "cpu"), dumpd.load(tmp_path / "gpu")
    assert (on_gpu.problems, on_gpu.steps) == ([], 3)
    assert on_gpu.tags("block.0.output.grad") == on_cpu.tags("block.0.output.grad")
    for name in ("block.0.output.grad", "block.0.weight.grad", "block.0.weight.optimizer.exp_avg"):
        torch.testing.assert_close(on_gpu.tensor(name, step=2), on_cpu.tensor(name, step=2))


NCCL_RANK = """
import json, os, torch, torch.distributed as dist, dumpd
from dumpd_client import DumpClient
from tests.support.processes import wait_until
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dumpd.attach(model := torch.nn.Identity(), job="nccl", controller=os.environ["ADDRESS"])
client = DumpClient(os.environ["URL"])
wait_until(lambda: any(job.job == "nccl" for job in client.state().jobs))
def group():
    return client.collectives(job="nccl").jobs[0].ranks[0].groups[0]
dist.all_reduce(values := torch.ones(4, device="cuda"))
wait_until(lambda: group().past)
torch.cuda._sleep(5_000_000_000)
dist.broadcast(values, 0)
seen = group()
calls = [[each.seq, each.op, each.input_sizes, each.dtype, each.state] for each in (*seen.past, seen.current)]
torch.cuda.synchronize()
print(json.dumps([seen.backend, calls, client.diagnose(job="nccl").jobs[0].verdict]))
dist.destroy_process_group()
"""


@pytest.mark.cuda
@pytest.mark.skipif(torch.__version__ < "2.14.1", reason="reading NCCL's recorder is not safe before torch 2.14.1")
def test_the_collectives_of_nccl_are_listed_while_the_device_is_busy(controller):
    printed = run_python(NCCL_RANK, ADDRESS=controller.address, URL=controller.url, NCCL_SOCKET_IFNAME="lo")
    calls = [[1, "all_reduce", [[4]], "float32", "finished"], [2, "broadcast", [[4]], "float32", "unfinished"]]
    assert json.loads(printed.splitlines()[-1]) == ["nccl", calls, "healthy"]
