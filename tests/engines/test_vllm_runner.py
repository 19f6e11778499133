"""The adapter on a stand-in for vLLM's second runner, for what the real one does only on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import dumpd
from dumpd.engines.vllm import VllmAdapter
from tests.support.captures import during

IDS = torch.tensor([77, 77, 2, 3, 0])
REQUESTS = ["other", "cmpl-probe-0-1a2b3c4d"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.arange(100.0)[:, None])
        self.logits_processor = nn.Identity()

    def forward(self, input_ids):
        return self.embed(input_ids)


def runner_of(model, *, graphs=False, microbatches=False, drafts=0, device="cpu", **parts):
    """Its `step` runs two requests of two tokens each, and a row of padding."""
    module = SimpleNamespace()
    module.dispatch_cg_and_sync_dp = lambda need_eager=False, allow_ubatching=True: (need_eager, allow_ubatching)
    module.set_forward_context = lambda ubatch_slices=None, skip_compiled=False: skip_compiled

    class Runner(SimpleNamespace):
        def prepare_inputs(self):
            starts = np.array([0, 2, 4, 4])
            return SimpleNamespace(req_ids=REQUESTS, query_start_loc_np=starts, input_ids=IDS, positions=IDS % 2)

        def execute_model(self, scheduled):
            is_eager, may_split = module.dispatch_cg_and_sync_dp()
            ids, is_split = self.prepare_inputs().input_ids, microbatches and may_split
            self.ran_eagerly = module.set_forward_context(ubatch_slices=[slice(2), slice(2, 4)] * is_split)
            self.hidden = ids[:, None].float() if is_split or (graphs and not is_eager) else model(ids)

        def sample(self):
            return model.logits_processor(self.hidden[[1, 2, 3] if drafts else [1, 3]])

        def sample_tokens(self):
            self.sample()
            model.logits_processor(model.embed(IDS))  # A draft model that shares these.

        def pool(self):
            pass

        def step(self, _=None):
            verified = {REQUESTS[1]: [3]} if drafts else {}
            sizes = {"total_num_scheduled_tokens": 4, "num_scheduled_tokens": REQUESTS}
            self.execute_model(SimpleNamespace(scheduled_spec_decode_tokens=verified, **sizes))
            self.sample_tokens()

    module.GPUModelRunner = Runner
    VllmAdapter("vllm")._prepare_second_runner(module)
    parts = {"max_num_tokens": 8, "compilation_config": SimpleNamespace(mode=3), **parts}
    return Runner(get_model=lambda: model, device=torch.device(device), **parts)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(("drafts", "logits"), [(0, [3]), (1, [2, 3])])
def test_a_requests_logits_belong_to_the_step_and_a_draft_models_calls_do_not(tmp_path, eager, drafts, logits):
    runner = runner_of(model := Model(), drafts=drafts)
    capture = during(tmp_path, model, runner.step, request_id="probe", eager=eager)
    assert (capture.problems, {tags["call"] for tags in capture.tags()}) == ([], {0})
    assert capture.tensor("logits_processor.output").flatten().tolist() == logits


@pytest.mark.parametrize(("part", "why"), [("batch_sharder", "batch-sharded"), ("pcp_manager", "context parallelism")])
def test_no_rows_are_kept_where_the_runner_does_not_say_whose_they_are(tmp_path, part, why):
    runner = runner_of(model := Model(), **{part: object()})
    capture = during(tmp_path, model, runner.step, request_id="probe")
    assert (capture.names(), why in " ".join(capture.problems)) == ([], True)


@pytest.mark.parametrize(("request_id", "ids", "logits"), [(None, [77, 77, 2, 3], [77, 3]), ("probe", [2, 3], [3])])
def test_a_step_in_a_whole_graph_has_its_tokens_and_its_logits(tmp_path, request_id, ids, logits):
    runner = runner_of(model := Model(), graphs=True)
    capture = during(tmp_path, model, runner.step, request_id=request_id)
    assert capture.tensor("input_ids").tolist() == ids
    assert capture.tensor("logits_processor.output").flatten().tolist() == logits
    assert "1 selected module (embed) stayed silent" in capture.problems[0]


def test_microbatches_are_named_and_an_eager_step_has_none(tmp_path):
    runner = runner_of(model := Model(), microbatches=True)
    assert "--enable-dbo" in " ".join(during(tmp_path, model, runner.step).problems)
    capture = during(tmp_path, model, runner.step, eager=True)
    assert (capture.problems, capture.tensor("embed.output").flatten().tolist()) == ([], [77, 77, 2, 3])


@pytest.mark.parametrize(
    ("device", "most", "mode", "is_eager"),
    [("cuda", 8, 3, True), ("cuda", 7, 3, False), ("cuda", 7, 0, True), ("cpu", 7, 3, True)],
)
def test_a_step_stays_compiled_if_running_it_eagerly_could_exhaust_the_device(tmp_path, device, most, mode, is_eager):
    runner = runner_of(
        model := Model(), device=device, max_num_tokens=most, compilation_config=SimpleNamespace(mode=mode)
    )
    problems = " ".join(during(tmp_path, model, runner.step, eager=True).problems)
    assert (runner.ran_eagerly, "more than 3 tokens could exhaust" in problems) == (is_eager, not is_eager)


def test_a_step_whose_sampling_fails_ends_all_the_same(tmp_path):
    runner = runner_of(model := Model())
    model.logits_processor.forward = lambda hidden: 1 / 0
    with dumpd.record(tmp_path, model, eager=True):
        with pytest.raises(ZeroDivisionError):
            runner.step()
        del model.logits_processor.forward
        runner.step()
    assert dumpd.load(tmp_path).tensor("logits_processor.output", step=1).flatten().tolist() == [77, 3]
