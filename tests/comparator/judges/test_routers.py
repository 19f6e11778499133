"""A router's picks are held to the rule that the baseline follows, and a clean mixture of experts matches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.captures import compared, during

IDS = torch.randperm(200, generator=torch.Generator().manual_seed(1))[:80].view(2, 40)
KINDS = {
    "plain": {},
    "bias": {"bias": 0.1},
    "sigmoid and bias": {"bias": 0.05, "squash": torch.sigmoid},
    "softmax and bias": {"bias": 0.02, "squash": lambda scores: scores.softmax(-1)},
    "groups": {"count": 32, "bias": 0.03, "squash": torch.sigmoid, "groups": 4},
}


class Router(nn.Module):
    def __init__(self, count=8, bias=0.0, squash=lambda scores: scores, groups=0, scale=1.0, is_wide=True):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, 64) * scale / 8)
        self.offsets = nn.Buffer(torch.randn(count) * bias) if bias else None
        self._squash, self._groups, self._is_wide, self._bug = squash, groups, is_wide, None

    def forward(self, rows):
        scores = F.linear(rows.float(), self.weight.float()) if self._is_wide else F.linear(rows, self.weight)
        keys = self._squash(scores)
        if self.offsets is not None and self._bug != "no bias":
            keys = keys + self.offsets
        if self._groups:
            grouped = keys.view(len(rows), self._groups, -1)
            worst = grouped.topk(2).values.sum(-1).topk(self._groups // 2, largest=False).indices
            keys = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -9).flatten(1)
        picks = keys.topk(2).indices
        if self._bug == "the next best":
            picks[-1] = keys[-1].topk(5).indices[3:]
        if self._bug == "one pick twice":
            picks[-1, 1] = picks[-1, 0]
        weights = scores.gather(1, picks).sigmoid().to(rows.dtype)
        if self._bug == "no weight":
            weights[-1, 1] = 0
        return scores, weights, picks.flip(1) if self._bug == "another order" else picks


class Stack(nn.Module):
    """Its rows are sorted by expert."""

    def __init__(self, count):
        super().__init__()
        self.matrices = nn.Parameter(torch.randn(count, 64, 64) / 8)

    def forward(self, rows, experts):
        return torch.einsum("ti,tio->to", rows, self.matrices[experts])


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.stack, self.act = Stack(count), nn.SiLU()

    def forward(self, rows, picks, weights):
        experts, order = picks.flatten().sort(stable=True)
        made = self.act(self.stack(rows[order // 2], experts))
        return (made[order.argsort()].view(-1, 2, 64) * weights[..., None]).sum(1)


class Mixture(nn.Module):
    def __init__(self, count=8, **kind):
        super().__init__()
        self.router, self.experts = Router(count, **kind), Experts(count)

    def forward(self, rows):
        _, weights, picks = self.router(rows)
        return self.experts(rows, picks, weights)


class WithIdleExperts(nn.Module):
    """Half of its picks stand for the token as it is. They go on as other experts' numbers, with no weight."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = Router(8, bias=0.1), Experts(4)

    def forward(self, rows):
        _, weights, picks = self.router(rows)
        kept = rows * (weights * (picks >= 4)).sum(1, keepdim=True)
        return self.experts(rows, picks % 4, weights * (picks < 4)) + kept


class SparseRouter(nn.Linear):
    def forward(self, rows):
        best, picks = (scores := super().forward(rows)).topk(1)
        return torch.zeros_like(scores).scatter(1, picks, best.sigmoid()), scores


class WithoutIndices(nn.Module):
    """Its weights are zero for the experts that were not picked."""

    def __init__(self):
        super().__init__()
        self.router, self.matrices = SparseRouter(64, 8, bias=False), nn.Parameter(torch.randn(8, 64, 64) / 8)

    def forward(self, rows):
        return torch.einsum("ti,eio,te->to", rows, self.matrices, self.router(rows)[0])


class FlatRouter(Router):
    """It returns each row's token, expert and weight, sorted by expert."""

    def forward(self, rows):
        scores, weights, picks = super().forward(rows)
        experts, order = picks.flatten().sort(stable=True)
        return order // 2, experts, weights.flatten()[order], scores


class Gathering(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.stack = FlatRouter(8), Stack(8)

    def forward(self, rows):
        tokens, experts, weights, _ = self.router(rows)
        return torch.zeros_like(rows).index_add(0, tokens, self.stack(rows[tokens], experts) * weights[:, None])


class Model(nn.Module):
    def __init__(self, mixture=Mixture, seed=0, depth=2, **kind):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.head, self.norm = nn.Embedding(200, 64), nn.Linear(64, 200), nn.LayerNorm(64)
        self.layers = nn.ModuleList(mixture(**kind) for _ in range(depth))
        self.table.weight.data *= 0.3
        self.eval()

    def forward(self, input_ids):
        rows = self.table(input_ids).flatten(0, 1)
        for layer in self.layers:
            rows = rows + layer(self.norm(rows))
        return self.head(rows).unflatten(0, input_ids.shape)


def in_bf16(model, bug=None):
    model = copy.deepcopy(model).bfloat16()
    for layer in model.layers:
        layer.router._bug = bug
    return model


def judged(tmp_path, baseline, target, steps=(IDS,), **settings):
    def run(model):
        for ids in steps:
            model(input_ids=ids)

    return compared(during(tmp_path, baseline, run, **settings), during(tmp_path, target, run, **settings))


def ties_of(tmp_path, model):
    """The ids of the tokens in which a choice flips, for a model that has to match."""
    report = judged(tmp_path, model, in_bf16(model))
    assert (report.verdict, report.cause) == ("match", None)
    return [IDS[place] for tie in report.near_ties for place in zip(tie.sequences, tie.tokens, strict=True)]


def with_a_tie(tmp_path, depth):
    """A model, and a short prompt whose last token is tied."""
    for seed in range(20):
        if ties := ties_of(tmp_path, model := Model(seed=seed, depth=depth, **KINDS["groups"])):
            return model, torch.cat([IDS[0, :11], ties[0][None]])[None]
    raise AssertionError("No seed gives a tie.")


@pytest.mark.parametrize("bug", ["the next best", "one pick twice", "no weight", "another order"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_pick_or_weight_is_no_tie_whatever_the_rule(tmp_path, kind, bug):
    model = Model(depth=1, **KINDS[kind])
    assert judged(tmp_path, model, in_bf16(model, bug)).cause.module == "layers.0.router"


@pytest.mark.parametrize("seed", range(3))
def test_a_small_bias_that_is_left_out(tmp_path, seed):
    model = Model(seed=seed, depth=3, bias=0.08)
    assert judged(tmp_path, model, in_bf16(model, "no bias")).cause.kind == "changed_routing"


@pytest.mark.parametrize("kind", KINDS)
def test_a_clean_router_matches_whatever_the_rule(tmp_path, kind):
    assert sum(len(ties_of(tmp_path, Model(seed=seed, **KINDS[kind]))) for seed in range(5))


@pytest.mark.parametrize("settings", [{}, {"fingerprints": False}])
def test_a_bias_that_only_a_tie_shows(tmp_path, settings):
    """The baseline takes the plain top k throughout, and the target follows the bias in the one token near a tie."""
    model = Model(depth=1, bias=1.0)
    router, rows = model.layers[0].router, model.norm(model.table(IDS[0, :16])).detach()
    scores = torch.stack([torch.arange(8.0).roll(at) for at in range(16)])
    scores[0, 6], router.offsets.data = 5.5, 0.499 * (torch.arange(8) == 5)
    model.layers[0].router.weight.data = torch.linalg.lstsq(rows, scores, driver="gelsd").solution.T.contiguous()
    target = in_bf16(model)
    # Noise that any run may have, but always this way.
    target.layers[0].router._squash = lambda scores: scores + 0.02 * (torch.arange(8) == 5)
    report = judged(tmp_path, model, target, [IDS[:1, :16]], **settings)
    assert (report.verdict, report.near_ties[0].tokens) == ("match", [0])


def test_a_sigmoid_in_16_bits_ties_large_scores(tmp_path):
    assert ties_of(tmp_path, Model(count=32, squash=torch.sigmoid, scale=3, is_wide=False))


def test_copies_of_a_prompt_flip_together_and_count_once(tmp_path):
    model, prompt = with_a_tie(tmp_path, depth=1)
    for steps in ([prompt.repeat(64, 1)], [prompt[:, -3:]] * 12):
        assert judged(tmp_path, model, in_bf16(model), steps).verdict == "match"


def test_a_copy_that_is_routed_unlike_the_others_counts_in_full(tmp_path):
    def run(noise, bug):
        model = Model(depth=1, bias=0.1, squash=torch.sin)  # No rule fits, so only the number of flips tells.
        model.table.weight.data *= 1 + noise * torch.randn(200, 64)
        model.layers[0].router._bug = bug
        return model

    steps = [IDS[:1, :8].repeat(64, 1)]
    assert judged(tmp_path, run(0, None), run(1e-7, None), steps).verdict == "match"
    assert judged(tmp_path, run(0, None), run(1e-7, "the next best"), steps).cause.kind == "changed_routing"


def test_a_tied_token_that_has_a_step_to_itself(tmp_path):
    model, prompt = with_a_tie(tmp_path, depth=3)
    assert judged(tmp_path, model, in_bf16(model), [prompt[:, :-1], prompt[:, -1:]]).verdict == "match"


@pytest.mark.parametrize("seed", range(6))
def test_a_tie_with_an_expert_that_does_nothing(tmp_path, seed):
    ties_of(tmp_path, Model(WithIdleExperts, seed, depth=4))


@pytest.mark.parametrize("mixture", [WithoutIndices, Gathering])
def test_ties_of_a_router_that_returns_no_picks_by_token(tmp_path, mixture):
    assert sum(len(ties_of(tmp_path, Model(mixture, seed))) for seed in range(8))


def in_one_token(token, factor):
    return lambda _, args, out: torch.cat([out[:token], factor * out[token : token + 1], out[token + 1 :]])


@pytest.mark.parametrize("token", [3, 20, 41])
def test_weights_that_show_no_flip_excuse_no_token(tmp_path, token):
    model = Model(WithoutIndices, depth=1)
    (target := in_bf16(model)).layers[0].register_forward_hook(in_one_token(token, -1))
    assert judged(tmp_path, model, target).cause.module == "layers.0"


def test_a_token_that_is_changed_in_passing_within_its_limit(tmp_path):
    model = Model(depth=5)
    (target := in_bf16(model)).layers[4].register_forward_hook(in_one_token(5, 1.024))
    cause = judged(tmp_path, model, target).cause
    assert (cause.module, cause.tokens) == ("layers.4", [5])


@pytest.mark.parametrize("fault", [lambda out: out * 1.3, lambda out: out + 0.3 * torch.randn_like(out)])
def test_a_stack_of_experts_is_blamed_though_a_tie_has_reordered_its_rows(tmp_path, fault):
    model, _ = with_a_tie(tmp_path, depth=1)
    (target := in_bf16(model)).layers[0].experts.stack.register_forward_hook(lambda _, args, out: fault(out))
    cause = judged(tmp_path, model, target).cause
    assert (cause.module, "Paired by their inputs" in cause.evidence) == ("layers.0.experts.stack", True)
