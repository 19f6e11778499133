"""Small models in the form that engines load, and traffic for their OpenAI-style servers."""

import contextlib
import threading

import httpx
import torch

from tests.support.processes import wait_until

# Making a client takes longer than a small model takes to answer. A kept connection could be closed as it is reused.
_client = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def save_model(folder, family, **options):
    """Its tokenizer reads the word `t5` as token 5."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    shared = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": 255, "initializer_range": 0.08}
    if family == "gpt2":
        sizes = {"n_layer": 3, "n_embd": 256, "n_head": 4, "n_positions": 256}
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
        sizes |= {"num_hidden_layers": 3, "max_position_embeddings": 256, "head_dim": 64}
    if "moe" in family:
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = transformers.AutoConfig.for_model(family, **sizes, **shared, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("proj.bias"):  # It starts as zeros, which would hide one that is added twice.
            weight.data.normal_(std=0.1)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"t{number}": number for number in range(256)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t255").save_pretrained(folder)
    return folder


def save_eagle(folder, target):
    """A draft model of one layer, which has no embedding or head and so shares its target's."""
    import transformers
    from safetensors.torch import save_file

    config = transformers.AutoConfig.from_pretrained(target, num_hidden_layers=1)
    config.save_pretrained(folder)
    layer = transformers.AutoModel.from_config(config).layers.state_dict(prefix="layers.")
    del layer["layers.0.input_layernorm.weight"]
    save_file({**layer, "fc.weight": torch.eye(config.hidden_size).repeat(1, 2)}, f"{folder}/model.safetensors")
    return folder


def load_model(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def complete(url, model, tokens, count, request_id=None, **options):
    """The tokens that greedy decoding adds."""
    body = {"model": str(model), "prompt": " ".join(f"t{each}" for each in tokens), "max_tokens": count}
    headers = {"X-Request-Id": request_id} if request_id else {}
    answer = _client.post(f"{url}/v1/completions", json={**body, "temperature": 0, **options}, headers=headers)
    assert answer.is_success, answer.text
    return [int(number) for number in answer.json()["choices"][0]["text"].replace("t", " ").split()]


@contextlib.contextmanager
def other_users(url, model):
    """Gives the answers that they have had so far."""
    stopping, answers = threading.Event(), []

    def keep_asking(first):
        while not stopping.is_set():
            answers.append(complete(url, model, range(first, first + 9), 12))

    threads = [threading.Thread(target=keep_asking, args=(first,)) for first in (200, 220)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: answers, timeout=300)
        yield answers
    finally:
        stopping.set()
        for thread in threads:
            thread.join()


def tokens_of(capture):
    name = next(name for name in ("input.input_ids", "input.0") if name in capture.names())
    return [
        token for step in range(capture.steps) for token in capture.tensor(name, step=step, rank=0).flatten().tolist()
    ]
