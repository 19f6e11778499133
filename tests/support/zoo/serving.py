"""Other ways to serve a request than one pass over it alone: decoded from a cache, and padded into a batch.

Each way has a plain run and a served one. Both return the same rows of the result, so that they compare without dumpd.
"""

import contextlib
import inspect

import torch
from torch.nn.functional import pad
from transformers import GenerationMixin, LogitsProcessorList

from tests.support.zoo.inputs import PLAIN_IDS, repeatably, result_of

DECODE_STEPS = 9
_SHORTER_BY = 5
_TYPES = ("token_type_ids", "mm_token_type_ids")
_MASKS = {"input_ids": "attention_mask", "decoder_input_ids": "decoder_attention_mask"}


def ways_to_decode(model, kind):
    """The most usual first."""
    if kind in ("encoder", "vision"):
        return []
    # A family's own `generate` may put a prompt of its own first.
    generates = dict.fromkeys([getattr(type(model), "generate", GenerationMixin.generate), GenerationMixin.generate])
    return [Decoding(generate) for generate in generates]


def ways_to_batch(model, kind):
    """The most usual first. A decoder that counts its positions by itself can only be padded on the right."""
    is_decoder = kind in ("causal", "vision-language") and not model.config.is_encoder_decoder
    return [Batching(on_the_left=True)] * is_decoder + [Batching(on_the_left=False)]


class Decoding:
    """A prefill, and then single tokens. `generate` makes the calls, so the cache and the positions are its own."""

    name, plain_name, label = "decoded", "one-pass", "one pass against decoding"

    def __init__(self, generate):
        self._generate = generate
        self.step = 0
        """The one that is running. The prefill is step 0."""

    def plain(self, model, inputs):
        return result_of(model, inputs)[0, -DECODE_STEPS - 1 :]

    def served(self, model, inputs):
        name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
        by_token = (name, *_TYPES) if name == "input_ids" else (name,)
        prompt = {key: (each[:, :-DECODE_STEPS] if key in by_token else each).clone() for key, each in inputs.items()}
        if name == "decoder_input_ids":  # Or `generate` would put another token first.
            prompt["decoder_start_token_id"] = int(inputs[name][0, 0])
        # The last token is chosen, but never fed.
        forced, self.step = [*inputs[name][0, -DECODE_STEPS:].tolist(), PLAIN_IDS[0]], 0

        def force(ids, scores):
            self.step += 1
            return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(forced[self.step - 1]), 0)

        settings = {"do_sample": False, "num_beams": 1, "use_cache": True, "max_new_tokens": len(forced)}
        settings |= {"logits_processor": LogitsProcessorList([force]), "output_logits": True}
        with repeatably(), _widths_fed(model, name) as widths:
            output = self._generate(model, **prompt, **settings, return_dict_in_generate=True)
        if widths[-DECODE_STEPS:] != [1] * DECODE_STEPS:
            raise ValueError("it is not fed single tokens")
        return torch.cat(output.logits)


@contextlib.contextmanager
def _widths_fed(model, name):
    widths = []

    def note(module, args, kwargs):
        if kwargs.get(name) is not None:
            widths.append(kwargs[name].shape[-1])

    with contextlib.ExitStack() as stack:
        # A wrapper may leave the loop to a model inside it.
        for module in model.modules():
            if isinstance(module, GenerationMixin):
                stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield widths


class Batching:
    """Two requests, each in a step of its own or both in one."""

    name, plain_name = "batched", "alone"
    step = None

    def __init__(self, on_the_left):
        self._on_the_left = on_the_left
        self.label = "alone against a batch" + " padded on the left" * on_the_left

    def plain(self, model, inputs):
        results = (result_of(model, self._batch(model, [request])) for request in _two_requests(inputs))
        rows = [each.reshape(-1, each.shape[-1]) for each in results]
        self._counts = [len(each) for each in rows]
        return torch.cat(rows)

    def served(self, model, inputs):
        """Needs `plain` to have run, which shows how many rows of the result each request has."""
        result = result_of(model, self._batch(model, _two_requests(inputs)))
        rows = zip(result.reshape(2, -1, result.shape[-1]), self._counts, strict=True)
        return torch.cat([own[-count:] if self._on_the_left else own[:count] for own, count in rows])

    def _batch(self, model, requests):
        """What a processor would make of them, with the positions that `generate` would add."""
        accepted, batch = inspect.signature(model.forward).parameters, {}
        filler = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
        for name in requests[0]:
            values = [request[name] for request in requests]
            if name in _MASKS:
                batch[name] = self._padded(values, max(filler, 0))
                if _MASKS[name] in accepted:
                    batch[_MASKS[name]] = self._padded([torch.ones_like(each) for each in values], 0)
            else:
                batch[name] = self._padded(values, 0) if name in _TYPES else torch.cat(values)
        if self._on_the_left and "position_ids" in accepted:
            batch["position_ids"] = model._prepare_position_ids_for_generation(batch["input_ids"], dict(batch))
        return batch

    def _padded(self, values, filler):
        gaps = [max(other.shape[1] for other in values) - each.shape[1] for each in values]
        sides = [(gap, 0) if self._on_the_left else (0, gap) for gap in gaps]
        return torch.cat([pad(each, side, value=filler) for each, side in zip(values, sides, strict=True)])


def _two_requests(inputs):
    """The second is shorter, and has other words, pixels and sounds."""
    if set(inputs) == {"pixel_values"}:  # A classifier's input has two images already.
        return [{"pixel_values": each} for each in inputs["pixel_values"].chunk(2)]
    generator, other = torch.Generator().manual_seed(0), {}
    for name, value in inputs.items():
        if value.is_floating_point():
            value = torch.randn(value.shape, generator=generator).to(value.dtype)
        elif name in _MASKS:
            is_plain = (value >= PLAIN_IDS[0]) & (value < PLAIN_IDS[1])
            value = torch.randint(*PLAIN_IDS, value.shape, generator=generator).where(is_plain, value)
        other[name] = value[:, :-_SHORTER_BY] if name in (*_MASKS, *_TYPES) else value
    return [inputs, other]
