"""`match` is earned, and the cause is the innermost module that made the first difference."""

import pytest
import torch

import dumpd
from tests.support.captures import compared, dumped, new_folder, recorded, sharded
from tests.support.models import Function, llama, prompt

ONES = torch.ones(4)


@pytest.mark.parametrize(
    ("make_target", "named"),
    [
        (lambda path: dumped(path, {"x": ONES}, {"x": ONES}, steps=2), "(y): only in the baseline"),
        (lambda path: dumped(path, *[{"x": ONES, "y": ONES}] * 2), "of step 1 (x, y): only in the baseline"),
        (lambda path: dumped(path, *[{"x": ONES, "y": ONES}] * 2, steps=2, skip=[1]), "rank 1 of 2 wrote nothing"),
        (lambda path: dumped(path, {"x": ONES, "y": ONES}, {"x": ONES}, steps=2), "on rank 1 only in the baseline"),
        (lambda path: dumped(path, *[{"x": ONES, "y": ONES.to("meta")}] * 2, steps=2), "dropped"),
    ],
    ids=["tensor", "step", "rank", "one rank's tensor", "drop"],
)
def test_what_one_side_lacks_is_named(tmp_path, make_target, named):
    baseline, target = dumped(tmp_path, *[{"x": ONES, "y": ONES}] * 2, steps=2), make_target(tmp_path)
    report = compared(baseline, target)
    assert report.verdict == compared(target, baseline).verdict == "incomplete"
    assert named in report.gaps


def test_the_same_shard_missing_on_both_sides(tmp_path):
    assert compared(*(sharded(tmp_path, torch.eye(3), skip=[2]) for _ in range(2))).verdict == "incomplete"


def test_a_damaged_tensor_is_a_record_and_the_rest_is_compared(tmp_path):
    baseline, target = (dumped(tmp_path, {"x": torch.ones(4096), "y": ONES}) for _ in range(2))
    (file,) = target.path.rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-5000] + bytes(4096) + file.read_bytes()[-904:])

    report = compared(baseline, dumpd.load(target.path))
    assert (report.verdict, report.errored, report.passed) == ("incomplete", 1, 1)
    assert str(file) in report.gaps


@pytest.mark.parametrize("options", [{"filter": "no such name"}, {"start_step": 5}])
def test_comparing_nothing_is_no_match(tmp_path, options):
    capture = recorded(tmp_path, llama(), prompt())
    assert "Nothing was compared" in compared(capture, capture, **options).gaps


def test_a_result_that_was_not_compared_earns_no_match(tmp_path):
    class Boxed:
        pass

    boxed = recorded(tmp_path, Function(lambda x: Boxed()), ONES)
    assert "(output): a Boxed, which dumpd cannot look into" in compared(boxed, boxed).gaps
    sides = (recorded(tmp_path, Function(function), ONES) for function in (torch.sin, lambda x: None))
    assert compared(*sides).verdict == "incomplete"


def test_a_range_of_steps_and_a_filter_leave_differences_out(tmp_path):
    baseline, target = dumped(tmp_path, {"x": ONES, "y": 1}, steps=2), dumped(tmp_path, {"x": ONES, "y": 2}, steps=3)
    report = compared(baseline, target, filter="^x", start_step=1, end_step=1)
    assert (report.verdict, report.total) == ("match", 1)


def test_a_hundred_tokens_against_one(tmp_path):
    sides = recorded(tmp_path, llama(), prompt(100)), recorded(tmp_path, llama(), prompt(1))
    report = compared(*sides)
    assert (report.verdict, report.tokens.baseline_compared, report.tokens.baseline_total) == ("incomplete", 1, 100)
    assert "99 of the baseline's 100 tokens, in step 0, are only in the baseline" in report.gaps
    assert compared(*sides, common_tokens=True).verdict == "match"


def test_different_prompts_blame_no_module_even_under_a_filter(tmp_path):
    other = prompt()
    other[0, 7] += 1
    settings = {"filter": "layer_id == 2"}
    cause = compared(*(recorded(tmp_path, llama(), ids, settings=settings) for ids in (prompt(), other))).cause
    assert (cause.module, cause.kind, cause.tokens) == ("", "different_inputs", [7])


def test_eager_against_sdpa_is_a_difference_in_set_up(tmp_path):
    baseline = recorded(tmp_path, llama("transformers"), prompt())
    report = compared(baseline, recorded(tmp_path, llama("transformers", attention="eager"), input_ids=prompt()))
    assert report.verdict == "match"
    assert report.setup_differences[0] == "attention: sdpa in the baseline, eager in the target"
    assert "None in the baseline, a tensor in the target" in report.setup_differences[1]


@pytest.mark.parametrize("text", ["", "layer_id == 1"])
def test_bfloat16_noise_is_allowed_under_autocast(tmp_path, text):
    baseline = recorded(tmp_path, llama(), prompt(), settings={"filter": text})
    with torch.autocast("cpu", torch.bfloat16):
        target = recorded(tmp_path, llama(), prompt(), settings={"filter": text})
    assert compared(baseline, target).verdict == "match"


def wrong_epsilon(model):
    model.model.layers[0].input_layernorm.variance_epsilon = 1e-5


def wrong_rope(model):
    def rotate_back(module, args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        return args, {**kwargs, "position_embeddings": (cos, -sin)}

    model.model.layers[2].self_attn.register_forward_pre_hook(rotate_back, with_kwargs=True)


def zeroed_token(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out.index_fill(1, torch.tensor(700), 0))


def wrong_weight(model):
    model.model.layers[3].self_attn.v_proj.weight.data[:16] *= 1.01


@pytest.fixture(scope="module")
def long_baseline(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("long"), llama("transformers"), prompt(1024))


@pytest.mark.parametrize(
    ("plant", "module", "name", "tokens"),
    [
        (wrong_epsilon, "model.layers.0.input_layernorm", "output", []),
        (wrong_rope, "model.layers.2.self_attn", "o_proj.input.0", None),
        (zeroed_token, "model.layers.1.mlp", "output", [700]),
        (wrong_weight, "model.layers.3.self_attn.v_proj", "weight", []),
    ],
)
def test_a_planted_bug_is_located(tmp_path, long_baseline, plant, module, name, tokens):
    broken = llama("transformers")
    plant(broken)
    cause = compared(long_baseline, recorded(tmp_path, broken, prompt(1024))).cause
    assert (cause.module, cause.name) == (module, f"{module}.{name}")
    assert tokens in (None, cause.tokens)


def test_a_cause_before_the_filter_is_not_pinned_on_what_was_captured(tmp_path):
    broken, settings = llama("transformers"), {"filter": "layer_id >= 2"}
    wrong_epsilon(broken)
    sides = (recorded(tmp_path, model, prompt(), settings=settings) for model in (llama("transformers"), broken))
    cause = compared(*sides).cause
    assert (cause.module, cause.name) == ("model", "model.layers.2.input.0")
    assert "the filter left out" in cause.evidence


def test_replicas_pair_by_the_tokens_that_they_saw(tmp_path, monkeypatch):
    def job(prompts):
        folder, model = new_folder(tmp_path), llama()
        for replica, tokens in prompts.items():
            monkeypatch.setenv("DUMPD_REPLICA", replica)
            with dumpd.record(folder, model):
                model(tokens)
        return dumpd.load(folder)

    baseline = job({"a": prompt(5) + 1, "b": prompt(7)})
    assert compared(baseline, job({"a": prompt(7), "pod/2": prompt(5) + 1})).verdict == "match"
    assert compared(baseline, job({"a": prompt(7)})).verdict == "incomplete"
