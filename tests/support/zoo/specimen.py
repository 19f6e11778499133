"""One architecture made small, with its weights and its input, in any dtype and attention."""

import copy
import random
import re

import torch
import transformers

from tests.support.zoo.configs import small_configs
from tests.support.zoo.inputs import candidate_inputs, result_of
from tests.support.zoo.weights import calibrate, empty_as_nan, randomise

MOST_WEIGHTS = 30_000_000
_SETTINGS = {"causal": {"is_decoder": True}, "vision": {"num_labels": 40}}


class Specimen:
    def __init__(self, architecture, depth, seed):
        self._class, self._seed = getattr(transformers, architecture.class_name), seed
        self.cast = "to" if random.Random(f"{architecture.name} cast {seed}").random() < 1 / 3 else "from_pretrained"
        errors = []
        for make in small_configs(self._class.config_class, depth, **_SETTINGS.get(architecture.kind, {})):
            try:
                self._config = make()
                model = self._first_model(architecture.kind)
                break
            except Exception as error:
                errors.append(error)
        else:
            raise errors[0]
        self._weights, self._models = model.state_dict(), {("float32", "eager"): model}

    def model(self, dtype, attention):
        if (dtype, attention) not in self._models:
            is_loaded = dtype == "bfloat16" and self.cast == "from_pretrained"
            model = self._built(torch.bfloat16 if is_loaded else torch.float32, attention)
            if is_loaded:
                _keep_in_float32(model)
            model.load_state_dict(self._weights)
            if hasattr(model.base_model, "layers_are_rescaled"):  # RWKV halves weights in place on its first run.
                model.base_model.layers_are_rescaled = True
            self._models[dtype, attention] = model if is_loaded else model.to(getattr(torch, dtype))
        return self._models[dtype, attention]

    def inputs(self, dtype):
        kind = getattr(torch, dtype)
        return {name: each.to(kind) if each.is_floating_point() else each for name, each in self._inputs.items()}

    def run(self, dtype, attention):
        return result_of(self.model(dtype, attention), self.inputs(dtype))

    @property
    def attentions(self):
        return ("eager", "sdpa") if self._class._supports_sdpa else ("eager",)

    def _built(self, dtype, attention):
        torch.manual_seed(self._seed)
        return self._class._from_config(copy.deepcopy(self._config), dtype=dtype, attn_implementation=attention).eval()

    def _first_model(self, kind):
        with torch.device("meta"):
            outline = self._built(torch.float32, "eager")
        if sum(each.numel() for each in (*outline.parameters(), *outline.buffers())) > MOST_WEIGHTS:
            raise ValueError(f"too large: {max(outline.state_dict().items(), key=lambda item: item[1].numel())[0]}")
        with empty_as_nan():
            model = self._built(torch.float32, "eager")
        randomise(model)
        self._inputs = _first_that_runs(model, candidate_inputs(model, kind))
        calibrate(model, lambda: result_of(model, self._inputs))
        return model


def _first_that_runs(model, candidates):
    errors = []
    for inputs in candidates:
        try:
            result_of(model, inputs)
            return inputs
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _keep_in_float32(model):
    """What `from_pretrained` does beyond building in the dtype."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(torch.bfloat16)]
    for name, weight in model.state_dict(keep_vars=True).items():
        if weight.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            weight.data = weight.data.float()
