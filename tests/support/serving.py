"""Ways to serve transformers' models, and small models of the families that need them."""

import contextlib

import torch
import transformers

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE_TOKEN = 255
_SETTINGS = {
    "mistral": {"sliding_window": 6},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "head_dim": 16,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "rwkv": {"attention_hidden_size": 64, "context_length": 64},
}


def causal(kind, attention="eager", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **HEADS, **_SETTINGS.get(kind, {}), **settings})
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()


def whisper():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 12, "init_std": 0.1}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 128}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **tokens)).eval()


def llava():
    """An image has 5 rows in its tower, and stands for 4 tokens."""
    torch.manual_seed(0)
    tower = transformers.CLIPVisionConfig(**SIZES, num_attention_heads=4, image_size=16, patch_size=8)
    text = transformers.LlamaConfig(**SIZES, **HEADS)
    config = transformers.LlavaConfig(vision_config=tower, text_config=text, image_token_index=IMAGE_TOKEN)
    return transformers.LlavaForConditionalGeneration(config).eval()


def qwen2_vl():
    """Its tower has one row for each patch of all images, and its positions have three axes."""
    torch.manual_seed(0)
    tower = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
    text = {
        **SIZES,
        **HEADS,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
    }
    config = transformers.Qwen2VLConfig(vision_config=tower, text_config=text, image_token_id=IMAGE_TOKEN)
    return transformers.Qwen2VLForConditionalGeneration(config).eval()


def prompt(length, seed=0):
    return torch.randint(3, 250, (length,), generator=torch.Generator().manual_seed(seed))


def padded(*sequences, side="left"):
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def generated(model, count, *args, **inputs):
    """Returns the sequences with `count` greedy tokens more."""
    settings = {
        "max_new_tokens": count,
        "min_new_tokens": count,
        "do_sample": False,
        "suppress_tokens": [0, IMAGE_TOKEN],
    }
    return transformers.GenerationMixin.generate(model, *args, **inputs, **settings)


def decoded(ids, first, positions=None):
    """A run that feeds `first` tokens, and then one at a time, with no mask. `positions` maps the right ones."""

    def run(model):
        state, rows = {}, ids.reshape(-1, ids.shape[-1])
        for start, end in zip([0, *range(first, rows.shape[1])], range(first, rows.shape[1] + 1), strict=True):
            given = {"position_ids": positions(torch.arange(start, end))[None]} if positions else {}
            state = dict(model(rows[:, start:end], **state, **given, use_cache=True))
            del state["logits"]

    return run


@contextlib.contextmanager
def scaled(model, path, calls=None, factor=1.3):
    """A bug in a module's first result, in those of its calls."""
    count = -1

    def change(module, args, output):
        nonlocal count
        if calls is None or (count := count + 1) in calls:
            return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor
        return None

    with model.get_submodule(path).register_forward_hook(change):
        yield model
