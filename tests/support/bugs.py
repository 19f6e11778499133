"""Bugs to plant, each with the module that should be blamed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.support.architectures import Architecture
from tests.support.deployments import Group

TOKEN = 17


@dataclass
class Site:
    model: torch.nn.Module
    layer: torch.nn.Module
    parts: Architecture
    rank: int
    group: Group
    module: torch.nn.Module
    """The one to blame."""

    def change_output(self, change, module=None):
        def hook(module, args, output):
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

        (module or self.module).register_forward_hook(hook)

    def change_weight(self, change):
        self.module.weight = torch.nn.Parameter(change(self.module.weight.data.float()).to(self.module.weight.dtype))

    def change_angles(self, change):
        """`change` is given the rotary frequencies and the positions, and returns them."""
        rotary = next(module for module in self.model.modules() if hasattr(module, "inv_freq"))

        def hook(module, args, kwargs):
            frequencies, positions = change(rotary.inv_freq.float(), kwargs["position_ids"])
            angles = (positions[..., None] * frequencies).repeat(1, 1, 2)
            like = kwargs["position_embeddings"][0]
            return args, {**kwargs, "position_embeddings": (angles.cos().to(like), angles.sin().to(like))}

        self.module.register_forward_pre_hook(hook, with_kwargs=True)


@dataclass(frozen=True)
class Bug:
    plant: Callable[[Site], object]
    part: Callable[[Architecture], str | None]
    """The path of the module to blame within its layer, or None where the architecture lacks what it takes."""
    kinds: tuple[str, ...] = ()
    """Those that name it rightly, where it has a pattern."""
    is_sharded: bool = False
    feed: str = "one"
    in_first_layer: bool = False
    may_pass: bool = False


BUGS: dict[str, Bug] = {}


def bug(name, part, *kinds, **options):
    def register(plant):
        BUGS[name] = Bug(plant, part if callable(part) else lambda parts: getattr(parts, part), kinds, **options)
        return plant

    return register


def fitting_kinds(name):
    """What a cause may call this bug in the small random models. A bug with no pattern must be given none."""
    # Another epsilon scales each token by nearly the same factor.
    if name.startswith("norm epsilon"):
        return "constant_scale", "different_values"
    by_effect = {
        "a stage's own layer numbers": "constant_scale",
        "weights in 4 bits": "different_weights",
        "a stale token": "permuted_tokens",
    }
    return BUGS[name].kinds or (by_effect.get(name, "different_values"),)


def rotary(parts):
    return parts.attention if parts.has_rope else None


def last_linear(parts):
    return parts.down or parts.attention_out


@bug("norm epsilon, first layer", "norm", in_first_layer=True)
@bug("norm epsilon, middle layer", "norm", may_pass=True)
def epsilon(site):
    key = "eps" if hasattr(site.module, "eps") else "variance_epsilon"
    setattr(site.module, key, 1e-6 if getattr(site.module, key) == 1e-5 else 1e-5)


@bug("no all-reduce", last_linear, "missing_reduction", is_sharded=True)
def no_reduction(site):
    site.module.reduce = lambda part: part


def scale_theta(factor):
    def change(frequencies, positions):
        return frequencies * factor ** -(torch.arange(len(frequencies)) / len(frequencies)), positions

    return lambda site: site.change_angles(change)


bug("rope theta / 10", rotary)(scale_theta(0.1))
bug("rope theta x 1.1", rotary)(scale_theta(1.1))


@bug("one value head x 1.01", lambda parts: parts.projections[-1], "different_weights", is_sharded=True)
def scaled_head(site):
    width = site.model.config.hidden_size // site.model.config.num_attention_heads
    if site.rank == 1:
        site.change_weight(lambda weight: torch.cat([weight[:-width], weight[-width:] * 1.01]))


@bug("one token zeroed", "mlp")
def zeroed_token(site):
    site.change_output(lambda output: output.index_fill(1, torch.tensor(TOKEN), 0))


@bug("decode positions + 1", rotary, feed="decode")
def late_positions(site):
    site.change_angles(lambda frequencies, positions: (frequencies, positions + (positions.shape[1] == 1)))


@bug("swapped shards", lambda parts: (parts.ups or parts.projections)[-1], "permuted_shards", is_sharded=True)
def swapped_shards(site):
    for name, mine in list(site.module.named_parameters()):
        swapped = [site.group.all_reduce(site.rank, mine.data * (site.rank == 1 - to)) for to in range(2)]
        if site.rank < 2:
            setattr(site.module, name, torch.nn.Parameter(swapped[site.rank]))


@bug(
    "bias on every rank",
    lambda parts: parts.attention_out if parts.has_bias else None,
    "constant_offset",
    is_sharded=True,
)
def early_bias(site):
    reduce, bias = site.module.reduce, site.module.bias
    site.module.reduce = lambda part: reduce(part + bias) - bias


@bug("zigzag reassembly", "attention", "permuted_tokens")
def zigzag_reassembly(site):
    site.change_output(lambda output: torch.cat([output.tensor_split(4, 1)[at] for at in (0, 2, 3, 1)], 1))


@bug("router logits rounded", "router", "changed_routing")
def rounded_routing(site):
    def hook(module, args, outputs):
        logits = next(each for each in outputs if each.shape[-1] == len(module.weight))
        experts = logits.float().round().topk(min(each.shape[-1] for each in outputs)).indices
        weights = logits.float().gather(-1, experts).softmax(-1)
        return tuple(
            each if each is logits else (weights if each.is_floating_point() else experts).to(each) for each in outputs
        )

    site.module.register_forward_hook(hook)


@bug("NaN from padding", lambda parts: parts.mlp if parts.task != "vision" else None, "non_finite", feed="batch")
def spread_nan(site):
    seen = {}
    site.model.register_forward_pre_hook(lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True)
    attention = site.layer.get_submodule(site.parts.attention_out)
    site.change_output(lambda output: output.masked_fill(seen["attention_mask"][..., None] == 0, torch.nan), attention)
    if "pythia" in site.parts.source:  # Its MLP runs beside the attention, and not after it.
        site.change_output(lambda output: output.masked_fill(seen["attention_mask"][..., None] == 0, torch.nan))
    site.change_output(lambda output: output * (output.abs().amax() / output.abs().amax()))


@bug("a stage's own layer numbers", lambda parts: parts.down if parts.layers == "model.layers" else None, feed="stages")
@bug("output x 1.25", last_linear, "constant_scale")
def scaled_output(site):
    site.change_output(lambda output: output * 1.25)


@bug("output x 1.03", lambda parts: parts.projections[0], "constant_scale")
def slightly_scaled(site):
    site.change_output(lambda output: output * 1.03)


@bug("all-reduce done twice", last_linear, "doubled_reduction", is_sharded=True)
def double_reduction(site):
    site.change_output(lambda output: site.group.all_reduce(site.rank, output))


@bug("one rank's norm differs", "norm", "different_weights", is_sharded=True)
def unequal_norm(site):
    if site.rank == 1:
        site.change_weight(lambda weight: weight * (1 + 0.05 * torch.linspace(-1, 1, len(weight))))


@bug("softmax scale x 1.15", "attention")
def softmax_scale(site):
    site.module.scaling *= 1.15


@bug("another activation", "activation")
def another_activation(site):
    is_silu = "silu" in type(site.module).__name__.lower()
    site.module.forward = torch.nn.functional.gelu if is_silu else torch.nn.functional.silu


@bug("activations through fp8", "mlp", "lost_precision")
def through_fp8(site):
    site.change_output(lambda output: output.clamp(-448, 448).to(torch.float8_e4m3fn).to(output.dtype))


@bug("weights in 4 bits", last_linear)
def coarse_weights(site):
    def quantize(weight):
        step = weight.abs().amax(1, keepdim=True) / 7
        return (weight / step).round() * step

    site.change_weight(quantize)


@bug("a stale token", "attention_out")
def stale_token(site):
    site.change_output(lambda output: output.index_copy(1, torch.tensor([TOKEN]), output[:, TOKEN - 1 : TOKEN]))


@bug("last 8 channels dropped", lambda parts: (parts.ups or parts.projections)[0])
def dropped_tail(site):
    site.change_output(lambda output: torch.cat([output[..., :-8], 0 * output[..., -8:]], -1))


@bug("residual x 0.9", lambda parts: "")
def leaky_residual(site):
    site.module.register_forward_hook(lambda module, args, output: output - 0.1 * args[0])
