import contextlib
import json
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dumpd
from tests.support.captures import assert_same_statistics, compared, recorded
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import run_python

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_outputs_are_bit_identical_and_no_hook_synchronises(controller):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), Function(lambda x: x.T)).cuda()
    tokens = torch.randn(8, 256, device="cuda")
    bare = model(tokens)
    job = controller.attach(model)
    with controller.client.capture(job=job), no_synchronising():
        captured = model(tokens)

    capture = controller.finished(job)
    assert capture.status == "complete"
    assert torch.equal(captured, bare)
    assert torch.equal(capture.tensor("output"), bare.cpu())


def test_the_copy_is_ordered_on_the_stream_that_made_the_tensor(tmp_path):
    def slow(x):
        torch.cuda._sleep(200_000_000)
        return x + 1

    model = Function(slow)
    with dumpd.record(tmp_path, model), torch.cuda.stream(torch.cuda.Stream()):
        model(torch.zeros(2**20, device="cuda")).add_(100)
    assert torch.equal(dumpd.load(tmp_path).tensor("output"), torch.ones(2**20))


def test_nothing_is_recorded_into_a_graph(tmp_path):
    model, graph, tokens = Function(lambda x: x * 2), torch.cuda.CUDAGraph(), torch.ones(4, device="cuda")
    with dumpd.record(tmp_path, model), torch.cuda.graph(graph):
        output = model(tokens)
    tokens.fill_(3)
    graph.replay()

    assert output.tolist() == [6] * 4
    assert "a CUDA graph was being captured" in dumpd.load(tmp_path).problems[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex128], ids=str)
def test_strided_views_round_trip(tmp_path, dtype):
    grid = torch.arange(24.0).reshape(4, 6).to(dtype)
    stored = recorded(tmp_path, Function(lambda: grid.cuda()[::2])).tensor("output")
    assert torch.equal(stored.view(torch.uint8), grid.view(torch.uint8)[::2])


def test_a_model_on_the_gpu_is_captured_whole(tmp_path):
    on_cpu = recorded(tmp_path, llama(), prompt())
    on_gpu = recorded(tmp_path, llama().cuda(), prompt().cuda())
    assert (on_gpu.status, on_gpu.names()) == ("complete", on_cpu.names())
    assert compared(on_cpu, on_gpu).verdict == "match"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64], ids=str)
def test_statistics_agree_with_their_definition_and_do_not_synchronise(tmp_path, dtype):
    values = torch.arange(9_000_003.0, device="cuda").sin().mul(9).round().to(dtype)
    special = torch.tensor([1, 0, math.nan, math.inf, -math.inf, 3e38], device="cuda")
    model = Function(lambda: {"long": values, "strided": values[:3000:3], "empty": values[:0], "special": special})
    with dumpd.record(tmp_path / "brief", model, mode="stats"), no_synchronising():
        model()
    whole, brief = recorded(tmp_path, model), dumpd.load(tmp_path / "brief")
    assert brief.problems == []
    assert_same_statistics(brief, whole, rel=1e-3)


def test_a_trigger_saves_the_steps_that_led_to_it(tmp_path):
    batches = torch.tensor([[step, math.nan if step == 30 else 1] for step in range(40)], device="cuda")
    model = Function(lambda x: x + 0)
    with dumpd.record(tmp_path, model, trigger={"when": "nan", "keep": 3}), no_synchronising():
        for batch in batches:
            model(batch)
    capture = dumpd.load(tmp_path)
    assert [capture.tensor("output", step=step)[0] for step in range(capture.steps)] == [28, 29, 30]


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


def test_waiting_for_a_copy_does_not_spoil_a_graph_that_is_being_captured(tmp_path):
    def slow(x):
        torch.cuda._sleep(100_000_000)
        return x + 1

    graph, stream, tokens = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.ones(4, device="cuda")
    with contextlib.ExitStack() as recording:
        recording.enter_context(dumpd.record(tmp_path, model := Function(slow)))
        model(tokens)
        with torch.cuda.stream(stream):
            graph.capture_begin()
            output = tokens * 2
            recording.close()
            graph.capture_end()
    graph.replay()
    assert (output.tolist(), dumpd.load(tmp_path).tensor("output").tolist()) == ([2] * 4, [2] * 4)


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


@pytest.mark.skipif(torch.__version__ < "2.14.1", reason="reading NCCL's recorder is not safe before torch 2.14.1")
def test_the_collectives_of_nccl_are_listed_while_the_device_is_busy(controller):
    printed = run_python(NCCL_RANK, ADDRESS=controller.address, URL=controller.url, NCCL_SOCKET_IFNAME="lo")
    calls = [[1, "all_reduce", [[4]], "float32", "finished"], [2, "broadcast", [[4]], "float32", "unfinished"]]
    assert json.loads(printed.splitlines()[-1]) == ["nccl", calls, "healthy"]
