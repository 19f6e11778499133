"""Shrinks any family's default config, by the names that transformers gives to sizes."""

import copy
import dataclasses
import re

from transformers import PreTrainedConfig

from tests.support.zoo.overrides import OVERRIDES

WIDTH, HEADS, HEAD, VOCABULARY, IMAGE, PATCH = 128, 4, 32, 320, 64, 16
FIRST_SPECIAL = 280
"""Special tokens are moved to here and above, so that a prompt can avoid them."""

_DEPTH = re.compile(
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth|num_blocks|num_layers_per_stack|(en|de)coder_num_\w*layers"
)
# The first pattern that fits a name gives the most that its value may be.
_CEILINGS = {
    r".*vocab_size.*|.*_group_vocab": VOCABULARY,
    r"attention_hidden_size": 2 * WIDTH,
    r"hidden_size_per_layer_input|.*_rank|router_hidden_size": 32,
    r"mamba_(d_head|head_?dim)": 2 * WIDTH // 8,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(ssm_)?state_size|mamba_d_state": 16,
    r"qk_rope_head_dim|rotary_dim": HEAD // 2,
    r"qk_head_dim": HEAD + HEAD // 2,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|query_pre_attn_scalar": HEAD,
    r".*(key_value|kv|key)_heads|num_query_groups": 2,
    r".*heads|n_head|num_attention_heads_per_layer": HEADS,
    r"(moe|expert|share).*_(intermediate_size|hidden_size|dim)": 64,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|[dn]_inner|mlp_dim|feed_forward_size": 192,
    r"hidden_dim": 192,
    r".*hidden_size.*|d_model|n_embd|dim|.*emb(ed|edding)?_(dim|size)|word_embed_proj_dim|lru_width": WIDTH,
    r"(projection|output|projector_\w+|adapter_out|vision_output)_(dim|size)|pooler_output_size": WIDTH,
    r".*shared_experts": 1,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|n_group|num_expert_group|n_groups|o_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|attn_layer_offset|num_sparse_\w+_layers": 1,
    r".*_experts": 8,
    r"zero_expert_num|index_block_size|index_kpool|index_num_(local|sink)_tokens|index_compression|local_radius": 4,
    r"index_topk_blocks|attn_layer_period|(en|de)coder_sparse_step|.*attn_every_n_layers|layer_group_size": 2,
    r"index_topk|indexer_budget|sliding_window(_size)?|attention_window(_size)?|local_attention": 12,
    r"attention_chunk_size|(mamba_)?chunk_size|keep_window_size": 16,
    r"num_kv_shared_layers": 0,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|original_max_position_embeddings": 256,
    r"ngram_vocab_size_base": VOCABULARY,
    r"max_source_positions": 32,
    r"image_size": IMAGE,
    r"(mm_tokens_per_image|image_seq_length|num_patches|num_image_tokens)": (IMAGE // PATCH) ** 2,
    r"window_size": 8,
}
# Left unset by some families, whose models then fail or lose what makes them special.
_FILLED = {
    "vocab_size": VOCABULARY,
    "head_dim": HEAD,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "indexer_n_heads": HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
_TOKEN = re.compile(r".*token_(id|index)|.*_(start|end|patch|newline)_id")


def small_configs(config_class, depth, **settings):
    """Makers of configs, the most faithful first. Families tie their sizes together in ways that no name shows."""
    for rederive in (False, True):
        for grouped in (True, False):
            shrinker = _Shrinker(depth, rederive, grouped)
            yield lambda shrinker=shrinker: shrinker.shrink(config_class(), **settings)


@dataclasses.dataclass
class _Shrinker:
    depth: int
    rederive: bool
    """Leaves to the config whatever it works out by itself."""
    grouped: bool
    """Keeps fewer heads for keys than for queries."""
    tokens: dict = dataclasses.field(default_factory=dict)

    def shrink(self, config, **settings):
        fields = {field.name: field.default for field in dataclasses.fields(config) if field.init}
        old = {name: value for name, value in vars(config).items() if not name.startswith("_")}
        layers = {value for name, value in old.items() if _DEPTH.fullmatch(name) and type(value) is int}
        new = {}
        for name, value in old.items():
            is_derived = fields.get(name) is None and not isinstance(value, PreTrainedConfig | dict)
            small = self._value(name, copy.deepcopy(value), layers)
            is_kept = not (is_derived and self.rederive and not _TOKEN.fullmatch(name))
            if is_kept and (name in fields or small != value):
                new[name] = small
        if "num_key_value_heads" in new and (not self.grouped or "kv_lora_rank" in new):
            new["num_key_value_heads"] = min(HEADS, old.get("num_attention_heads", HEADS))
        if "is_decoder" not in old:
            settings.pop("is_decoder", None)
        if "window_size" in new and "spatial_merge_size" in new:  # This one is in pixels.
            new["window_size"] = IMAGE // 2
        _fit_rope_sections(new, "mrope_section" in (config.ignore_keys_at_rope_validation or ()))
        override = OVERRIDES.get(config.model_type, lambda depth: {})
        return type(config)(**{**new, **settings, **override(self.depth)})

    def _value(self, name, value, layers):
        if isinstance(value, PreTrainedConfig):
            return self.shrink(value)
        if value is None:
            return _FILLED.get(name)
        if type(value) is int:
            return self._number(name, value)
        if not isinstance(value, list | tuple) or not value:
            return value
        if name == "depths":
            return [min(each, max(1, self.depth // len(value))) for each in value]
        if name == "hidden_sizes":
            return [max(32, each * 256 // max(*value, 256)) for each in value]
        if len(value) in layers:
            value = _each_kind(value, self.depth)
        elif re.search(r"layers?(_ids|_indices)?$|_idxs$|_indexes$", name) and all(type(n) is int for n in value):
            return sorted({min(n * self.depth // max(layers or {max(value) + 1}), self.depth - 1) for n in value})
        is_size = re.search(r"intermediate_size|per_layer|token_id|image_size", name)
        return [self._number(name, each) if is_size and type(each) is int else each for each in value]

    def _number(self, name, value):
        if _DEPTH.fullmatch(name):
            return self.depth
        if _TOKEN.fullmatch(name):
            return value if value < 4 else self.tokens.setdefault(value, FIRST_SPECIAL + len(self.tokens))
        if name == "patch_size":
            return PATCH if value >= 14 else value
        if name == "vocab_size":
            return VOCABULARY
        return min(value, next((most for pattern, most in _CEILINGS.items() if re.fullmatch(pattern, name)), value))


def _each_kind(layers, depth):
    """A list with an entry for each layer, at another depth, in which the rarer kinds still appear."""
    kept = [layers[at % len(layers)] for at in range(depth)]
    for kind in layers:
        spare = [at for at, each in enumerate(kept) if kept.count(each) > 1]
        if kind not in kept and spare:
            kept[spare[-1]] = kind
    return kept


def _fit_rope_sections(values, is_multimodal):
    """Multimodal rotary embeddings share a head's frequencies among time, height and width."""
    rope = values.get("rope_parameters")
    # Where a config names no sections, the model has some for its full size.
    if isinstance(rope, dict) and ("mrope_section" in rope or (is_multimodal and "rope_theta" in rope)):
        pairs = values.get("qk_rope_head_dim", int(HEAD * rope.get("partial_rotary_factor", 1))) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
