"""Tensors that have no plain row for each token: caches, windows, heads, states, samplers and encoders."""

import functools

import pytest
import torch
from torch import nn

import dumpd
from tests.support.captures import compared, during
from tests.support.serving import (
    IMAGE_TOKEN,
    causal,
    decoded,
    generated,
    llava,
    padded,
    prompt,
    qwen2_vl,
    scaled,
    t5,
    whisper,
)

pytestmark = pytest.mark.models

IDS, OTHER = prompt(20), prompt(13, seed=1)


def check(tmp_path, model, plain, served, *paths, calls=None, measured=(), **settings):
    """The clean runs match either way round, with these tensors compared, and a bug in each module is located."""
    baseline, target = (during(tmp_path, model, run, **settings) for run in (plain, served))
    for report in (compared(baseline, target), compared(target, baseline)):
        assert (report.verdict, report.problems, report.cause) == ("match", [], None)
        for name in measured:
            assert {each.status for each in report.comparisons if each.name == name} == {"passed"}, name
    for path in paths:
        with scaled(model, path, calls):
            broken = during(tmp_path, model, served, **settings)
        cause = compared(baseline, broken, common_tokens=True).cause
        assert cause.module == path
    return cause


DECODERS = {
    "deepseek_v3": ("model.layers.1.self_attn.kv_b_proj", "model.layers.1.self_attn.kv_b_proj.output"),
    "mistral": ("model.layers.1.self_attn", "model.layers.1.self_attn.output.1"),
    "qwen3_next": ("model.layers.0.linear_attn.norm", "model.layers.0.linear_attn.norm.output"),
    "rwkv": ("rwkv.blocks.1.attention", "rwkv.blocks.1.attention.output.0"),
}


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("first", [17, 9], ids=["step by step", "in bulk"])
def test_one_pass_against_decoding(tmp_path, kind, first):
    (path, name), run = DECODERS[kind], decoded(IDS, first)
    cause = check(tmp_path, causal(kind), lambda model: model(IDS[None]), run, path, calls=[2], measured=[name])
    assert (cause.step, cause.tokens) == (2, [first + 1])


@pytest.mark.parametrize("kind", ["deepseek_v3", "mistral", "qwen3_next"])
def test_decoding_alone_against_decoding_in_a_batch(tmp_path, kind):
    def singly(model):
        return [generated(model, 4, ids[None]) for ids in (OTHER, IDS)]

    path, name = DECODERS[kind]
    check(
        tmp_path, causal(kind), singly, lambda model: generated(model, 4, **padded(IDS, OTHER)), path, measured=[name]
    )


def test_a_recurrent_state_is_compared_where_both_runs_end_a_step(tmp_path):
    model = causal("rwkv")
    baseline = during(tmp_path, model, lambda model: model(IDS[None], use_cache=True))
    report = compared(baseline, during(tmp_path, model, decoded(IDS, 17)))
    assert [each.location.step for each in report.comparisons if each.name == "output.state.0"] == [3]
    rollout = during(tmp_path, model, decoded(IDS[:-1], 17))
    assert compared(baseline, rollout).verdict == "match"


class Sampled(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm, self.sampler = causal("llama"), Sampler()

    def forward(self, input_ids, attention_mask=None):
        return self.lm(input_ids, attention_mask).logits


class Sampler(nn.Module):
    def forward(self, logits, banned):
        return logits.scatter(1, banned[:, None], -1e4).argmax(-1)


@pytest.mark.parametrize("is_mixed_up", [False, True])
def test_a_sampler_has_one_row_for_each_request(tmp_path, is_mixed_up):
    model = Sampled().eval()
    best = torch.stack([model(ids[None])[0, -1].argmax() for ids in (IDS, OTHER)])

    def singly(model):
        return [model.sampler(model(ids[None])[:, -1], best[[at]]) for at, ids in enumerate((IDS, OTHER))]

    def batched(model):
        hook = model.sampler.register_forward_pre_hook(lambda _, args: (args[0], best[[0, 0]] if is_mixed_up else best))
        with hook:
            model.sampler(model(**padded(IDS, OTHER))[:, -1], best)

    report = compared(during(tmp_path, model, singly), during(tmp_path, model, batched), common_tokens=True)
    assert (report.verdict == "match") != is_mixed_up
    assert report.of("sampler.input.0").target.shape == (2, 256)


def _audio(*seeds):
    return torch.stack([torch.randn(8, 24, generator=torch.Generator().manual_seed(seed)) for seed in seeds])


ENCODER_DECODERS = {
    "t5": (t5, lambda *rows: padded(*[(IDS, OTHER)[row] for row in rows], side="right"), "encoder.block.1.layer.1"),
    "whisper": (whisper, lambda *rows: {"input_features": _audio(*rows)}, "model.encoder.layers.1.fc1"),
}
CROSS_KEYS = {
    "t5": "decoder.block.1.layer.1.EncDecAttention.k",
    "whisper": "model.decoder.layers.1.encoder_attn.k_proj",
}


@pytest.mark.parametrize("kind", ENCODER_DECODERS)
@pytest.mark.parametrize(
    ("where", "plain"), [("cross attention", "one pass"), ("encoder", "alone, in the other order")]
)
def test_an_encoder_decoder_decoded_in_a_batch(tmp_path, kind, where, plain):
    build, inputs, path = ENCODER_DECODERS[kind]
    model, path = build(), path if where == "encoder" else CROSS_KEYS[kind]
    made = generated(model, 10, **inputs(0, 1))
    runs = {
        "one pass": lambda model: model(**inputs(0, 1), decoder_input_ids=made),
        "alone, in the other order": lambda model: [generated(model, 10, **inputs(row)) for row in (1, 0)],
    }
    check(tmp_path, model, runs[plain], lambda it: generated(it, 10, **inputs(0, 1)), path, measured=[f"{path}.output"])


def test_another_source_text_is_other_traffic(tmp_path):
    model, start = t5(), torch.tensor([[0, 7, 9, 11, 13]])

    def run(*seeds):
        return lambda model: [model(input_ids=prompt(9, seed)[None], decoder_input_ids=start) for seed in seeds]

    sides = during(tmp_path, model, run(1, 2)), during(tmp_path, model, run(3, 1))
    assert [compared(*sides, common_tokens=each).verdict for each in (False, True)] == ["incomplete", "match"]


def _with_images(kind, *rows, length=None):
    """Each request has its own image. In the second model those have two sizes."""
    sequences, images = [], []
    for row in rows:
        ids, count = (IDS, OTHER)[row][:length].clone(), 4 if kind == "llava" else (4, 6)[row]
        ids[1 : 1 + count] = IMAGE_TOKEN
        shape = (1, 3, 16, 16) if kind == "llava" else (4 * count, 96)
        sequences.append(ids)
        images.append(torch.randn(shape, generator=torch.Generator().manual_seed(row)))
    inputs = {**padded(*sequences), "pixel_values": torch.cat(images)}
    if kind == "qwen2_vl":
        inputs["image_grid_thw"] = torch.tensor([[1, 4, (4, 6)[row]] for row in rows])
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).long()
    return inputs


VISION_LANGUAGE = {
    "llava": (llava, "model.vision_tower.encoder.layers.0.mlp.fc1", "model.multi_modal_projector.linear_2"),
    "qwen2_vl": (qwen2_vl, "model.visual.blocks.1.mlp.fc1", "model.visual.merger.mlp.2"),
}


@pytest.mark.parametrize("kind", VISION_LANGUAGE)
def test_a_vision_language_model_alone_against_a_batch_in_the_other_order(tmp_path, kind):
    build, *paths = VISION_LANGUAGE[kind]
    model, inputs = build(), functools.partial(_with_images, kind)

    def singly(model):
        return [generated(model, 3, **inputs(row)) for row in (1, 0)]

    measured = [f"{path}.output" for path in paths]
    check(tmp_path, model, singly, lambda it: generated(it, 3, **inputs(0, 1)), *paths, measured=measured)


@pytest.mark.parametrize("text", ["", "layer_id >= 0"])
def test_patches_are_no_tokens_though_there_are_as_many(tmp_path, text):
    model, inputs = llava(), _with_images("llava", 0, length=5)
    whole = {**inputs, **padded(generated(model, 4, **inputs)[0, :-1])}
    path = VISION_LANGUAGE["llava"][1]
    cause = check(tmp_path, model, lambda it: it(**whole), lambda it: generated(it, 4, **inputs), path, filter=text)
    assert (cause.step, cause.tokens) == (0, [])


def test_a_texts_padding_hides_nothing_in_an_image(tmp_path):
    model, inputs = llava(), _with_images("llava", 0, 1, length=5)
    inputs["attention_mask"][:, 0] = 0
    baseline, path = during(tmp_path, model, lambda model: model(**inputs)), VISION_LANGUAGE["llava"][1]
    first_row = torch.tensor([2.0, 1, 1, 1, 1])[:, None]
    with scaled(model, path, factor=first_row):
        assert compared(baseline, during(tmp_path, model, lambda model: model(**inputs))).cause.module == path


def test_one_wrong_axis_of_the_positions_is_the_cause(tmp_path):
    model, inputs = qwen2_vl(), _with_images("qwen2_vl", 0)
    right = model.model.get_rope_index(**{key: each for key, each in inputs.items() if key != "pixel_values"})[0]
    sides = (
        during(tmp_path, model, lambda model, given=given: model(**inputs, position_ids=given))
        for given in (right, right[[0, 0, 2]])
    )
    assert compared(*sides).cause.name == "input.position_ids"


def test_one_requests_states_in_anothers_row_are_not_taken_for_their_common_image(tmp_path):
    model, inputs = llava(), _with_images("llava", 0, 0)
    inputs["input_ids"][1, 6:] = prompt(14, seed=2)
    baseline = during(
        tmp_path, model, lambda it: [it(**{key: each[[at]] for key, each in inputs.items()}) for at in (0, 1)]
    )
    with model.model.language_model.layers[0].register_forward_hook(lambda module, args, out: out[[0, 0]]):
        cause = compared(baseline, during(tmp_path, model, lambda model: model(**inputs))).cause
    assert cause.module == "model.language_model.layers.0"


def test_a_square_batch_whose_axes_are_swapped(tmp_path):
    model, ids = causal("llama"), IDS[:16].reshape(4, 4)
    baseline = during(tmp_path, model, lambda model: [model(row[None]) for row in ids])
    with model.model.norm.register_forward_hook(lambda module, args, out: out.transpose(0, 1)):
        assert compared(baseline, during(tmp_path, model, lambda model: model(ids))).cause.module == "model.norm"


def test_attention_weights_after_a_prefill_that_was_padded_on_the_right(tmp_path):
    def batched(model):
        inputs = padded(IDS[:-1], OTHER[:-1], side="right")
        cache, mask = model(**inputs).cache, torch.cat([inputs["attention_mask"], torch.ones(2, 1).long()], 1)
        model(torch.stack([IDS[-1:], OTHER[-1:]]), mask, torch.tensor([[19], [12]]), cache)

    name = "model.layers.1.self_attn"
    check(
        tmp_path,
        causal("llama"),
        lambda it: [it(ids[None]) for ids in (IDS, OTHER)],
        batched,
        name,
        measured=[f"{name}.output.1"],
    )


def test_a_lost_step_of_an_encoder_decoder_raises_no_alarm(tmp_path):
    model = t5()
    baseline, target = (
        during(tmp_path, model, lambda it, order=order: [generated(it, 4, ids[None]) for ids in order])
        for order in ((IDS, OTHER), (OTHER, IDS))
    )
    next(target.path.rglob(target.replicas[0].ranks[0].segments[0][0].file)).unlink()
    report = compared(baseline, dumpd.load(target.path))
    assert (report.verdict, report.failed, report.tokens.target_compared) == ("incomplete", 0, 4)
