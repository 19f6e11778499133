"""Weights are compared by their fingerprints: across dtypes, layouts, engines and quantizers."""

import copy

import pytest
import torch
from torch import nn

import dumpd
from dumpd.agent.runtime.quantized_inputs import may_quantize_inputs
from dumpd.analysis.replay.reference import hold_in
from dumpd.comparator.pairing.attributes import AttributeDifference, attribute_differences
from tests.support.captures import during, new_folder, recorded
from tests.support.models import llama, mlp, prompt
from tests.support.weights import Judged, codes_and_scale, held, holder, quantized, sides

DOWN, QUERY = "model.layers.1.mlp.down_proj", "model.layers.0.self_attn.q_proj"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def small_llama(dtype=FP32):
    return llama("transformers", dtype, layers=2)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def edited(tensor, edit):
    edit(copied := tensor.clone())
    return copied


def swap(tensor, first, second):
    tensor[[first, second]] = tensor[[second, first]]


def pair(tmp_path, baseline, *ranks, **options):
    return Judged(held(tmp_path, holder(w=baseline)), held(tmp_path, *(holder(w=each) for each in ranks)), **options)


@pytest.mark.parametrize(("left", "right"), [(FP32, FP32), (FP32, BF16), (FP16, FP32), (BF16, FP16)])
def test_the_same_model_agrees_in_any_dtype(tmp_path, left, right):
    judged = Judged(*(recorded(tmp_path, small_llama(each), prompt()) for each in (left, right)))
    assert judged.all_agree
    assert "model.rotary_emb.inv_freq" in judged.by_name
    decision = judged.by_name[f"{DOWN}.weight"]
    error = 0 if left == right else 0.0017 if BF16 in (left, right) else 0.0002
    assert (decision.module, decision.is_narrowed, decision.record) == (DOWN, False, None)
    assert (decision.error, decision.size) == pytest.approx((error, 0.02), rel=0.3)


@pytest.mark.parametrize(
    "weight",
    [
        random(64, 64) * 1e-7,
        torch.full((300, 500), 0.1003),
        1 + random(64, 2000) * 1e-3,
        random(64, 64) ** 7 / 1e4,
        torch.outer(torch.arange(512.0), 1e4 ** -torch.linspace(0, 1, 64)).cos(),
        random(1, 1, 96),
        random(8, 3, 3, 3),
        torch.tensor(0.7),
        torch.empty(0, 4),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_rounding_agrees_whatever_the_values(tmp_path, weight, dtype):
    assert pair(tmp_path, weight, weight.to(dtype)).all_agree


def test_what_an_optimizer_rounded_differently_agrees_and_a_step_more_does_not(tmp_path):
    def trained(order, steps=3):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 32))
        nn.init.zeros_(model[0].bias)  # The norm cancels its gradient, so it gathers nothing but rounding.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(random(64, 32)[order]), random(64, 32, seed=1)[order]).backward()
            optimizer.step()
        return recorded(tmp_path, model.eval(), random(8, 32))

    rows = torch.arange(64)
    judged = Judged(baseline := trained(rows), trained(rows.flip(0)))
    assert (judged.all_agree, judged.by_name["0.bias"].error > 0.1) == (True, True)
    assert Judged(baseline, trained(rows, steps=4)).by_name["3.bias"].outcome == "differs"


EDITS = {
    "It is the baseline's times 1.1.": lambda w: w.mul_(1.1),
    "It is the baseline's times -1.": lambda w: w.neg_(),
    "Its rows 16 to 31 are the baseline's times 1.01.": lambda w: w[16:32].mul_(1.01),
    "Its row 5 is zero": lambda w: w[5].zero_(),
    "Its column 7 is zero": lambda w: w[:, 7].zero_(),
    "Its rows 3, 90 are the baseline's, in another order.": lambda w: swap(w, 3, 90),
    "Its columns 0 to 1 are the baseline's, in another order.": lambda w: swap(w.T, 0, 1),
    "It is the baseline's, transposed.": lambda w: w.copy_(w.T.clone()),
    "NaN": lambda w: w[2, 2].fill_(torch.nan),
    "It differs from the baseline's by about": lambda w: w.copy_(random(96, 96, seed=1)),
}


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("words", EDITS)
def test_a_change_is_found_and_described(tmp_path, words, dtype):
    found = pair(tmp_path, weight := random(96, 96), edited(weight, EDITS[words]).to(dtype)).difference
    assert words in found.evidence
    assert (found.kind, found.ranks, found.record.status, found.record.name) == (
        "different_weights",
        [0],
        "failed",
        "w",
    )


def test_with_equal_dtypes_one_last_bit_is_found_across_shards(tmp_path):
    weight = edited(random(256, 2048).to(BF16), lambda w: w[200, 9].fill_(1))
    found = pair(tmp_path, weight, *edited(weight, lambda w: w[200, 9].add_(2**-7)).chunk(2)).difference
    assert ("The element at [200, 9]" in found.evidence, found.ranks) == (True, [1])


def test_a_scale_smaller_than_one_rounding_is_found_unless_the_dtypes_explain_it(tmp_path):
    weight = random(256, 256).to(BF16)
    assert "times 1.002" in pair(tmp_path, weight.float(), weight.float() * 1.002).difference.evidence
    assert pair(tmp_path, weight.float() * 1.001, weight).all_agree


@pytest.mark.parametrize("edit", [lambda w: swap(w, 1, 6), lambda w: w[3, 2].zero_(), lambda w: swap(w[3].T, 0, 1)])
def test_a_change_in_stacked_experts_is_found(tmp_path, edit):
    experts = random(8, 32, 48)
    assert pair(tmp_path, experts, *experts.to(BF16).chunk(4)).all_agree
    assert pair(tmp_path, experts, *edited(experts, edit).to(BF16).chunk(4)).difference


def fused(weight, sizes, ranks):
    return [torch.cat([part.chunk(ranks)[rank] for part in weight.split(sizes)]) for rank in range(ranks)]


LAYOUTS = {
    "replicated": lambda w: [w] * 4,
    "rows": lambda w: w.chunk(4),
    "columns": lambda w: w.chunk(4, 1),
    "uneven rows": lambda w: w.split([40, 40, 16, 0]),
    "gate and up": lambda w: fused(w, 48, 4),
    "queries, keys and values": lambda w: fused(w, [64, 16, 16], 4),
    "shared heads": lambda w: [w.chunk(2)[rank // 2] for rank in range(4)],
    "two copies of two shards": lambda w: w.chunk(2, 1) * 2,
    "tiles": lambda w: [tile for rows in w.chunk(2) for tile in rows.chunk(2, 1)],
    "padded": lambda w: nn.functional.pad(w, (0, 0, 0, 32)).chunk(4),
    "transposed": lambda w: w.T.chunk(4),
}


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_are_put_together_and_the_odd_rank_is_named(tmp_path, layout, dtype):
    weight = random(96, 40)
    shards = list(LAYOUTS[layout](weight.to(dtype)))
    assert pair(tmp_path, weight, *shards).all_agree
    halves = held(tmp_path, *(holder(w=each) for each in weight.chunk(2, 1)))
    assert Judged(halves, held(tmp_path, *(holder(w=each) for each in shards))).all_agree
    shards[1] = shards[1] * 1.05
    assert pair(tmp_path, weight, *shards).difference.ranks == [1]


@pytest.mark.parametrize("layout", ["rows", "columns", "gate and up"])
@pytest.mark.parametrize(("order", "ranks"), [((0, 3, 2, 1), [1, 3]), ((0, 2, 1, 3), [1, 2])])
def test_shards_on_the_wrong_ranks_are_told_as_such(tmp_path, layout, order, ranks):
    shards = LAYOUTS[layout](weight := random(96, 40))
    wrong = held(tmp_path, *(holder(w=shards[at].to(BF16)) for at in order))
    for baseline in ([weight], shards):
        found = Judged(held(tmp_path, *(holder(w=each) for each in baseline)), wrong).difference
        assert (found.kind, found.ranks) == ("permuted_shards", ranks)


def test_every_rank_with_the_first_shard_differs(tmp_path):
    weight = random(96, 40)
    assert pair(tmp_path, weight, *[weight[:48]] * 2).difference.ranks == [1]


def test_copies_must_be_equal_even_within_rounding(tmp_path):
    rounded = (weight := random(96, 96)).to(BF16)
    odd = edited(rounded, lambda w: w.view(torch.int16)[4, 4].add_(1))
    assert pair(tmp_path, weight, rounded, odd, rounded).difference.ranks == [1]
    assert pair(tmp_path, weight[0], weight[0], torch.zeros(96)).difference.ranks == [1]


def test_what_cannot_be_lined_up_is_undecided(tmp_path):
    table, whole = random(64, 8), held(tmp_path, holder(w=random(64, 8)))
    interleaved = fused(table, [8, 32, 4, 20], 2)
    for ranks in ([table[:40]], [table[:32], None], [table, None], interleaved):
        target = held(tmp_path, *(None if each is None else holder(w=each) for each in ranks))
        assert Judged(whole, target).named("undecided") == ["w"]
    assert sorted(Judged(whole, held(tmp_path, holder(v=table))).named("undecided")) == ["v", "w"]
    longer, shorter = holder(buffers={"cos": table}), holder(buffers={"cos": table[:32]})
    assert Judged(held(tmp_path, longer), held(tmp_path, shorter, shorter)).named("undecided") == ["cos"]
    masks = [
        holder(buffers={"mask": torch.full((8, 8), torch.finfo(t).min, dtype=t).triu(1)}) for t in (FP32, BF16, FP16)
    ]
    for mask in masks:
        assert Judged(held(tmp_path, masks[0]), held(tmp_path, mask)).named("undecided") == ["mask"]


def test_a_table_that_is_computed_in_the_models_dtype_raises_no_alarm(tmp_path):
    def captured(dtype, size=1):
        angles = torch.outer(torch.arange(512.0), (1e4 ** -torch.linspace(0, 1, 8)).to(dtype).float())
        model = holder(w=torch.ones(2, dtype=dtype))
        model.register_buffer("table", size * torch.cat([angles.sin(), angles.cos()], 1), persistent=False)
        return held(tmp_path, model)

    assert Judged(captured(FP32), captured(BF16)).named("undecided") == ["table"]
    assert Judged(captured(FP32), captured(BF16, 1.1)).difference.name == "table"


def test_experts_that_each_rank_numbers_from_zero_raise_no_alarm(tmp_path):
    experts = [nn.Linear(8, 8) for _ in range(4)]
    ranks = (holder(experts=nn.ModuleList(experts[at : at + 2])) for at in (0, 2))
    target = held(tmp_path, *ranks, parallel=lambda rank: {"ep": (rank, 2)})
    assert not Judged(held(tmp_path, holder(experts=nn.ModuleList(experts))), target).named("differs")


def test_a_bias_that_is_added_before_the_reduction_raises_no_alarm(tmp_path):
    weight, bias = random(8, 8), random(8)
    ranks = (holder(w=part, b=bias * (rank == 0)) for rank, part in enumerate(weight.chunk(2, 1)))
    assert Judged(held(tmp_path, holder(w=weight, b=bias)), held(tmp_path, *ranks)).named("undecided") == ["b"]


def test_renames_and_the_filter_apply(tmp_path):
    captures = held(tmp_path, holder(a=random(4), b=random(4))), held(tmp_path, holder(c=random(4) * 2, b=random(4)))
    renames = [{"match": "^c$", "replacement": "a"}]
    assert Judged(*captures, renames=renames).difference.name == "c"
    assert list(Judged(*captures, renames=renames, filter="b").by_name) == ["b"]


def test_a_side_without_fingerprints_gives_no_decisions(tmp_path):
    whole, damaged = held(tmp_path, mlp()), held(tmp_path, mlp())
    assert Judged(whole, held(tmp_path, mlp(), fingerprints=False)).weights.decisions == {}
    (file,) = damaged.path.rglob("fingerprints.msgpack")
    file.write_bytes(file.read_bytes()[::-1])
    weights = Judged(damaged, whole).weights
    assert (weights.decisions, "fails its checksum" in weights.notes[0]) == ({}, True)


@pytest.mark.parametrize("narrow", [lambda bias: bias.to(BF16), lambda bias: bias.to(BF16).float()])
def test_a_tensor_in_fewer_bits_is_told_with_its_error_against_its_spread(tmp_path, narrow):
    bias = 6.94 + 0.07 * random(32)
    models = (holder(w=random(8, 8).to(BF16), buffers={"bias": each}) for each in (bias, narrow(bias)))
    judged = Judged(*(held(tmp_path, model) for model in models))
    found = judged.by_name["bias"]
    assert (judged.all_agree, found.is_narrowed, judged.by_name["w"].is_narrowed) == (True, True, False)
    assert found.error < 0.002 < 0.1 < found.spread_error


def test_ones_are_not_taken_for_rounded(tmp_path):
    assert pair(tmp_path, torch.ones(8), torch.ones(8) * 1.001).difference


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("keeps_one_wide", [False, True])
def test_the_reference_of_a_replay_agrees(tmp_path, dtype, keeps_one_wide):
    served, precise = small_llama(dtype), small_llama()
    if keeps_one_wide:
        served.lm_head = copy.deepcopy(precise.lm_head)
    target = held(tmp_path, served)
    hold_in(precise, FP32, target.replicas[0].ranks[0].manifest)
    judged = Judged(held(tmp_path, precise), target)
    assert (judged.all_agree, any(each.is_narrowed for each in judged.by_name.values())) == (True, False)


def test_training_is_judged_only_at_its_first_step(tmp_path):
    def trained(model):
        optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
        with dumpd.record(folder := new_folder(tmp_path), model):
            for _ in range(3):
                model(torch.ones(4)).sum().backward()
                optimizer.step()
        return dumpd.load(folder)

    (other := mlp())[0].bias.data += 1
    baseline, target = trained(mlp()), trained(other)
    assert Judged(baseline, trained(mlp())).all_agree
    assert Judged(baseline, target).difference.name == "0.bias"
    later = Judged(baseline, target, start_step=1)
    assert (len(later.named("undecided")), "being trained" in later.weights.notes[0]) == (4, True)


def test_a_buffer_left_over_in_a_module_that_did_not_run_raises_no_alarm(tmp_path):
    def captured(value):
        return during(tmp_path, holder(idle=holder(buffers={"last": torch.full((4,), value)})), lambda model: model())

    assert Judged(captured(1.0), captured(2.0)).named("undecided") == ["idle.last"]


SCHEMES = [("fp8", "tensor"), ("fp8", "row"), ("int8", "tensor"), ("int8", "row"), ("int4", "row"), ("int4", 32)]


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize(("kind", "group"), SCHEMES)
def test_quantized_weights_agree_and_a_wrong_scale_differs(tmp_path, kind, group, stores):
    baseline, model = held(tmp_path, built := small_llama(BF16)), quantized(built, kind, group, stores=stores)
    judged = Judged(baseline, clean := held(tmp_path, model), quantized=not stores)
    assert (judged.all_agree, judged.weights.is_quantized, judged.weights.looks_rounded) == (True, True, False)
    assert judged.by_name[f"{DOWN}.weight"].error == pytest.approx(
        {"fp8": 0.027, "int8": 0.008, "int4": 0.11}[kind], 0.3
    )
    assert Judged(baseline, clean).weights.looks_rounded != stores
    for rows in [slice(None), *[slice(32, 64)] * (group != "tensor" or not stores)]:
        wrong = copy.deepcopy(model)
        scaled = getattr(wrong.get_submodule(DOWN), "weight_scale" if stores else "weight").data
        (scaled[rows] if scaled.ndim else scaled).mul_(1.1)
        found = Judged(baseline, held(tmp_path, wrong), quantized=True).difference
        assert (found.module, "times 1.1" in found.evidence) == (DOWN, True)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        (f"{QUERY}.weight", lambda w: w.zero_()),
        (f"{QUERY}.weight", lambda w: w.neg_()),
        (f"{QUERY}.weight", lambda w: w[7].zero_()),
        (f"{QUERY}.weight", lambda w: w.copy_(w.roll(16, 0))),
        (f"{QUERY}.weight", lambda w: w.add_(random(96, 96) * 0.002)),
        ("model.norm.weight", lambda w: w.mul_(1.01)),
        ("lm_head.weight", lambda w: w.add_(random(256, 96) * 0.0002)),
    ],
)
@pytest.mark.parametrize(("kind", "group"), [("fp8", "row"), ("int4", 32)])
def test_quantization_excuses_nothing_else(tmp_path, kind, group, name, edit):
    edit((model := quantized(built := small_llama(BF16), kind, group)).get_parameter(name).data)
    assert Judged(held(tmp_path, built), held(tmp_path, model), quantized=True).difference.name == name


def test_further_training_does_not_look_rounded_and_never_agrees(tmp_path):
    baseline = held(tmp_path, model := small_llama(BF16))
    for seed, weight in enumerate(each for each in model.model.layers.parameters() if each.ndim == 2):
        weight.data += 0.0005 * random(*weight.shape, seed=seed)
    assert not Judged(baseline, tuned := held(tmp_path, model)).weights.looks_rounded
    assert Judged(baseline, tuned, quantized=True).by_name[f"{DOWN}.weight"].outcome == "undecided"


class Wrapped(torch.Tensor):
    def __new__(cls, codes, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        tensor.codes, tensor.scale = codes, scale
        return tensor

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return cls(args[0].codes, args[0].scale)


def test_a_subclass_that_wraps_a_quantized_weight_is_read_as_its_codes_and_scale(tmp_path):
    codes, scale = codes_and_scale(
        weight := torch.randn(64, 64, generator=torch.Generator().manual_seed(0)), "int8", "row"
    )
    plain, right, wrong = (
        held(tmp_path, holder(weight=each)) for each in (weight, Wrapped(codes, scale), Wrapped(codes, scale * 1.2))
    )
    assert [Judged(plain, right).named("differs"), Judged(plain, wrong).named("differs")] == [[], ["weight"]]


def test_a_scale_is_applied_along_the_right_axis_of_codes_that_lie_transposed(tmp_path):
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 3, 64)[:, None]
    codes, scale = codes_and_scale(weight, "fp8", "row")
    for plain, stored in [
        (weight, holder(weight=Wrapped(codes.T.contiguous().T, scale))),
        (weight.T, holder(weight=codes.T, weight_scale=scale.T)),
        (weight.T, holder(weight=codes.T, weight_scale=scale)),
    ]:
        assert Judged(held(tmp_path, holder(weight=plain)), held(tmp_path, stored)).named("agrees") == ["weight"]


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("int4", 0.12)])
def test_codes_that_cannot_be_lined_up_have_the_error_of_the_bits_that_they_use(tmp_path, kind, error):
    codes, scale = codes_and_scale(weight := torch.randn(64, 64), kind, "row")
    stored = holder(weight=codes, weight_scale=scale, weight_zero_point=torch.ones_like(scale, dtype=torch.int8))
    judged = Judged(held(tmp_path, holder(weight=weight)), held(tmp_path, stored))
    assert [judged.by_name[name].error for name in ("weight", "weight_zero_point")] == [error, 0.01]


def test_a_subclass_may_quantize_its_inputs_at_any_depth_unless_it_says_otherwise():
    codes, scale = codes_and_scale(torch.ones(4, 4), "int8", "row")
    (weight_only := Wrapped(codes, scale)).act_quant_kwargs = None
    linear, found = nn.Linear(4, 4), []
    for weight in (linear.weight, weight_only, Wrapped(codes, scale), Wrapped(weight_only, scale), codes):
        linear._parameters["weight"] = weight
        found.append(may_quantize_inputs(linear))
    assert found == [False, False, True, True, False]
    linear.register_forward_pre_hook(lambda *_: None)
    assert may_quantize_inputs(linear)


def test_packed_weights_imply_quantization_and_have_a_nominal_error(tmp_path):
    baseline = held(tmp_path, model := small_llama(BF16))
    for linear in (each for each in model.model.layers.modules() if isinstance(each, nn.Linear)):
        linear.weight = nn.Parameter(torch.ones(linear.out_features, linear.in_features // 2, dtype=torch.uint8), False)
    judged = Judged(baseline, held(tmp_path, model))
    found = judged.by_name[f"{DOWN}.weight"]
    assert (judged.weights.is_quantized, judged.named("differs"), found.outcome, found.error) == (
        True,
        [],
        "undecided",
        0.12,
    )


def test_attributes_that_differ_are_found_and_sizes_of_shards_are_not(tmp_path):
    def built(width=8, epsilon=1e-5, **attributes):
        vars(model := holder(linear=nn.Linear(4, width), norm=nn.LayerNorm(4, epsilon))).update(attributes)
        return model

    baseline = held(tmp_path, built(window=None, own=1, scale=48**-0.5))
    target = held(tmp_path, *(built(4, each, window=(4, 0), scale=1 / 48**0.5) for each in (1e-5, 1e-6)))
    assert attribute_differences(*sides(baseline, target)) == {
        "": [AttributeDifference("window", None, [4, 0])],
        "norm": [AttributeDifference("eps", 1e-5, 1e-6)],
    }
