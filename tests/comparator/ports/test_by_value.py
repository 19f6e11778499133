"""Two implementations of one model, with no names given."""

import copy
import itertools

import numpy as np
import pytest
import torch
import yaml

import dumpd
from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from dumpd.core.errors import InvalidValueError
from tests.support.captures import compared, during, recorded
from tests.support.models import Function
from tests.support.processes import run_dumpd
from tests.support.rewritten_llama import Rewritten, on_ranks
from tests.support.vllm_shaped import HEAD, reference
from tests.support.zoo.ports import Adapted

TOKENS = (torch.arange(24) * 37 % 100).view(2, 12)


@pytest.fixture(scope="module")
def theirs():
    return reference()


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, theirs):
    return recorded(tmp_path_factory.mktemp("baseline"), theirs, TOKENS)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Four layers whose norms have weights of their own, and a capture of them."""
    model, generator = reference(num_hidden_layers=4), torch.Generator().manual_seed(0)
    for weight in (each for each in model.parameters() if each.ndim == 1):
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return model, recorded(tmp_path_factory.mktemp("deep"), model, TOKENS)


def port(theirs, bug=None, layers=(0, 1), dtype=torch.float32):
    model = Rewritten(theirs).to(dtype)
    for layer in layers if bug else ():
        bug(model.blocks[layer])
    return model


def changing(path, change):
    return lambda block: block.get_submodule(path).register_forward_hook(lambda module, given, made: change(made))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_correct_port_matches_in_both_directions_and_in_a_replay(tmp_path, theirs, baseline, dtype):
    capture = recorded(tmp_path, port(theirs, dtype=dtype), TOKENS)
    found = (
        compared(baseline, capture),
        compared(capture, baseline),
        list(replay(capture, copy.deepcopy(theirs), Options()))[-1],
    )
    assert [(each.verdict, each.problems) for each in found] == [("match", [])] * 3
    assert found[0].pairs.found == found[0].pairs.total
    assert "a padded vocabulary" in found[0].scope.left_out
    assert "blocks.{i}.ffn.w31.output is the baseline's model.layers.{i}.mlp.up_proj.output | " in " ".join(
        found[0].pairs.examples
    )


BUGS = {
    "a scale": (changing("mixer.wo", lambda x: x * 1.3), "mixer.wo"),
    "a scale of a fused tensor": (changing("ffn.w31", lambda x: x * 2), "ffn.w31"),
    "columns in another order": (changing("ffn.w2", lambda x: x.flip(-1)), "ffn.w2"),
    "heads in another order": (
        changing("mixer.wvqk", lambda x: torch.cat([x[..., :16].roll(8, -1), x[..., 16:]], -1)),
        "mixer.wvqk",
    ),
    "nothing like it": (changing("ffn.w2", torch.randn_like), "ffn.w2"),
    "nothing like a fused tensor": (changing("mixer.wvqk", torch.randn_like), "mixer.wvqk"),
    "a wrapper that changes its child's result": (changing("ffn", lambda x: x.roll(1, 0) / 4 + x), "ffn"),
    "NaN": (changing("ffn.w2", lambda x: x * torch.nan), "ffn.w2"),
    "a wrong rotation": (lambda block: block.mixer.rates.mul_(2), "mixer"),
    "a wrong softmax scale": (lambda block: setattr(block.mixer, "scale", 1.0), "mixer"),
}


@pytest.mark.parametrize("layers", [(1,), (0, 1)], ids=["one layer", "every layer"])
@pytest.mark.parametrize("bug", BUGS)
def test_no_rule_explains_a_bug_away(tmp_path, theirs, baseline, bug, layers):
    plant, module = BUGS[bug]
    cause = compared(baseline, recorded(tmp_path, port(theirs, plant, layers, torch.bfloat16), TOKENS)).cause
    assert cause.module == f"blocks.{layers[0]}.{module}"


@pytest.mark.parametrize(("layers", "module"), [((1,), "blocks.1.mid"), ((0, 1), "blocks.0")])
def test_a_value_that_is_passed_on_in_place_of_a_sum_is_no_pair(tmp_path, theirs, baseline, layers, module):
    def drop_the_residual(block):
        block.mid.register_forward_hook(lambda module, given, made: (made[0], given[0]))

    assert (
        compared(baseline, recorded(tmp_path, port(theirs, drop_the_residual, layers), TOKENS)).cause.module == module
    )


def test_the_cause_has_both_names_in_a_comparison_and_in_a_replay(tmp_path, theirs, baseline):
    capture = recorded(tmp_path, port(theirs, changing("ffn.w2", lambda x: x * 1.01), [1]), TOKENS)
    for cause in (compared(baseline, capture).cause, list(replay(capture, copy.deepcopy(theirs), Options()))[-1].cause):
        assert (cause.module, cause.name) == ("blocks.1.ffn.w2", "blocks.1.ffn.w2.output")
        assert cause.baseline_name == "model.layers.1.mlp.down_proj.output"


@pytest.mark.parametrize("change", [lambda x: x * 2, lambda x: x.flip(-1), torch.randn_like])
def test_the_results_pair_whatever_they_hold(tmp_path, theirs, baseline, change):
    model = port(theirs)
    model.out.register_forward_hook(lambda module, given, made: change(made))
    assert compared(baseline, recorded(tmp_path, model, TOKENS)).cause.module == "out"


def test_logits_for_a_part_of_the_vocabulary_are_no_match(tmp_path, theirs, baseline):
    model = port(theirs)
    model.out.register_forward_hook(lambda module, given, made: made[..., :90])
    report = compared(baseline, recorded(tmp_path, model, TOKENS))
    assert (report.verdict, "output.logits" in report.gaps) == ("incomplete", True)


def test_a_head_whose_padding_holds_anything_is_still_checked_with_its_weight(tmp_path, theirs, baseline):
    model = port(theirs, dtype=torch.bfloat16)
    noise = torch.randn(model.out.weight.shape, generator=torch.Generator().manual_seed(0))
    model.out.weight.data += 0.003 * noise
    sliced = Function(lambda ids: model(ids)[..., :100], net=model)
    assert compared(baseline, recorded(tmp_path, sliced, TOKENS)).cause.module == "net.out"


def test_a_scale_is_a_convention_if_the_next_value_agrees(tmp_path, theirs, baseline):
    def fold_the_softmax_scale(block):
        block.mixer.wvqk.weight.data[16:48] *= block.mixer.scale
        block.mixer.scale = 1.0

    report = compared(baseline, recorded(tmp_path, port(theirs, fold_the_softmax_scale), TOKENS))
    assert (report.verdict, report.of("blocks.1.mixer.wvqk.output").status) == ("match", "passed")


def nested(theirs):
    """The same model under other names."""
    return torch.nn.Sequential(copy.deepcopy(theirs))


def test_a_scale_that_a_norm_cancels_is_a_convention_only_if_every_layer_has_it(tmp_path):
    theirs = reference("Olmo2", rms_norm_eps=1e-12, eos_token_id=None)
    baseline = recorded(tmp_path, theirs, TOKENS)

    def doubled(*paths):
        model = nested(theirs)
        for path in paths:
            changing(path, lambda x: x * 2)(model[0].model.layers)
        return compared(baseline, recorded(tmp_path, model, TOKENS))

    everywhere = doubled("0.mlp.down_proj", "1.mlp.down_proj")
    assert (everywhere.verdict, everywhere.pairs.examples[0].endswith("times 2.")) == ("match", True)
    assert doubled("1.mlp.down_proj").cause.module == "0.model.layers.1.mlp.down_proj"


def test_a_scale_of_the_last_layer_alone_is_no_convention_of_the_final_norm(tmp_path, theirs, baseline):
    model = nested(theirs)
    changing("1", lambda x: x * 2)(model[0].model.layers)
    assert compared(baseline, recorded(tmp_path, model, TOKENS)).cause.module == "0.model.layers.1"


def test_a_fault_that_its_caller_returns_with_other_axes_is_its_own(tmp_path):
    theirs = reference(attn_implementation="eager")
    model = nested(theirs)
    for attention in (each.self_attn for each in model[0].model.layers):
        linear = attention.wo = attention._modules.pop("o_proj")
        attention.o_proj = lambda x, linear=linear: linear(x.transpose(0, 1)).transpose(0, 1).contiguous()
        linear.register_forward_hook(lambda module, given, made: made + 0.1 * made.roll(1, -1))
    cause = compared(recorded(tmp_path, theirs, TOKENS), recorded(tmp_path, model, TOKENS)).cause
    assert cause.module == "0.model.layers.0.self_attn.wo"


def test_code_that_joins_a_split_result_may_change_no_token(tmp_path, theirs):
    def in_one_token(x):
        return x + 0.03 * x.roll(1, -1) * (torch.arange(x.shape[1]) == 5)[:, None]

    model = nested(whole := copy.deepcopy(theirs).bfloat16())
    for mlp in (each.mlp for each in model[0].model.layers):
        halves = [copy.deepcopy(mlp.down_proj) for _ in range(2)]
        for half, weight in zip(halves, mlp._modules.pop("down_proj").weight.chunk(2), strict=True):
            half.weight.data = weight.data
        mlp.halves = torch.nn.ModuleList(halves)
        mlp.down_proj = lambda x, halves=halves: torch.cat([half(x) for half in halves], -1)
    baseline = recorded(tmp_path, whole, TOKENS)
    assert compared(baseline, recorded(tmp_path, model, TOKENS)).verdict == "match"
    changing("1.mlp", in_one_token)(model[0].model.layers)
    assert compared(baseline, recorded(tmp_path, model, TOKENS)).cause.module == "0.model.layers.1.mlp"


def test_a_right_head_is_not_blamed_for_what_the_root_leaves_out(tmp_path):
    theirs = reference("Granite", logits_scaling=3.0, attention_multiplier=0.3)
    assert compared(recorded(tmp_path, theirs, TOKENS), recorded(tmp_path, port(theirs), TOKENS)).cause.module == ""


def test_a_step_that_is_left_out_is_named(tmp_path):
    theirs = reference("Granite", embedding_multiplier=4.0, rms_norm_eps=1e-12)
    model = nested(theirs)
    model[0].model.embedding_multiplier = 1.0
    cause = compared(recorded(tmp_path, theirs, TOKENS), recorded(tmp_path, model, TOKENS)).cause
    assert "model.layers.0.input.0" in f"{cause.baseline_name} {cause.evidence}"


def test_a_layer_that_runs_twice_is_not_said_to_have_wrong_weights(tmp_path, deep):
    model = port(deep[0])
    model.blocks[1] = model.blocks[0]
    cause = compared(deep[1], recorded(tmp_path, model, TOKENS)).cause
    assert (cause.name, cause.baseline_name) == ("blocks.0.pre.output.0", "model.layers.1.input_layernorm.output")
    assert (cause.kind, "repeats a layer" in cause.evidence) == ("different_layers", True)


@pytest.mark.parametrize(
    ("left_out", "module", "counterpart"),
    [(0, "blocks.0.pre", "layers.0"), (2, "blocks.2.pre", "layers.2"), (3, "last", "layers.3")],
)
def test_a_layer_that_is_left_out_is_named(tmp_path, deep, left_out, module, counterpart):
    model = port(deep[0], dtype=torch.bfloat16)
    del model.blocks[left_out]
    report = compared(deep[1], recorded(tmp_path, model, TOKENS))
    assert (report.cause.module, report.cause.kind, report.other_causes) == (module, "different_layers", [])
    assert report.cause.evidence.endswith(f"model.{counterpart}.input_layernorm. The target leaves out that layer.")


def test_under_the_same_names_a_missing_layer_is_told_from_another_layers_weights(tmp_path, deep):
    short, misloaded = copy.deepcopy(deep[0]), copy.deepcopy(deep[0])
    del short.model.layers[1]
    misloaded.model.layers[1].load_state_dict(misloaded.model.layers[2].state_dict())
    causes = [compared(deep[1], recorded(tmp_path, each, TOKENS)).cause for each in (short, misloaded)]
    assert [each.kind for each in causes] == ["different_layers", "different_weights"]
    assert all("has the weights of the baseline's model.layers.2.input_layernorm" in it.evidence for it in causes)


def test_a_layer_that_is_loaded_and_never_called_is_left_out(tmp_path, deep):
    model = port(deep[0])
    called = [model.blocks[at] for at in (0, 2, 3)]
    model.blocks.__class__ = type("Skipping", (torch.nn.ModuleList,), {"__iter__": lambda _: iter(called)})
    cause = compared(deep[1], recorded(tmp_path, model, TOKENS)).cause
    assert (cause.module, cause.kind) == ("blocks.2.pre", "different_layers")
    assert cause.evidence.endswith("model.layers.1.input_layernorm. The target leaves out that layer.")


@pytest.mark.parametrize("order", [(0, 2, 1), (0, 2, 2)], ids=["swapped", "loaded twice"])
@pytest.mark.parametrize("build", [copy.deepcopy, port], ids=["same names", "port"])
def test_a_misloaded_layer_is_not_said_to_be_the_one_that_is_left_out(tmp_path, deep, build, order):
    misloaded = copy.deepcopy(deep[0])
    for layer, source in zip(misloaded.model.layers, order, strict=False):
        layer.load_state_dict(deep[0].model.layers[source].state_dict())
    model = build(misloaded)
    del (model.blocks if build is port else model.model.layers)[3]
    cause = compared(deep[1], recorded(tmp_path, model, TOKENS)).cause
    assert (cause.kind, ".1." in cause.module, "leaves out" in cause.evidence) == ("different_weights", True, False)


def test_a_cap_that_is_smaller_than_the_noise_is_found_on_either_side(tmp_path, deep):
    model = port(deep[0], dtype=torch.bfloat16)
    capture = recorded(tmp_path, Function(lambda ids: 10 * torch.tanh(model(ids)[..., :100] / 10), net=model), TOKENS)
    replayed = list(replay(capture, copy.deepcopy(deep[0]), Options()))[-1]
    assert compared(deep[1], capture).cause.module == ""
    for report in (compared(capture, deep[1]), replayed):
        assert (report.cause.module, "look for a cap" in report.cause.evidence) == ("", True)


def test_where_every_name_pairs_a_permutation_differs_until_pairs_are_asked_for(tmp_path, theirs, baseline):
    def with_heads_in_another_order(*names):
        model = copy.deepcopy(theirs).bfloat16()
        for layer, name in itertools.product(model.model.layers, names):
            weight, axis = layer.self_attn.get_submodule(f"{name}_proj").weight, int(name == "o")
            weight.data = weight.data.roll(weight.shape[axis] // 2, axis)
        return recorded(tmp_path, model, TOKENS)

    right, one_rule = with_heads_in_another_order(*"qkvo"), [{"baseline": "output.logits", "target": "output.logits"}]
    cause = compared(baseline, right).cause
    assert (cause.name, cause.kind) == ("model.layers.0.self_attn.q_proj.weight", "different_weights")
    assert compared(baseline, right, pairs=one_rule).verdict == "match"
    assert compared(baseline, with_heads_in_another_order(*"qkv"), pairs=one_rule).verdict == "diverged"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_rotary_order_is_no_convention_where_attention_is_nearly_even(tmp_path, theirs, dtype):
    model = copy.deepcopy(theirs).to(dtype)
    weights = [each for name, each in model.named_parameters() if "q_proj" in name or "k_proj" in name]
    for weight in weights:
        weight.data *= 0.25
    baseline = recorded(tmp_path, model, TOKENS)
    for weight in weights:
        weight.data = weight.data.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2)
    assert compared(baseline, recorded(tmp_path, model, TOKENS)).cause.name == "model.layers.0.self_attn.q_proj.weight"


def test_another_branch_does_not_show_that_a_permutation_is_a_convention(tmp_path):
    torch.manual_seed(0)
    table, first, second = torch.nn.Embedding(100, 32), torch.nn.Linear(32, 16, bias=False), torch.nn.Linear(32, 32)
    model = Function(lambda ids: (first(table(ids)), second(table(ids))), table=table, first=first, second=second)
    heads = {"filter": "search('^(first|second)', name)"}
    baseline = recorded(tmp_path, model, TOKENS, settings=heads)
    first.weight.data = first.weight.data.roll(3, 0)
    assert compared(baseline, recorded(tmp_path, model, TOKENS, settings=heads)).cause.module == "first"


def test_a_convention_that_no_captured_value_follows_from_is_a_gap(tmp_path, theirs):
    def projections(model):
        return recorded(
            tmp_path, model, TOKENS, settings={"filter": "layer_id == 0 and search('[qkv]_proj|wvqk', name)"}
        )

    assert compared(projections(theirs), projections(port(theirs))).verdict == "incomplete"
    assert compared(projections(port(theirs)), projections(theirs)).verdict == "incomplete"


def test_a_fused_weight_that_is_slightly_off_is_the_cause(tmp_path, theirs, baseline):
    model = port(theirs, lambda block: block.mixer.wvqk.weight.data[20:30].mul_(1.02), [1], torch.bfloat16)
    cause = compared(baseline, recorded(tmp_path, model, TOKENS)).cause
    assert (cause.name, cause.kind) == ("blocks.1.mixer.wvqk.weight", "different_weights")
    assert cause.baseline_name.startswith("model.layers.1.self_attn.")


def test_only_the_layers_pair_as_a_state_and_a_residual_against_their_sum(tmp_path, theirs):
    def run(model):
        return recorded(tmp_path, model, TOKENS, settings={"filter": "module_class in ('Block', 'LlamaDecoderLayer')"})

    wrong = port(theirs, changing("ffn.w2", lambda x: x * 1.01), [1])
    assert [
        compared(*sides).verdict for sides in ((run(theirs), run(port(theirs))), (run(port(theirs)), run(theirs)))
    ] == ["match"] * 2
    assert compared(run(theirs), run(wrong)).cause.module == "blocks.1"


@pytest.mark.parametrize("rows", [1, 2])
def test_ids_may_have_their_tokens_first(tmp_path, theirs, rows):
    model = port(theirs)
    wrapper = Function(lambda ids: model(ids.T), net=model)
    report = compared(recorded(tmp_path, theirs, TOKENS[:rows]), recorded(tmp_path, wrapper, TOKENS[:rows].T))
    assert (report.verdict, report.problems) == ("match", [])


def test_a_decoded_run_pairs_with_one_pass(tmp_path, theirs):
    tokens = theirs.generate(TOKENS[:1, :5], max_new_tokens=12, do_sample=False)
    decoded = during(tmp_path, theirs, lambda _: theirs.generate(TOKENS[:1, :5], max_new_tokens=12, do_sample=False))
    whole = recorded(tmp_path, port(theirs), tokens[:, :-1])
    for report in (compared(decoded, whole), compared(whole, decoded)):
        assert (report.verdict, report.problems) == ("match", [])


def test_under_tensor_parallelism(tmp_path, theirs, baseline):
    def wrong_on_one_rank(model, rank):
        changing("mixer.wvqk", lambda x: x * (1 + rank / 50))(model.blocks[1])

    def unreduced(model, rank):
        model.blocks[1].ffn.world = copy.copy(model.world)
        model.blocks[1].ffn.world.size = 1

    clean = on_ranks(tmp_path, theirs, TOKENS, 2)
    found = (
        compared(baseline, clean),
        compared(clean, baseline),
        list(replay(clean, copy.deepcopy(theirs), Options()))[-1],
    )
    assert [(each.verdict, each.problems) for each in found] == [("match", [])] * 3
    assert found[0].pairs.found == found[0].pairs.total
    cause = compared(baseline, on_ranks(tmp_path, theirs, TOKENS, 2, wrong_on_one_rank)).cause
    assert (cause.module, cause.ranks) == ("blocks.1.mixer.wvqk", [1])
    cause = compared(baseline, on_ranks(tmp_path, theirs, TOKENS, 2, unreduced)).cause
    assert (cause.module.startswith("blocks.1.ffn"), cause.kind) == (True, "missing_reduction")


def test_an_adapter_pairs_with_its_merged_weights(tmp_path, theirs, baseline):
    model = torch.nn.Sequential(copy.deepcopy(theirs))
    for layer in model[0].model.layers:
        layer.self_attn.q_proj = Adapted(layer.self_attn.q_proj, torch.Generator().manual_seed(0))
    capture = recorded(tmp_path, model, TOKENS)
    assert [compared(baseline, capture).verdict, compared(capture, baseline).verdict] == ["match"] * 2
    model[0].model.layers[1].self_attn.q_proj.up.weight.data *= 2
    assert compared(baseline, recorded(tmp_path, model, TOKENS)).cause.module.startswith(
        "0.model.layers.1.self_attn.q_proj"
    )


def test_too_few_tokens_are_said_to_be_and_still_hide_no_bug(tmp_path, theirs):
    baseline = recorded(tmp_path, theirs, TOKENS[:1, :3])
    assert "at least 16" in " ".join(compared(baseline, recorded(tmp_path, port(theirs), TOKENS[:1, :3])).notes)
    wrong = port(theirs, changing("ffn.w31", lambda x: x * 1.1), [1])
    assert compared(baseline, recorded(tmp_path, wrong, TOKENS[:1, :3])).cause.module == "blocks.1.ffn.w31"


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 2), (torch.float32, 1)])
def test_a_prompt_too_short_to_show_a_wrong_rotation_is_no_match(tmp_path, theirs, dtype, count):
    wrong = port(theirs, lambda block: block.mixer.rates.mul_(0.9), dtype=dtype)
    report = compared(*(recorded(tmp_path, each, TOKENS[:, :count]) for each in (theirs, wrong)))
    assert (report.verdict, "at least 16 tokens" in report.problems[0]) == ("incomplete", True)


def test_written_pairs_can_be_used_and_corrected(tmp_path, theirs, baseline):
    capture, file = recorded(tmp_path, port(theirs), TOKENS), tmp_path / "pairs.yaml"
    assert run_dumpd("compare", baseline.path, capture.path, "--write-pairs", file).returncode == 0
    short = [recorded(tmp_path, each, TOKENS[:1, :2]) for each in (theirs, port(theirs))]
    summary = dumpd.compare(*short, pairs=file)
    assert (summary.verdict, summary.pairs.found) == ("match", summary.pairs.total)

    rules = yaml.safe_load(file.read_text())["pairs"]
    fused = next(each for each in rules if each["target"] == "blocks.{i}.ffn.w31.output")
    fused["baseline"].reverse()
    assert compared(baseline, capture, pairs=rules).cause.module == "blocks.0.ffn.w31"
    fused["baseline"] = None
    assert compared(baseline, capture, pairs=rules).verdict == "match"
    fused["baseline"] = "model.layers.{i}.mlp.up.output"
    with pytest.raises(InvalidValueError, match=r"model\.layers\.0\.mlp\.up\.output.*no such tensor"):
        compared(baseline, capture, pairs=rules)


def saved(folder, model, kind, keep=lambda path: True):
    """Each module's first result, without the batch's axis. Names tell nothing, and only an archive has an order."""
    arrays = {}

    def save(path, made):
        made = made[0] if isinstance(made, tuple) else made
        arrays[f"t{len(arrays) * 37 % 101:03}"] = made[:, 0].numpy()
        names[path] = list(arrays)[-1]

    names = {}
    for path, module in list(model.named_modules())[1:]:
        if keep(path):
            module.register_forward_hook(lambda module, given, made, path=path: save(path, made))
    with torch.no_grad():
        model(TOKENS[:1])
    folder.mkdir()
    if kind == "npz":
        np.savez(folder / "port.npz", **arrays)
    for name, array in arrays.items() if kind == "npy" else ():
        np.save(folder / f"{name}.npy", array)
    return dumpd.load(folder), names


@pytest.mark.parametrize("kind", ["npz", "npy"])
def test_saved_arrays_pair_and_the_cause_names_the_array(tmp_path, theirs, kind):
    baseline = recorded(tmp_path, theirs, TOKENS[:1])
    arrays, _ = saved(tmp_path / "clean", port(theirs), kind)
    assert [compared(baseline, arrays).problems, compared(arrays, baseline).problems] == [[], []]
    assert compared(baseline, arrays).verdict == "match"
    for at, (path, change) in enumerate((("ffn.w31", lambda x: x * 1.01), ("mixer.wo", lambda x: x.flip(-1)))):
        arrays, names = saved(tmp_path / f"wrong{at}", port(theirs, changing(path, change)), kind)
        assert compared(baseline, arrays).cause.name == names[f"blocks.0.{path}"]
    early, _ = saved(tmp_path / "early", port(theirs), kind, lambda path: path.startswith("blocks.0"))
    assert compared(baseline, early).verdict == "incomplete"


def test_pairs_that_were_written_after_a_fault_hold_for_the_mended_port(tmp_path):
    def arrays(name, model):
        capture, names = recorded(tmp_path, model, TOKENS[:1]), [f"model.layers.{at}.output" for at in range(3)]
        layers = {f"layers.{at}": capture.tensor(each).numpy() for at, each in enumerate(names)}
        np.savez(tmp_path / name, **layers, logits=capture.tensor("output.logits").numpy())
        return tmp_path / name

    model, file = reference(num_hidden_layers=3), tmp_path / "pairs.yaml"
    # The last norm then changes little, and after a fault its output is about as near to the last layer's array.
    last = recorded(tmp_path, model, TOKENS[:1]).tensor("model.layers.2.output")
    model.model.norm.weight.data.fill_(1.05 * last.square().mean().sqrt())
    baseline, mended = recorded(tmp_path, model, TOKENS[:1]), arrays("mended.npz", model)
    model.model.layers[1].register_forward_hook(lambda *call: call[2] + 0.1 * call[2].flip(-1))
    assert run_dumpd("compare", baseline.path, arrays("wrong.npz", model), "--write-pairs", file).returncode == 1
    assert dumpd.compare(baseline, mended, pairs=file).verdict == "match"


def test_an_array_after_the_one_that_equals_the_result_is_not_covered_by_it(tmp_path, theirs, baseline):
    logits = baseline.tensor("output.logits").numpy()
    np.savez(tmp_path / "capped.npz", raw=logits, logits=np.tanh(logits))
    assert dumpd.compare(baseline, tmp_path / "capped.npz").verdict == "incomplete"
    np.savez(tmp_path / "named.npz", **{"raw": logits, "output.logits": np.tanh(logits)})
    assert dumpd.compare(baseline, tmp_path / "named.npz").cause.name == "output.logits"


def test_arrays_pair_with_arrays_and_the_last_is_the_result(tmp_path):
    given, query, key, result, other = np.random.default_rng(0).normal(size=(5, 20, 64))
    np.savez(tmp_path / "baseline.npz", x=given, q=query, k=key, y=result)

    def cause(last):
        np.savez(tmp_path / "target.npz", given=given, fused=np.hstack([key, query]), made=last)
        summary = dumpd.compare(tmp_path / "baseline.npz", tmp_path / "target.npz")
        return summary.cause.name if summary.cause else summary.verdict

    interleaved = result.reshape(20, -1, 2, 8).swapaxes(2, 3).reshape(20, 64)
    assert [cause(each) for each in (result, result * 2, interleaved, other)] == ["match", "made", "made", "made"]
