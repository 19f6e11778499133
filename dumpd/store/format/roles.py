"""The names under which models and engines pass what tells tokens apart."""

import re

from dumpd.store.format.records import Entry, Role

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("input_ids", "token_ids", "decoder_input_ids"), "token_ids"),
    **dict.fromkeys(("positions", "position_ids", "cache_position", "decoder_position_ids"), "positions"),
    **dict.fromkeys(("seq_lens", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv"), "bounds"),
    **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k", "attention_mask", "qkv_format"), "bounds"),
    **dict.fromkeys(
        ("cu_seqlens_q_padded", "cu_seqlens_kv_padded", "logit_owners", "decoder_attention_mask"), "bounds"
    ),
    **dict.fromkeys(("rids", "request_ids", "req_pool_indices"), "requests"),
}
ROLE_NAMES = tuple(_ROLES)
_HEAD = re.compile(r"(^|[._])(lm_head|logits|embed_out|output_layer)")
_ADDRESSES = re.compile(r"mask|cache|slot|_loc|(read|write)_index|block_table|seq_idx|to_keep|return_dict|qkv_format")


def is_a_setting(entry: Entry) -> bool:
    """An argument that says how to run a batch, and carries none of the model's values."""
    if entry.kind != "input" or entry.dropped:
        return False
    is_float = (entry.dtype or "").startswith(("float", "bfloat", "complex"))
    return not is_float or "mask" in _argument_of(entry)


def is_an_address(entry: Entry) -> bool:
    """An argument that says where in a batch or a cache its tokens lie."""
    return is_a_setting(entry) and _ADDRESSES.search(_argument_of(entry)) is not None


def is_of_head(entry: Entry) -> bool:
    """An engine gives such a tensor a row only for each token that it samples from."""
    return entry.layer_id is None and _HEAD.search(entry.name) is not None


def last_word(name: str) -> str:
    return name.rpartition(".")[2]


def role_by_name(name: str) -> Role | None:
    return _ROLES.get(last_word(name))


def _argument_of(entry: Entry) -> str:
    return (entry.alias or entry.name).rpartition("input")[2]
