"""The adapter interface, as a third party would use it, and what happens when an adapter does not fit."""

import sys
import textwrap

import pytest

from dumpd.engines import Adapter
from dumpd.engines.vllm import _names_of
from tests.support.processes import new_job, run_python, wait_until
from tests.support.programs import Program

ENGINE = """
import sys, torch
__version__ = "2.0"

class Model(torch.nn.Linear):
    pass

class Engine:
    def load(self):
        self.model = Model(2, 2)
        self.model(torch.zeros(9, 2))
    def run(self, batch):
        return self.model(torch.tensor([row for rows in batch.values() for row in rows]))

def main():
    (engine := Engine()).load()
    print("ready", flush=True)
    for line in sys.stdin:
        engine.run({"a": [[1.0, 1.0]], "b": [[2.0, 2.0], [3.0, 3.0]]})
        print("done", flush=True)
"""

ADAPTER = """
import torch
from dumpd.engines import Adapter, EngineStep, Packing

class Ours(Adapter):
    names_requests = attaches_itself = True

    def install(self):
        self.after_import("acme.core", self.prepare)

    def prepare(self, module):
        self.wrap(module.Engine, "load", self.load)
        self.wrap(module.Engine, "RUN", self.run)

    def load(self, engine):
        self.expect_model()
        yield
        self.attach(engine.model)

    def run(self, engine, batch):
        lengths = [len(rows) for rows in batch.VALUES()]
        with self.step(engine.model, EngineStep(batch, lambda: Packing(list(batch), lengths, torch.zeros(3).long()))):
            yield
"""


def started(controller, folder, job, run="run", values="values"):
    (folder / "acme").mkdir()
    (folder / "acme/__init__.py").write_text("__version__ = '2.0'")
    (folder / "acme/core.py").write_text(ENGINE)
    (folder / "acme_dumpd.py").write_text(ADAPTER.replace("RUN", run).replace("VALUES", values))
    (info := folder / "acme_dumpd-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-dumpd\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[dumpd.engines]\nacme = acme_dumpd:Ours\n")
    command = [sys.executable, "-c", "import acme.core; acme.core.main()"]
    return Program(command, controller, job, PYTHONPATH=str(folder))


@pytest.mark.engines
def test_an_adapter_is_added_through_an_entry_point(controller, tmp_path):
    with started(controller, tmp_path, job := new_job()) as program:
        program.expect("ready")
        wait_until(lambda: controller.live_ranks(job))
        with controller.client.capture(job=job, request_id="b"):
            program.ask()
        assert (controller.job(job).ranks[0].step, controller.job(job).warnings) == (1, [])
    assert controller.finished(job).tensor("input.0").tolist() == [[2, 2], [3, 3]]


@pytest.mark.engines
@pytest.mark.parametrize("mistake", [{"run": "execute"}, {"values": "rows"}], ids=["at import", "in a step"])
def test_an_adapter_that_does_not_fit_warns_and_capture_is_plain(controller, tmp_path, mistake):
    with started(controller, tmp_path, job := new_job(), **mistake) as program:
        program.expect("ready")
        program.ask()
        (warning,) = wait_until(lambda: controller.job(job) and controller.job(job).warnings)
        with controller.client.capture(job=job):
            program.ask()
    assert "does not fit acme 2.0 (AttributeError" in warning
    assert controller.finished(job).tensor("input.0").shape == (3, 2)


class Engine:
    def run(self, x, *, slowly=False):
        return 1 / x, slowly


@pytest.mark.parametrize(
    ("code", "result", "fits"),
    [
        ("yield {'slowly': True}", (0.5, True), True),
        ("return (yield)[0]", 0.5, True),
        ("return; yield", (0.5, False), True),
        ("yield {'quickly': True}", (0.5, False), False),
        ("raise KeyError; yield", (0.5, False), False),
        ("yield; raise KeyError", (0.5, False), False),
    ],
)
def test_no_mistake_of_a_hook_reaches_the_engine(monkeypatch, code, result, fits):
    monkeypatch.setattr("dumpd.agent.runtime.adapters.notices", [])
    exec(f"def hook(x): {code}", names := {})
    (adapter := Adapter("ours")).wrap(engine := Engine(), "run", names["hook"])
    assert (engine.run(2), adapter.fits) == (result, fits)
    with pytest.raises(ZeroDivisionError):
        engine.run(0)


def test_the_plugins_do_nothing_unless_dumpd_is_asked_for():
    code = """
    import sys
    from importlib.metadata import entry_points
    finders = list(sys.meta_path)
    for group in ("vllm.general_plugins", "sglang.srt.plugins"):
        entry_points(group=group)["dumpd"].load()()
    print(sys.meta_path == finders, "dumpd.agent.runtime.adapters" in sys.modules)
    """
    assert run_python(textwrap.dedent(code), DUMPD_JOB="set") == "True False\n"


@pytest.mark.parametrize(
    ("engines", "is_abc"),
    [
        ("cmpl-abc-0-1a2b3c4d", True),
        ("cmpl-abc-12-1a2b3c4d", True),
        ("chatcmpl-abc-1a2b3c4d", True),
        ("1_chatcmpl-abc-1a2b3c4d", True),
        ("abc-1a2b3c4d", True),
        ("generate-tokens-abc-1a2b3c4d", True),
        ("pooling-abc-0-1a2b3c4d", True),
        ("cmpl-abc-1-0-1a2b3c4d", False),
        ("chatcmpl-abc-1-1a2b3c4d", False),
        ("cmpl-abcd-0-1a2b3c4d", False),
        ("cmpl-x-abc-0-1a2b3c4d", False),
    ],
)
def test_a_header_names_its_own_request_in_vllm_and_no_other(engines, is_abc):
    assert ("abc" in _names_of(engines), engines in _names_of(engines)) == (is_abc, True)
