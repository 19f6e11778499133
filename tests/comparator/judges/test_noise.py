"""What correct runs may differ in."""

import pytest
import torch

from tests.support.captures import compared, during, recorded
from tests.support.models import Function, llama, prompt

torch.manual_seed(0)
HIDDEN = torch.randn(64, 32)


def chain(tmp_path, errors):
    """Modules whose inputs are not captured, and whose bfloat16 outputs are off by these fractions."""
    # Turned, and not scaled, since rounding does not lean.
    values = [(HIDDEN * (1 - off**2 / 2) + HIDDEN.roll(1, 1) * off).bfloat16() for off in errors]
    model = torch.nn.Sequential(*(Function(lambda x, value=value: value) for value in values))
    return recorded(tmp_path, model, HIDDEN, settings={"filter": "kind == 'output'"})


@pytest.mark.parametrize(
    ("errors", "cause"),
    [([0.02, 0.06, 0.15], None), ([0.0, 0.01, 0.15], "2"), ([0.03, 0.085, 0.22, 0.6], "3")],
    ids=["builds up", "jumps", "creeps past the ceiling"],
)
def test_noise_may_build_up_but_not_jump(tmp_path, errors, cause):
    report = compared(*(chain(tmp_path, each) for each in ([0] * len(errors), errors)))
    assert (report.cause and report.cause.module) == cause


def test_a_sum_that_cancels_keeps_the_errors_of_its_terms(tmp_path):
    def block(dtype):
        take_back = Function(lambda x: (HIDDEN - x.float()).to(dtype))
        return Function(lambda x: x + take_back(x), take_back=take_back)

    huge = HIDDEN.flip(0) * torch.tensor([300.0] + [1] * 63)[:, None]
    sides = (recorded(tmp_path, block(dtype), huge.to(dtype)) for dtype in (torch.float32, torch.float16))
    assert compared(*sides).verdict == "match"


def test_attention_whose_scores_swamp_16_bits_is_neither_a_match_nor_a_bug(tmp_path):
    def run(attention):
        model = llama("transformers", torch.bfloat16, attention)
        for projection in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj):
            projection.register_forward_hook(
                lambda module, args, out: (out * 8).masked_fill(torch.arange(out.shape[-1]) % 8 == 7, 80)
            )
        model.model.rotary_emb.inv_freq.zero_()
        return recorded(tmp_path, model, prompt(32))

    report = compared(run("sdpa"), run("eager"))
    assert (report.verdict, "Run both in float32" in report.gaps) == ("incomplete", True)


def padded(tmp_path, attention, zeroed=None):
    model, mask = llama("transformers", attention=attention), torch.ones(2, 12, dtype=torch.long)
    mask[1, :5] = 0
    if zeroed is not None:
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out[1, zeroed].zero_() is None or out)
    return recorded(tmp_path, model, prompt().repeat(2, 1) * mask, attention_mask=mask)


def test_left_padding_is_up_to_the_kernel_and_the_report_says_so(tmp_path):
    report = compared(padded(tmp_path, "sdpa"), padded(tmp_path, "eager"))
    assert report.verdict == "match"
    assert "Padding was not compared: 10 tokens over both runs" in report.notes[-1]


def test_the_first_real_token_after_padding_is_checked(tmp_path):
    cause = compared(padded(tmp_path, "sdpa"), padded(tmp_path, "eager", zeroed=5)).cause
    assert (cause.module, cause.sequences, cause.tokens) == ("model.layers.1.mlp", [1], [0])


def test_an_images_nearly_dead_channels_raise_no_alarm(tmp_path):
    image = torch.rand(1, 8, 16, 16) * torch.tensor([1, 1, *[1e-3] * 6]).view(8, 1, 1)
    sides = (recorded(tmp_path, Function(lambda each=each: each.bfloat16())) for each in (image, image + 2e-3))
    assert compared(*sides).verdict == "match"


IDS, MASK = torch.arange(16).reshape(2, 8), (torch.arange(8) >= torch.tensor([[0], [3]])).long()


def with_mask(tmp_path, result, mask=MASK):
    return recorded(tmp_path, Function(lambda input_ids, attention_mask: result), input_ids=IDS, attention_mask=mask)


@pytest.mark.parametrize(
    "arrange", [lambda x: x, lambda x: x.flatten(0, 1), lambda x: x.transpose(0, 1)], ids=["bth", "flat", "tbh"]
)
def test_padding_and_tokens_are_found_in_each_arrangement(tmp_path, arrange):
    clean = HIDDEN[:16].reshape(2, 8, 32)
    target = clean * MASK.unsqueeze(-1)
    assert compared(with_mask(tmp_path, arrange(clean)), with_mask(tmp_path, arrange(target))).verdict == "match"
    target[0, 5] = 0
    assert compared(with_mask(tmp_path, arrange(clean)), with_mask(tmp_path, arrange(target))).cause.tokens == [5]


def test_padding_excuses_no_head_and_no_token_of_an_inverted_mask(tmp_path):
    clean = HIDDEN.reshape(2, 8, 8, 16)
    wrong_head = clean.clone()
    wrong_head[1, 0] *= -9
    assert compared(with_mask(tmp_path, clean), with_mask(tmp_path, wrong_head)).verdict == "diverged"
    sides = (with_mask(tmp_path, each[:, :, 0], MASK.bool()) for each in (clean, wrong_head))
    assert compared(*sides).verdict == "diverged"


def test_a_common_offset_hides_nothing(tmp_path):
    logits = (HIDDEN * 3 - 70).bfloat16()
    baseline = recorded(tmp_path, Function(lambda: logits))
    assert compared(baseline, recorded(tmp_path, Function(lambda: logits.flip(1)))).verdict == "diverged"
    assert compared(baseline, recorded(tmp_path, Function(lambda: logits * 1.01))).verdict == "match"


def test_a_stray_16_bit_weight_or_output_loosens_nothing(tmp_path):
    def model(scale):
        side, main = Function(lambda x: x.bfloat16()), torch.nn.Linear(32, 32)
        torch.nn.init.eye_(main.weight).data.mul_(scale)
        main.bias.data.zero_()
        side.unused = torch.nn.Parameter(torch.ones(2).bfloat16())
        return Function(lambda x: (side(x), main(x))[1], side=side, main=main)

    assert compared(*(recorded(tmp_path, model(scale), HIDDEN) for scale in (1, 1.01))).cause.module == "main"


def test_a_cast_on_one_side_is_a_difference_in_set_up(tmp_path):
    report = compared(*(recorded(tmp_path, Function(cast), HIDDEN) for cast in (torch.clone, torch.Tensor.bfloat16)))
    assert report.setup_differences == ["output: float32 in the baseline, bfloat16 in the target"]


def with_a_wider_child(tmp_path, dtype, own_code):
    """The child has more rows than there are tokens, as with a learnt prefix."""
    child = Function(lambda x: turned(torch.cat([x, x.roll(3, 1)[:40]]), 0.008 * (dtype == torch.bfloat16)))
    other = Function(lambda x: x.flip(1))
    inner = Function(lambda x: own_code(wide := child(x), other(wide)), child=child, other=other)
    return recorded(tmp_path, Function(lambda x: inner(x) is None or x, inner=inner), HIDDEN.to(dtype))


def turned(rows, by):
    return rows + by * rows.roll(1, -1)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda a, b: a[40:], lambda a, b: turned(a[40:], 0.02)),
        (lambda a, b: a + b, lambda a, b: torch.cat([(a + b)[:-1], turned((a + b)[-1:], 0.04)])),
    ],
    ids=["a slice", "one row of a sum"],
)
def test_a_fault_within_the_limit_shows_in_rows_that_are_no_tokens(tmp_path, right, wrong):
    baseline = with_a_wider_child(tmp_path, torch.float32, right)
    assert compared(baseline, with_a_wider_child(tmp_path, torch.bfloat16, right)).verdict == "match"
    cause = compared(baseline, with_a_wider_child(tmp_path, torch.bfloat16, wrong)).cause
    assert (cause.module, "The baseline's" in cause.evidence) == ("inner", True)


def test_a_few_gates_without_indices_are_no_routers_weights(tmp_path):
    def run(dtype, factor):
        def gates(x):
            few, many = x[:, :4].sigmoid(), x[:, 4:20] / 16 + torch.arange(16).to(dtype)
            few[9] *= factor
            many[9, -2] = many[9, -1]
            return few, many

        child = Function(gates)
        return recorded(tmp_path, Function(lambda x: child(x) is None or x, child=child), HIDDEN.to(dtype))

    assert compared(run(torch.float32, 1), run(torch.bfloat16, 2)).cause.module == "child"


def test_a_child_that_never_runs_widens_no_limit(tmp_path):
    def run(dtype, by):
        norm = torch.nn.LayerNorm(32, dtype=dtype)
        norm.unused = torch.nn.Identity()
        norm.register_forward_hook(lambda _, args, out: torch.cat([out[:-1], turned(out[-1:], by)]))
        return recorded(tmp_path, torch.nn.Sequential(norm), HIDDEN.to(dtype))

    baseline = run(torch.float32, 0)
    assert compared(baseline, run(torch.bfloat16, 0)).verdict == "match"
    assert compared(baseline, run(torch.bfloat16, 0.03)).cause.module == "0"


def test_a_convolution_of_equal_inputs_is_held_to_a_linears_error(tmp_path):
    def run(by):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4)).bfloat16()
        model[0].register_forward_hook(lambda _, args, out: turned(out, by))
        return recorded(tmp_path, model, torch.randn(2, 3, 64, 64).bfloat16())

    assert [compared(run(0), run(by)).verdict for by in (0.004, 0.022)] == ["match", "diverged"]


def test_a_pooler_that_nothing_uses_may_read_each_steps_first_token(tmp_path):
    def run(chunks, head_row=-1):
        torch.manual_seed(0)
        table, pooler, head = torch.nn.Embedding(200, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 200)

        def forward(input_ids, position_ids):
            pooler((hidden := table(input_ids))[:, 0])
            return head(hidden[:, head_row])

        model = Function(forward, table=table, pooler=pooler, head=head)
        steps = [(3 * each[None] + 1, each[None]) for each in torch.arange(12).chunk(chunks)]
        return during(tmp_path, model, lambda it: [it(input_ids=ids, position_ids=at) for ids, at in steps])

    assert [compared(run(1), run(2, row)).verdict == "match" for row in (-1, 0)] == [True, False]


@pytest.mark.parametrize("peak", [-3001.0, 3001.0, -30007.0])
def test_a_massive_activation_that_cancels_leaves_its_error(tmp_path, peak):
    def run(dtype, wrong=()):
        noise = 0.002 * (dtype == torch.float16)
        given, taken = (turned(each * abs(peak) / 1000, noise) for each in (HIDDEN, HIDDEN.flip(1)))
        given[0, 7], taken[0, 7] = peak, -peak * (1 - noise / 2)
        take_back = Function(lambda x: taken.to(dtype))

        def forward(x):
            total = x + take_back(x)
            total[list(wrong)] *= 1.03
            return total

        return recorded(tmp_path, Function(forward, take_back=take_back), given.to(dtype))

    baseline = run(torch.float32)
    assert [compared(baseline, run(torch.float16, each)).verdict for each in ((), (9,))] == ["match", "diverged"]
