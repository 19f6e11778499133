"""Pairs implementations that others wrote, on published weights: timm's, peft's, and an export in ONNX Runtime.

Each is compared as it is, and then with one weight changed. It exits 1 if a verdict or a cause is wrong.
"""

import copy
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download

import dumpd
from tests.support.captures import new_folder, recorded

TEXT = "A column's values over the tokens identify it, so two programs that compute one model need share no names."


def vit(folder):
    import timm

    theirs = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    own = timm.create_model("vit_base_patch16_224").eval()
    by_shape = {}
    for name, weight in theirs.state_dict().items():
        by_shape.setdefault(_role_in_vit(name), []).append(weight)
    own.load_state_dict({name: torch.cat(by_shape[name]) for name in own.state_dict()})
    for norm in (each for each in own.modules() if isinstance(each, torch.nn.LayerNorm)):
        norm.eps = theirs.config.layer_norm_eps
    image = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    baseline = recorded(folder, theirs, image)
    yield "timm's ViT-B/16", baseline, recorded(folder, own, image), None
    own.blocks[5].attn.scale *= 1.02
    own.blocks[5].attn.fused_attn = False
    yield "with a softmax scale 2% off", baseline, recorded(folder, own, image), "blocks.5.attn"


def _role_in_vit(name):
    """timm's name for one of transformers' weights. The queries', keys' and values' have the same."""
    words = {"cls_token": "cls_token", "position_embeddings": "pos_embed", "projection": "patch_embed.proj"}
    words |= {"q_proj": "attn.qkv", "k_proj": "attn.qkv", "v_proj": "attn.qkv", "o_proj": "attn.proj"}
    words |= {"layernorm_before": "norm1", "layernorm_after": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}
    words |= {"layernorm": "norm", "classifier": "head"}
    parts = name.split(".")
    layer = "".join(f"blocks.{each}." for each in parts if each.isdecimal())
    return (
        layer
        + next(words[each] for each in parts if each in words)
        + f".{parts[-1]}" * (parts[-1] in ("weight", "bias"))
    )


def exported(folder):
    name = "all-MiniLM-L6-v2"
    theirs = transformers.AutoModel.from_pretrained(f"sentence-transformers/{name}", add_pooling_layer=False).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(f"sentence-transformers/{name}")(TEXT, return_tensors="pt")
    baseline, model = (
        recorded(folder, theirs, **inputs),
        onnx.load(hf_hub_download(f"Xenova/{name}", "onnx/model.onnx")),
    )
    results = {each.name for each in model.graph.output}
    made = [output for node in model.graph.node for output in node.output]
    model.graph.output.extend(onnx.ValueInfoProto(name=each) for each in made if each not in results)

    def saved():
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        arrays = session.run(made, {key: value.numpy() for key, value in inputs.items()})
        np.savez(file := new_folder(folder).with_suffix(".npz"), **dict(zip(made, arrays, strict=True)))
        return dumpd.load(file)

    yield "MiniLM's ONNX export, every node saved", baseline, saved(), None
    bias = next(each for each in model.graph.initializer if each.name == "encoder.layer.3.intermediate.dense.bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) * np.float32(1.01), bias.name))
    yield "with a bias 1% off", baseline, saved(), "/encoder/layer.3/intermediate/dense/Add_output_0"


def adapted(folder):
    import peft

    name = "distilbert/distilgpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    own = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), config).eval()
    baseline = recorded(folder, copy.deepcopy(own).merge_and_unload(), input_ids=ids)
    yield "DistilGPT2 in peft's LoRA, against merged", baseline, recorded(folder, own, input_ids=ids), None
    own.get_submodule(path := "base_model.model.transformer.h.2.attn.c_attn").scaling["default"] *= 2
    yield "with one adapter's scale doubled", baseline, recorded(folder, own, input_ids=ids), path


def main():
    # timm imports torchvision, which is installed without its kernels, since they fit only one build of torch.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    wrong = 0
    print("| Port | Paired | Verdict | Cause |")
    for cases in (each for each in (vit, exported, adapted) if each.__name__ in sys.argv or not sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            for label, baseline, target, expected in cases(Path(scratch)):
                summary = dumpd.compare(baseline, target)
                found = summary.cause and (summary.cause.module or summary.cause.name)
                print(f"| {label} | {summary.pairs.found} of {summary.pairs.total} | {summary.verdict} | {found} |")
                if (found, summary.verdict) != (expected, "diverged" if expected else "match"):
                    wrong += 1
                    print(summary)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
