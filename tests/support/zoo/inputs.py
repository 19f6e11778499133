"""Arguments for each kind of model. Signatures do not tell shapes, so there are several to try."""

import contextlib
import inspect

import torch

from tests.support.zoo.configs import FIRST_SPECIAL, IMAGE, PATCH

TOKENS = 32
PLAIN_IDS = 4, FIRST_SPECIAL - 24
"""The range of the tokens that mean nothing to any family."""


def candidate_inputs(model, kind):
    config, accepted = model.config, inspect.signature(model.forward).parameters
    ids = torch.randint(*PLAIN_IDS, (1, TOKENS))
    decoder = {"decoder_input_ids": ids.flip(1)[:, :24].clone()} if "decoder_input_ids" in accepted else {}
    if kind == "vision":
        yield {"pixel_values": torch.randn(2, 3, IMAGE, IMAGE)}
    elif kind == "speech":
        bins = getattr(config, "num_mel_bins", None) or getattr(config, "input_feat_per_channel", 80)
        yield {"input_features": torch.randn(1, bins, 2 * TOKENS), **decoder}
        yield {"input_features": torch.randn(1, 2 * TOKENS, bins), **decoder}
        yield {"input_values": torch.randn(1, 12800), **decoder}
    elif kind == "vision-language":
        for image in _images(config, accepted):
            for prompt in _prompts(config, accepted, ids):
                yield {**prompt, **image, **decoder}
    else:
        yield {"input_ids": ids, **decoder}


def _images(config, accepted):
    side = IMAGE // PATCH
    if "image_grid_thw" in accepted:
        grid = {"image_grid_thw": torch.tensor([[1, side, side]])}
        for shape in ((2 * 3 * PATCH**2,), (3 * PATCH**2,), (3, PATCH, PATCH)):
            yield {"pixel_values": torch.randn(side**2, *shape), **grid}
        return
    for shape in ((1, 3, IMAGE, IMAGE), (1, 1, 3, IMAGE, IMAGE)):
        yield {"pixel_values": torch.randn(shape)}
        if "image_sizes" in accepted:
            yield {"pixel_values": torch.randn(shape), "image_sizes": torch.tensor([[IMAGE, IMAGE]])}


def _prompts(config, accepted, ids):
    """An image stands for as many tokens as the family's projector leaves of its patches."""
    token = getattr(config, "image_token_id", None)
    if token is None:
        yield {"input_ids": ids}
        return
    for count in (16, 4, 1, 17, 15):
        prompt = ids.clone()
        prompt[0, 2 : 2 + count] = token
        types = {name: (prompt == token).long() for name in ("mm_token_type_ids", "token_type_ids") if name in accepted}
        yield {"input_ids": prompt, **types}


@contextlib.contextmanager
def repeatably():
    """Some models draw random numbers even in eval mode."""
    with torch.no_grad(), torch.random.fork_rng():
        torch.default_generator.manual_seed(0)
        yield


def result_of(model, inputs):
    """The logits, or whatever else comes first."""
    with repeatably():
        # Some models write into their arguments.
        output = model(**{name: value.clone() for name, value in inputs.items()})
    logits = getattr(output, "logits", None)
    return (output[0] if logits is None else logits).float()
