"""An excuse goes no further than its evidence: ties, gathered rows, padding, quantization and unknown inputs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.captures import compared, dumped, during, recorded
from tests.support.models import Function
from tests.support.weights import codes_and_scale

BF16 = torch.bfloat16
IDS = torch.randint(0, 200, (2, 40), generator=torch.Generator().manual_seed(1))
LAYERS_ONLY = {"filter": "search('^layers.[0-9]+.output', name)"}


class Mixture(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.gate = nn.Linear(64, count, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.SiLU()) for _ in range(count))

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, picks = (3 * self.gate(rows).float()).softmax(-1).topk(2)
        mixed = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            tokens, slots = torch.where(picks == number)
            if len(tokens):
                mixed.index_add_(0, tokens, expert(rows[tokens]) * weights[tokens, slots, None].to(x.dtype))
        return mixed.view_as(x)


class Layer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.norm1, self.qkv, self.norm2 = nn.LayerNorm(64), nn.Linear(64, 192), nn.LayerNorm(64)
        self.mlp = Mixture(experts) if experts else nn.Linear(64, 64)
        self._ahead = 0

    def forward(self, x):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(self._ahead)
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm1(x)).chunk(3, -1), mask)
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self, dtype=torch.float32, finish=lambda logits: logits, depth=1, experts=0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.head = nn.Embedding(200, 64), nn.Linear(64, 200)
        self.layers, self._finish = nn.ModuleList(Layer(experts) for _ in range(depth)), finish
        self.table.weight.data *= 0.3
        self.to(dtype).eval()

    def forward(self, input_ids):
        x = self.table(input_ids)
        for layer in self.layers:
            x = layer(x)
        return self._finish(self.head(x))


def with_finishes(tmp_path, good, bad, ids=IDS):
    return compared(recorded(tmp_path, Model(finish=good), ids), recorded(tmp_path, Model(BF16, bad), ids))


def greedy(logits):
    return logits.argmax(-1)


@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_the_least_likely_token_is_no_tie_however_few_the_tokens(tmp_path, tokens):
    def worst_last(logits):
        return torch.cat([greedy(logits[:, :-1]), logits[:, -1:].argmin(-1)], 1)

    assert with_finishes(tmp_path, greedy, greedy, IDS[:1, :tokens]).verdict == "match"
    assert with_finishes(tmp_path, greedy, worst_last, IDS[:1, :tokens]).verdict == "diverged"


def test_a_result_is_a_tie_only_where_scores_show_it(tmp_path):
    def ranked(logits):
        return logits.topk(5).indices

    def overwritten(logits):
        return logits.argmin(-1).index_fill(1, torch.tensor([3]), 7)

    assert with_finishes(tmp_path, ranked, ranked).verdict == "match"
    assert with_finishes(tmp_path, ranked, lambda logits: ranked(logits).flip(-1)).verdict == "incomplete"
    assert with_finishes(tmp_path, lambda logits: logits.argmin(-1), overwritten).verdict == "incomplete"


def test_a_few_small_values_are_not_small_by_chance(tmp_path):
    def small(factor):
        return lambda logits: logits[:, -1, :4] * 0.01 * factor

    assert [with_finishes(tmp_path, small(1), small(each)).verdict for each in (1, 1.3)] == ["match", "diverged"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("settings", [{}, {"filter": "kind == 'output'"}])
def test_a_router_is_not_forgotten_behind_many_experts(tmp_path, seed, settings):
    models = (Model(dtype, experts=32, seed=seed) for dtype in (torch.float32, BF16))
    assert compared(*(recorded(tmp_path, each, IDS, settings=settings) for each in models)).verdict == "match"


def test_an_input_is_not_given_the_rounding_of_a_whole_model(tmp_path):
    def run(*images):
        torch.manual_seed(0)
        linear = nn.Linear(64, 64).to(BF16)
        model = Function(lambda x: linear(x.to(BF16)), linear=linear).eval()
        return during(tmp_path, model, lambda _: [model(each) for each in images])

    image, noise = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(2))
    assert compared(run(image), run(image + 0.005 * noise)).verdict == "match"
    assert compared(run(image), run(image + 0.1 * noise)).cause.kind == "different_inputs"
    assert "drifted" in compared(run(image, -image), run(image, 0.1 * noise - image)).gaps


def test_a_dump_may_be_noisy_and_may_not_lean_or_have_one_far_row(tmp_path):
    value, noise = torch.randn(2, 80, 64, generator=torch.Generator().manual_seed(0))
    targets = value + 0.05 * noise, value * 1.05, torch.cat([value[:79], value[79:] * 1.7])
    baseline = dumped(tmp_path, {"x": value.to(BF16)})
    verdicts = [compared(baseline, dumped(tmp_path, {"x": each.to(BF16)})).verdict for each in targets]
    assert verdicts == ["match", "diverged", "incomplete"]


@pytest.mark.parametrize("tokens", [slice(None), slice(9, 10)])
def test_a_jump_between_two_layers_is_no_match_and_numbered_norms_are_no_experts(tmp_path, tokens):
    def disturb(module, args, out):
        noise = torch.zeros_like(out)
        noise[:, tokens] = torch.randn_like(out[:, tokens]) * out.std() * (0.08 if tokens.start is None else 0.25)
        return out + noise

    baseline, model = recorded(tmp_path, Model(depth=3), IDS, settings=LAYERS_ONLY), Model(BF16, depth=3)
    assert compared(baseline, recorded(tmp_path, model, IDS, settings=LAYERS_ONLY)).verdict == "match"
    model.layers[1].register_forward_hook(disturb)
    assert "layers.1.output" in compared(baseline, recorded(tmp_path, model, IDS, settings=LAYERS_ONLY)).gaps


def test_latents_that_are_as_many_as_the_tokens_are_not_their_padding(tmp_path):
    mask = (torch.arange(40) < torch.tensor([[6], [10]])).long()
    latents = torch.randn(2, 40, 64, generator=torch.Generator().manual_seed(0))

    def run(factor):
        model = Function(lambda latents, input_ids, attention_mask: latents.tanh() * factor)
        return recorded(tmp_path, model.eval(), latents, input_ids=IDS, attention_mask=mask)

    assert [compared(run(1), run(each)).verdict for each in (1, mask[..., None])] == ["match", "incomplete"]


def rounded(model, most):
    model = copy.deepcopy(model)
    for linear in (each for each in model.layers.modules() if isinstance(each, nn.Linear)):
        groups = linear.weight.data.float().view(-1, 32)
        steps = groups.abs().amax(1, keepdim=True) / most
        linear.weight.data.copy_(((groups / steps).round() * steps).view_as(linear.weight))
    return model


@pytest.mark.parametrize("seed", range(4))
def test_int8_that_is_hardly_coarser_than_bfloat16(tmp_path, seed):
    models = Model(depth=4, seed=seed), rounded(Model(BF16, depth=4, seed=seed), 127)
    assert compared(*(recorded(tmp_path, each, IDS) for each in models), quantized=True).verdict == "match"


@pytest.mark.filterwarnings("ignore")
def test_weights_that_torch_has_packed_away(tmp_path):
    models = Model(), torch.ao.quantization.quantize_dynamic(Model(), {nn.Linear})
    assert compared(*(recorded(tmp_path, each, IDS) for each in models), quantized=True).verdict == "match"


def test_four_bits_hide_no_token_that_sees_ahead(tmp_path):
    baseline, model = recorded(tmp_path, Model(depth=2), IDS), rounded(Model(BF16, depth=2), 7)
    assert compared(baseline, recorded(tmp_path, model, IDS), quantized=True).verdict == "match"
    model.layers[0]._ahead = 1
    assert compared(baseline, recorded(tmp_path, model, IDS), quantized=True).verdict != "match"


@pytest.mark.parametrize("seed", range(4))
def test_a_tie_that_a_filter_hides_is_no_alarm_in_any_later_module(tmp_path, seed):
    settings, models = {"filter": "search('norm1.output|qkv.output', name)"}, (torch.float32, BF16)
    runs = (recorded(tmp_path, Model(each, depth=3, experts=32, seed=seed), IDS, settings=settings) for each in models)
    assert compared(*runs).cause is None


def test_a_convolution_is_no_stack_of_experts_and_so_excuses_no_token(tmp_path):
    def run(dtype, token=None):
        torch.manual_seed(0)
        conv, linear, factors = nn.Conv1d(32, 32, 3), nn.Linear(32, 32), torch.ones(40, 1, dtype=dtype)
        factors[[] if token is None else token] = -1
        model = Function(lambda x: linear(x) * factors, conv=conv, linear=linear).to(dtype).eval()
        return recorded(tmp_path, model, torch.randn(40, 32).to(dtype))

    baseline = run(torch.float32)
    assert [compared(baseline, run(BF16, token)).cause.tokens for token in range(40)] == [[at] for at in range(40)]


class Router(nn.Linear):
    def forward(self, rows):
        scores = super().forward(rows)
        return scores, *scores.softmax(-1).topk(2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrices, self.act = nn.Parameter(torch.randn(8, 64, 64) / 8), nn.SiLU()

    def forward(self, rows, picks, weights):
        experts, order = picks.flatten().sort()
        made = self.act(torch.einsum("ti,tio->to", rows[order // 2], self.matrices[experts]))
        return (made[order.argsort()].view(-1, 2, 64) * weights[..., None]).sum(1)


class RoutedMixture(nn.Module):
    """Its router returns the picks, and its experts' rows are gathered for one activation."""

    def __init__(self):
        super().__init__()
        self.router, self.experts, self.shared = Router(64, 8, bias=False), Experts(), nn.Linear(64, 64)

    def forward(self, x):
        _, weights, picks = self.router(rows := x.flatten(0, 1))
        return (self.experts(rows, picks, weights) + self.shared(rows) * rows[:, :1].sigmoid()).view_as(x)


def with_a_tie(tmp_path, mixture):
    """A baseline, a model in bfloat16 that matches it, and the sequence and position of a token that is tied."""
    for seed in range(20):
        model = Model(seed=seed)
        model.layers[0].mlp = mixture().eval()
        baseline, coarse = recorded(tmp_path, model, IDS), copy.deepcopy(model).to(BF16)
        report = compared(baseline, recorded(tmp_path, coarse, IDS))
        assert report.verdict == "match"
        if ties := report.near_ties:
            return baseline, coarse, (ties[0].sequences[0], ties[0].tokens[0])
    raise AssertionError("No seed gives a tie.")


@pytest.mark.parametrize("mixture", [lambda: Mixture(8), RoutedMixture])
def test_a_tie_excuses_no_more_than_another_expert_can_do(tmp_path, mixture):
    baseline, model, place = with_a_tie(tmp_path, mixture)
    for factor in (0, 30):
        factors = torch.ones(*IDS.shape, 1, dtype=BF16)
        factors[place] = factor
        with model.layers[0].mlp.register_forward_hook(lambda _, args, out, factors=factors: out * factors):
            assert compared(baseline, recorded(tmp_path, model, IDS)).verdict != "match"


def test_a_tie_among_the_experts_excuses_no_other_token_of_their_mixture(tmp_path):
    baseline, model, (sequence, _) = with_a_tie(tmp_path, RoutedMixture)
    factors = torch.ones(*IDS.shape, 1, dtype=BF16)
    factors[sequence, 39] = 1.4
    model.layers[0].mlp.register_forward_hook(lambda _, args, out: out * factors)
    cause = compared(baseline, recorded(tmp_path, model, IDS)).cause
    assert (cause.module, cause.tokens) == ("layers.0.mlp", [39])


def test_an_activation_is_blamed_though_a_tie_has_reordered_its_rows(tmp_path):
    baseline, model, _ = with_a_tie(tmp_path, RoutedMixture)
    model.layers[0].mlp.experts.act.register_forward_hook(lambda _, args, out: out * 1.3)
    assert compared(baseline, recorded(tmp_path, model, IDS)).cause.module == "layers.0.mlp.experts.act"


def test_a_classifiers_labels_may_be_tied_and_may_not_be_wrong(tmp_path):
    def run(dtype, largest=True):
        torch.manual_seed(0)
        head = nn.Linear(64, 1000)
        model = Function(lambda x: head(x.to(dtype)).topk(30, largest=largest).indices, head=head)
        return recorded(tmp_path, model.to(dtype).eval(), torch.randn(6, 64))

    clean = compared(baseline := run(torch.float32), run(BF16))
    assert (clean.verdict, clean.scope.left_out) == ("match", ["tied tokens"])
    assert compared(baseline, run(BF16, largest=False)).verdict == "diverged"


def test_a_top_k_filter_may_keep_other_scores_only_at_its_cutoff(tmp_path):
    def best(k, factor=1):
        return lambda logits: factor * logits.masked_fill(logits < logits.topk(k).values[..., -1:], -torch.inf)

    def but_the_best(logits):
        return best(21)(logits).scatter(-1, logits.argmax(-1, keepdim=True), -torch.inf)

    targets = best(20), best(21), best(20, 1.3), but_the_best
    assert [with_finishes(tmp_path, best(20), each).verdict for each in targets] == ["match", *["diverged"] * 3]


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_a_float8_cache_in_both_runs_is_noise_and_in_one_run_is_not(tmp_path, dtype):
    def run(dtype, cache, scale=None):
        torch.manual_seed(0)
        table, qkv, out = nn.Embedding(200, 64), nn.Linear(64, 192), nn.Linear(64, 64)

        def attend(input_ids):
            query, *cached = qkv(table(input_ids)).chunk(3, -1)
            cached = (each.to(cache).to(dtype) for each in cached)
            return out(F.scaled_dot_product_attention(query, *cached, is_causal=True, scale=scale))

        return recorded(tmp_path, Function(attend, table=table, qkv=qkv, out=out).to(dtype).eval(), input_ids=IDS)

    baseline = run(torch.float32, torch.float8_e4m3fn)
    assert compared(baseline, run(dtype, torch.float8_e4m3fn)).verdict == "match"
    assert compared(baseline, run(dtype, torch.float8_e4m3fn, scale=0.5)).verdict == "diverged"
    assert compared(baseline, run(dtype, torch.float8_e5m2)).verdict == "diverged"
    assert compared(run(torch.float32, torch.float32), run(dtype, torch.float8_e5m2)).verdict == "diverged"


class W8A8(nn.Module):
    def __init__(self, nudge):
        """`nudge` tips a few elements to the next step, as another kernel's rounding does in a larger model."""
        super().__init__()
        self._nudge = nudge
        self.weight, self.weight_scale = (
            nn.Parameter(each, False) for each in codes_and_scale(torch.randn(64, 64) / 8, "fp8", "row")
        )

    def forward(self, x):
        codes, scale = codes_and_scale(x + self._nudge, "fp8", "row")
        return F.linear(codes.float() * scale, self.weight.float() * self.weight_scale).view_as(x)


@pytest.mark.parametrize("settings", [{}, {"filter": "name == '2.output' or module == ''"}])
def test_activations_that_both_runs_quantize_raise_no_alarm_and_excuse_no_large_error(tmp_path, settings):
    def run(nudge, spoil=lambda x: x):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(200, 64), W8A8(nudge), nn.Tanh(), W8A8(nudge)).eval()
        model[1].register_forward_hook(lambda module, given, made: spoil(made))
        return recorded(tmp_path, model, IDS, settings=settings)

    baseline, clean = run(0), run(1e-4)
    assert compared(baseline, clean).verdict == "incomplete"
    assert settings or compared(baseline, clean, quantized=True).verdict == "match"
    for spoil in [lambda x: x.roll(1, 1), lambda x: x * 1.1]:
        assert compared(baseline, run(1e-4, spoil)).cause.module == ("2" if settings else "1")


class WeightOnly(nn.Module):
    def __init__(self):
        super().__init__()
        codes, scale = codes_and_scale(torch.randn(64, 64) / 8, "int8", "row")
        self.register_buffer("weight", codes)
        self.register_buffer("scales", scale.flatten())

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scales


class OneScale(WeightOnly):
    def forward(self, x):
        codes, scale = codes_and_scale(x, "int8", "tensor")
        return super().forward((codes * scale).view_as(x))


class QuantizedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(64, 2), nn.ModuleList([OneScale(), OneScale()])

    def forward(self, x):
        picks, made = self.gate(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            made[picks == number] = expert(x[picks == number])
        return made


@pytest.mark.parametrize(("kind", "with_the_flag"), [(OneScale, "match"), (QuantizedExperts, "incomplete")])
def test_one_scale_for_all_the_tokens_of_a_step_raises_no_alarm_where_the_batches_differ(tmp_path, kind, with_the_flag):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(200, 64), kind()).eval()
    together, apart = recorded(tmp_path, model, IDS), during(tmp_path, model, lambda it: [*map(it, IDS.split(1))])
    assert compared(together, apart).verdict == "incomplete"
    assert compared(together, apart, quantized=True).verdict == with_the_flag


def test_a_weight_only_linear_is_allowed_no_steps_of_a_grid(tmp_path):
    torch.manual_seed(0)
    model, settings = nn.Sequential(nn.Embedding(200, 64), WeightOnly()).eval(), {"filter": "name == '1.output'"}
    baseline = recorded(tmp_path, model, IDS, settings=settings)
    model[1].register_forward_hook(lambda module, given, made: made + 0.02 * made.roll(1, 1))
    assert compared(baseline, recorded(tmp_path, model, IDS, settings=settings)).cause.module == "1"


def test_heads_that_share_their_values_and_attend_almost_alike_show_no_float8_cache(tmp_path):
    def run(scale):
        torch.manual_seed(0)
        table, qkv, out = nn.Embedding(200, 64), nn.Linear(64, 96, bias=False), nn.Linear(64, 64)
        # The first token gives zeros, like padding, and the heads weigh the second almost alike.
        table.weight.data[IDS[0, :2]] *= torch.tensor([[0], [0.05]])

        def attend(input_ids):
            heads = qkv(table(input_ids)).unflatten(-1, (6, 16)).transpose(1, 2).split([4, 1, 1], 1)
            made = F.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=True)
            return out(made.transpose(1, 2).flatten(2))

        return recorded(tmp_path, Function(attend, table=table, qkv=qkv, out=out).eval(), input_ids=IDS)

    assert compared(run(0.02), run(0.025)).verdict == "diverged"
