"""The steps of a long decode are compared in bulk, with the verdict and the cause that they give one by one."""

import pytest
import torch
from torch import nn

import dumpd
from dumpd.comparator.align.tokens import joining
from tests.support.captures import compared, during, new_folder
from tests.support.serving import causal, decoded, prompt, scaled

pytestmark = pytest.mark.models

IDS = torch.stack([prompt(40), prompt(40, seed=1)])
PATH = "model.layers.1.self_attn.o_proj"
PLAIN = {
    "one pass": lambda model: model(IDS),
    "decoded": decoded(IDS, 10),
    "alone": lambda it: [decoded(ids, 10)(it) for ids in IDS],
}


@pytest.fixture(scope="module")
def model():
    return causal("llama", dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    model = causal("llama", "sdpa", torch.bfloat16)
    return {name: during(tmp_path_factory.mktemp("baseline"), model, run) for name, run in PLAIN.items()}


@pytest.mark.parametrize("plain", PLAIN)
def test_each_name_has_one_record_for_all_decoded_tokens(tmp_path, model, plain):
    report = compared(*(during(tmp_path, model, run) for run in (PLAIN[plain], decoded(IDS, 10))))
    assert (report.verdict, report.scope.steps, report.scope.tokens_checked) == ("match", [0, 30], 1)
    for name in (f"{PATH}.output", "model.layers.1.self_attn.output.1"):
        found = [(it.location.step, it.location.last_step, it.status) for it in report.comparisons if it.name == name]
        assert found == [(0, None, "passed"), (1, 30, "passed")]


@pytest.mark.parametrize(
    ("plain", "steps"),
    [("one pass", range(1, 31)), ("one pass", range(17, 18)), ("decoded", range(4, 31)), ("alone", range(25, 31))],
    ids=str,
)
def test_the_cause_names_the_step_and_the_token(tmp_path, monkeypatch, model, baselines, plain, steps):
    with scaled(model, PATH, steps, factor=torch.tensor([1, 1.5], dtype=torch.bfloat16)[:, None, None]):
        target = during(tmp_path, model, decoded(IDS, 10))
    # The smaller bound cuts the decode into several rounds.
    for entries in (joining._MOST_ENTRIES, 2000):
        monkeypatch.setattr(joining, "_MOST_ENTRIES", entries)
        cause = compared(baselines[plain], target).cause
        assert (cause.module, cause.step, cause.sequences, cause.tokens) == (PATH, steps[0], [1], [9 + steps[0]])


@pytest.mark.parametrize(("factor", "later_steps"), [(1.04, ()), (2, range(25, 31))])
def test_a_small_fault_is_dated_and_the_earliest_step_comes_first(tmp_path, model, baselines, factor, later_steps):
    with scaled(model, "model.layers.0.mlp", later_steps), scaled(model, "lm_head", range(5, 31), factor):
        cause = compared(baselines["decoded"], during(tmp_path, model, decoded(IDS, 10))).cause
    assert (cause.module, cause.step, cause.kind) == ("lm_head", 5, "constant_scale")


def test_a_rollout_as_the_baseline_is_cut_into_bounded_rounds(tmp_path, monkeypatch, model, baselines):
    monkeypatch.setattr(joining, "_MOST_ENTRIES", 2000)
    report = compared(baselines["decoded"], during(tmp_path, model, PLAIN["one pass"]))
    steps = [each.location.baseline_steps for each in report.comparisons if each.name == f"{PATH}.output"]
    assert (report.verdict, [step for part in steps for step in part]) == ("match", list(range(31)))
    assert max(map(len, steps)) == 11


def _dumped(parent, wrong=None):
    """Two ranks decode 12 steps. They dump a sharded tensor, a growing one without tokens, and a plain value."""
    folder = new_folder(parent)
    for rank in range(2):
        with dumpd.record(folder, parallel={"tp": (rank, 2)}):
            for step in range(13):
                noise = torch.Generator().manual_seed(step)
                values = {"hidden": torch.randn(1, 64, generator=noise).chunk(2, 1)[rank], "count": step}
                values["table"] = torch.randn(step + 2, 32, generator=noise)
                if wrong and (rank, step) == (1, 7):
                    values[wrong] = values[wrong] * 2
                for name, value in {"input_ids": IDS[0, [step]], "positions": torch.tensor([step]), **values}.items():
                    dumpd.dump(name, value)
                dumpd.step()
    return dumpd.load(folder)


@pytest.mark.parametrize("name", ["hidden", "table", "count"])
def test_ranks_and_values_without_tokens_keep_their_step(tmp_path, name):
    baseline = _dumped(tmp_path)
    assert compared(baseline, _dumped(tmp_path)).verdict == "match"
    report = compared(baseline, _dumped(tmp_path, name))
    assert (report.cause.name, report.cause.step, report.cause.ranks) == (name, 7, [1])
    assert [each.location.last_step for each in report.comparisons if each.name == name] == [None, 12]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(256, 32), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, input_ids, hidden):
        return self.out(self.mix(hidden) + self.embed(input_ids))


def test_a_model_that_is_fed_its_own_result_is_blamed_before_its_input(tmp_path):
    def run(model):
        hidden = torch.ones(1, 1, 32)
        for token in IDS[0, :12]:
            hidden = model(token.reshape(1, 1), hidden)

    baseline = during(tmp_path, model := Recurrent().eval(), run)
    with scaled(model, "out", calls=[5]):
        cause = compared(baseline, during(tmp_path, model, run)).cause
    assert (cause.module, cause.step) == ("out", 5)
