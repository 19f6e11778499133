"""Settings for the families that the general rules cannot shrink, or whose defaults turn off what is special."""


def _in_turn(depth, *kinds):
    return [kinds[at % len(kinds)] for at in range(depth)]


def _swin(depth):
    # Every second block of a stage shifts its windows.
    stages = [max(2, depth // 3)] * 3
    return {"embed_dim": 32, "depths": stages, "num_heads": [1, 2, 4], "window_size": 4, "out_features": None}


def _zamba(depth):
    # Layers share one attention block, which takes the embeddings beside the hidden states.
    kinds = _in_turn(max(depth, 4), "linear_attention", "hybrid")
    return {"num_hidden_layers": len(kinds), "layers_block_type": kinds, "num_key_value_heads": 4}


OVERRIDES = {
    "bamba": lambda depth: {"attn_layer_indices": list(range(1, depth, 2))},
    "dbrx": lambda depth: {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": lambda depth: {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}
    },
    "donut-swin": _swin,
    "dory": lambda depth: {
        "num_hidden_layers": 2 * depth,
        "layer_types": _in_turn(2 * depth, "sliding_attention", "mlp", "full_attention", "mlp"),
        "initializer_range": 0.1,  # Its scales start at this, and smaller ones would be taken for layer scales.
        "n_input_layers": 2,
        "n_recurrent_layers": max(2, 2 * depth - 4),
        "n_output_layers": 2 * (depth > 2),
    },
    "dots3_note_text": lambda depth: {"per_layer_config": {}, "head_dim": 48},
    "esm": lambda depth: {"pad_token_id": 1},
    "falcon_h1": lambda depth: {"mamba_d_head": 32},
    "gpt_neo": lambda depth: {"attention_types": [[["global", "local"], depth // 2]]},
    "granitemoehybrid": lambda depth: {"layer_types": _in_turn(depth, "linear_attention", "full_attention")},
    "hunyuan_v1_moe": lambda depth: {"num_experts": 8, "moe_topk": 2},
    "kolibri1_1": lambda depth: {
        "layer_types": _in_turn(depth, "sliding_attention", "indexed_attention"),
        "index_layers": list(range(1, depth, 2)),
        "kv_source_layers": list(range(depth)),
        "mlp_only_layers": [0],
        "index_num_heads": 2,
    },
    "lfm2": lambda depth: {"layer_types": _in_turn(depth, "conv", "full_attention"), "full_attn_idxs": None},
    "lfm2_moe": lambda depth: {"layer_types": _in_turn(depth, "conv", "full_attention")},
    "longcat_flash": lambda depth: {"head_dim": 16},
    "mamba2": lambda depth: {"num_heads": 8},
    "reformer": lambda depth: {
        "axial_pos_embds_dim": (32, 96),
        "axial_pos_shape": (16, 16),
        "attn_layers": ["local"] * depth,
        "local_attn_chunk_length": 8,
    },
    "swin": _swin,
    "swinv2": _swin,
    "xmod": lambda depth: {"default_language": "en_XX"},
    "zamba": _zamba,
    "zamba2": _zamba,
}
