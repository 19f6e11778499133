"""`dumpd run`, on real scripts that know nothing of dumpd."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support.processes import new_job, run_dumpd, wait_until
from tests.support.programs import ForkedProgram, Program, launcher_under_dumpd, variables_of_dumpd_run

SERVER = """
import sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, width), nn.ReLU())
    def forward(self, x):
        return self.body(x)

class Draft(Net):
    pass

def serve(run):
    print("ready", flush=True)
    for line in sys.stdin:
        run(torch.ones(1, 2))
        print("done", flush=True)
"""

LAUNCHER = launcher_under_dumpd("torch", "dumpd.agent.control.agent")


def script(folder, code):
    (path := folder / "script.py").write_text(SERVER + textwrap.dedent(code))
    return [sys.executable, path]


def forked(folder, code, controller, job, *flags):
    return ForkedProgram(LAUNCHER, script(folder, code)[1:], controller, job, *flags)


def captured_step(controller, job, program, ranks=1, **settings):
    wait_until(lambda: controller.live_ranks(job) == ranks)
    controller.client.step(job=job, **settings)
    program.ask()
    program.ask()
    return controller.finished(job)


def root_of(capture):
    return capture.replicas[0].ranks[0].manifest.modules[0].module_class


def test_a_server_is_attached_before_its_first_request_and_left_as_it_was(controller, tmp_path):
    code = """
    model = Net().eval()
    def run(x):
        nn.Softmax(-1)(model(nn.Identity()(x)))
    serve(run)
    for _ in range(20):
        model(torch.ones(2))
    print(nn.Module.__call__.__module__, nn.Module.train.__module__)
    """
    with Program(script(tmp_path, code), controller, job := new_job()) as program:
        program.expect("ready")
        capture = captured_step(controller, job, program)
        assert program.finish() == "torch.nn.modules.module torch.nn.modules.module\n"
    assert (capture.problems, root_of(capture)) == ([], "Net")
    assert capture.tensor("body.1.output").shape == (1, 4)


@pytest.mark.engines
@pytest.mark.parametrize(
    ("code", "flags", "root", "warning"),
    [
        ("model = Net(); serve(lambda x: model.forward(x))", [], "Net", None),
        ("nn.Linear(1, 1)(torch.ones(1)); serve(Net())", [], "Net", "also runs a Linear"),
        ("unused = Draft(64).eval(); serve(Net())", [], "Net", None),
        ("a, b = Draft(), Net(64); serve(lambda x: (a(x), b(x)))", [], "Net", "also runs a Draft"),
        ("a, b = Draft(), Net(64); serve(lambda x: (a(x), b(x)))", ["--model-class", "Draft"], "Draft", None),
        ("serve(nn.Sequential(Net()))", ["--model-class", "__main__.Net"], "Net", None),
        ("Net.parameters = lambda self: list(self.body.parameters()); serve(Net())", [], "Net", None),
        ("serve(torch.jit.script(Net().eval()))", [], "RecursiveScriptModule", None),
        ("import dumpd; a, b = Net(64).eval(), Draft(); dumpd.attach(b); serve(b)", [], "Draft", None),
    ],
)
def test_the_root_is_found(controller, tmp_path, code, flags, root, warning):
    with forked(tmp_path, code, controller, job := new_job(), *flags) as program:
        program.expect("ready")
        for _ in range(4):
            program.ask()
        capture = captured_step(controller, job, program)
        warnings = " ".join(controller.job(job).warnings)
    assert (root_of(capture), capture.steps) == (root, 1)
    assert warning in warnings if warning else "also runs" not in warnings


@pytest.mark.engines
@pytest.mark.parametrize("compiled", ["model", "lambda x: model(x)"])
def test_a_compiled_script_compiles_once_and_is_captured_eagerly(controller, tmp_path, compiled):
    code = f"""
    from torch._dynamo.testing import CompileCounter
    model = Net().eval()
    run = torch.compile({compiled}, backend=(counter := CompileCounter()), fullgraph=True)
    serve(run)
    for _ in range(40):
        run(torch.ones(1, 2))
    print(counter.frame_count)
    """
    with forked(tmp_path, code, controller, job := new_job()) as program:
        program.expect("ready")
        program.ask()
        capture = captured_step(controller, job, program, eager=True)
        assert program.finish() == "1\n"
    assert (capture.problems, capture.tensor("body.0.output").shape) == ([], (1, 4))


@pytest.mark.engines
def test_following_operators_does_not_import_dynamo_which_would_hold_up_the_command(controller, tmp_path):
    code = """
    import dumpd
    with dumpd.context(request_id="a"):
        serve(Net().eval())
    print("torch._dynamo" in sys.modules)
    """
    with forked(tmp_path, code, controller, job := new_job()) as program:
        program.expect("ready")
        capture = captured_step(controller, job, program, ops=True, request_id="a")
        assert program.finish() == "False\n"
    assert (capture.problems, capture.tensor("body.1.op.aten.relu.output").shape) == ([], (1, 4))


@pytest.mark.engines
def test_workers_of_torchrun_and_spawn_attach_and_their_parents_do_not(controller, tmp_path):
    code = """
    import pathlib, time, torch.distributed as dist
    def work():
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(Net())
        while True:
            model(torch.ones(1, 2)).sum().backward()
            time.sleep(0.01)
    if __name__ == "__main__":
        (worker := torch.multiprocessing.get_context("spawn").Process(target=work)).start()
        worker.join()
    """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", tmp_path / "meeting", "--rdzv-conf", "store_type=file"]
    with Program([*launcher, *meeting, script(tmp_path, code)[1]], controller, job := new_job()):
        wait_until(lambda: controller.live_ranks(job) == 2, timeout=200)
        controller.client.step(2, job=job)
        capture = controller.finished(job)
        assert [rank.rank for rank in controller.job(job).ranks] == [0, 1]
    assert (capture.problems, capture.tensor("body.0.output", step=1, rank=1).shape) == ([], (1, 4))


@pytest.mark.engines
def test_the_printed_variables_are_enough(controller, tmp_path):
    variables = variables_of_dumpd_run(controller, job := new_job())
    command = script(tmp_path, "serve(Net().eval())")
    with subprocess.Popen(command, stdin=-1, stdout=-1, env=os.environ | variables) as process:
        wait_until(lambda: controller.live_ranks(job) == 1)
        process.communicate()
    assert process.returncode == 0


@pytest.mark.engines
def test_patches_apply_as_their_module_is_imported_and_refusals_reach_the_state(controller, tmp_path):
    (tmp_path / "nets.py").write_text(SERVER)
    edit = {"match": "return self.body(x)", "prepend": "dumper.dump('doubled', x * 2)"}
    targets = {"nets.Net.forward": edit, "nets.serve": edit, "nest.Net.forward": edit}
    patches = [{"target": target, "edits": [edit]} for target, edit in targets.items()]
    (file := tmp_path / "patches.yaml").write_text(json.dumps({"patches": patches}))
    (main := tmp_path / "main.py").write_text("import nets; nets.serve(nets.Net().eval())")
    with Program([sys.executable, main], controller, job := new_job(), "--patches", file) as program:
        program.expect("ready")
        assert captured_step(controller, job, program).tensor("doubled").tolist() == [[2, 2]]
        refused, waiting = wait_until(lambda: len(found := controller.job(job).warnings) == 2 and found)
    assert ("nets.serve is refused" in refused, "nest.Net.forward waits" in waiting) == (True, True)


@pytest.mark.engines
def test_transforms_and_a_wrapped_watcher_start_no_search(controller, tmp_path):
    code = """
    from dumpd.engines import discovery
    searches, consider, call = [], discovery._consider, nn.Module.__call__
    discovery._consider = lambda model, **how: (searches.append(model), consider(model, **how))
    nn.Module.__call__ = lambda *args: call(*args)
    for model in [nn.Identity()] * 50 + [Net()] * 50:
        model(torch.ones(2))
    print(len(searches))
    """
    with forked(tmp_path, code, controller, new_job()) as program:
        assert program.finish() == "16\n"


def test_other_processes_load_nothing_heavy_and_keep_their_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'own'")
    code = "import sys, sitecustomize, json; print(json.dumps([sitecustomize.mark, list(sys.modules), sys.path]))"
    plain = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(tmp_path)})
    _, plain_modules, plain_path = json.loads(plain)
    mark, modules, path = json.loads(run_dumpd("run", sys.executable, "-c", code, PYTHONPATH=str(tmp_path)).stdout)

    assert (mark, path) == ("own", plain_path)
    added = {name.partition(".")[0] for name in set(modules) - set(plain_modules)}
    assert added <= {"dumpd", "typing", "_typing", "collections", "__future__", "contextlib", "importlib", "warnings"}


def test_the_exit_code_signals_and_arguments_are_the_commands_own():
    echoed = run_dumpd("run", "--", "sh", "-c", 'echo "$@"; exit 7', "sh", "--job", "-- x")
    assert (echoed.returncode, echoed.stdout) == (7, "--job -- x\n")
    assert run_dumpd("run", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["no-such-command"], 127, "Check its name and PATH"),
        (["--patches", "no-such.yaml", "true"], 2, "no-such.yaml"),
        ([], 2, "Give it after --"),
        (["--job", "a/b", "true"], 2, "'a/b'"),
        (["--controller", "http://x", "true"], 2, "not its HTTP URL"),
    ],
)
def test_mistakes_are_explained_before_anything_runs(arguments, code, said):
    done = run_dumpd("run", *arguments)
    assert (done.returncode, said in done.stderr) == (code, True)
