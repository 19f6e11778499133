"""Runs steps through SGLang's own plugin loader, ModelRunner.forward, ForwardBatch and parallel context.

Packages that SGLang imports and a CPU lacks are mocks, as are the loading of weights and the runner's other parts.
Each line on stdin is a step, as JSON.
"""

import contextlib
import importlib.machinery
import json
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch import nn

REAL_OR_OPTIONAL = ("vllm", "flashinfer", "deep_gemm", "torch_npu", "aiter")


class Mocks:
    """For SGLang's imports alone, since other libraries look for optional packages."""

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while "importlib" in frame.f_globals["__name__"]:
            frame = frame.f_back
        is_mocked = isinstance(sys.modules.get(name.partition(".")[0]), MagicMock)
        if is_mocked or (
            frame.f_globals["__name__"].startswith("sglang") and "." not in name and name not in REAL_OR_OPTIONAL
        ):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="9.0.0")

    def exec_module(self, module):
        pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.arange(100.0)[:, None])

    def forward(self, input_ids, positions, forward_batch):
        return self.embed(input_ids)


def main(answers):
    from sglang.srt.model_executor import model_runner
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_parallel

    def load_weights(self):
        self.model = Model()

    def run_eagerly(batch, **_):
        return runner.model.forward(batch.input_ids, batch.positions, batch)

    assert callable(model_runner.ModelRunner.load_model)
    model_runner.ModelRunner.load_model = load_weights
    model_runner.get_exec = MagicMock(**{"return_value.moe.elastic_ep_backend": None})
    model_runner.KvWeightVersionRecord = MagicMock()
    load_plugins()

    runner = object.__new__(type("Runner", (model_runner.ModelRunner,), {"__getattr__": lambda self, name: None}))
    graphs = SimpleNamespace(can_run_graph=lambda batch: True, execute=lambda batch, **_: "replayed")
    vars(runner).update(forward_pass_id=0, is_draft_worker=False, device="cuda", decode_cuda_graph_runner=graphs)
    vars(runner).update(eager_runner=SimpleNamespace(execute=run_eagerly), _prepare_eager_forward_batch=id)
    vars(runner).update(_maybe_execute_deferred_mamba_cow_and_clear=id, model_context=contextlib.nullcontext)
    axes = ("tp", "pp", "attn_dp", "attn_cp", "moe_ep")
    places = {f"{axis}_{what}": value for axis in axes for what, value in (("rank", 0), ("size", 1))}
    with get_parallel().override(**places):
        runner.load_model()
        runner.model.forward(torch.zeros(8).long(), None, None)
        print("ready", file=answers, flush=True)
        for line in sys.stdin:
            mode, requests = json.loads(line)
            ids = torch.tensor([token for tokens in requests.values() for token in tokens])
            lengths = [len(tokens) for tokens in requests.values()]
            batch = ForwardBatch(ForwardMode[mode], len(lengths), ids, ids, torch.tensor(lengths), ids, len(ids))
            batch.rids, batch.positions = list(requests), ids % 10
            batch.extend_seq_lens_cpu = lengths if mode == "EXTEND" else None
            print("graph" if runner.forward(batch).can_run_graph else "eager", file=answers, flush=True)


def mock_missing_packages():
    # SGLang calls torch.compile as it is imported. Loaded only then, the compiler would find the mocks.
    torch.compile(lambda: None)
    sys.meta_path.append(Mocks())


if __name__ == "__main__":
    mock_missing_packages()
    stdout, sys.stdout = sys.stdout, sys.stderr  # SGLang logs to stdout.
    main(stdout)
