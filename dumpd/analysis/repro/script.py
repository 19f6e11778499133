"""Runs one module alone, and checks its result against that of a good run.

It exits 1 while the result differs, 0 once it agrees, and 2 if the module cannot be run. The module's code is imported
anew each time, so mend that and run this again. Beside this file lie:

    case.json   the model and the module, the fault, and the tolerance
    weights.pt  the module's weights and buffers, but for those that come from the model
    calls.pt    each call's arguments and expected result. It is a pickle, so trust it as you would this script
"""

import argparse
import contextlib
import json
import math
import pkgutil
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

HERE = Path(__file__).resolve().parent


def build_model(case: dict[str, Any]) -> Any:
    if case["class"] is None:
        sys.path.append(case["import_from"])
        found = pkgutil.resolve_name(case["model"])
        return found if isinstance(found, nn.Module) else found()
    import transformers

    maker, attention = getattr(transformers, case["class"]), {"attn_implementation": case["attention"]}
    if case["needs_checkpoint"]:
        return maker.from_pretrained(case["model"], dtype=torch.float32, **attention)
    config = transformers.AutoConfig.from_pretrained(
        case["model"] if Path(case["model"]).is_dir() else HERE, **attention
    )
    # No weight takes memory, and the model's code still computes its buffers.
    with nn.modules.module.register_module_parameter_registration_hook(without_memory):
        return maker(config)


def without_memory(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
    return nn.Parameter(weight.to("meta"), weight.requires_grad)


def load_weights(module: nn.Module, weights: dict[str, Tensor], from_model: list[str]) -> None:
    """Those in `from_model` stay as the model builds them, so that a fix to them shows."""
    for name, own in (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)):
        if (saved := weights.get(name)) is not None:
            value = own.detach().to(saved) if name in from_model else saved
            path, _, key = name.rpartition(".")
            is_parameter = isinstance(own, nn.Parameter)
            setattr(module.get_submodule(path), key, nn.Parameter(value, False) if is_parameter else value)


def run(module: nn.Module, calls: list[dict[str, Any]], device: str, autocast: str | None) -> list[dict[str, Tensor]]:
    """Gives the results that each call has an expected value for. A cache that one returns goes to the next."""
    precision = torch.autocast(torch.device(device).type, getattr(torch, autocast)) if autocast else None
    results, caches = [], dict[type, Any]()
    for call in calls:
        with torch.no_grad(), precision or contextlib.nullcontext():
            result = module(*call["args"], **{key: caches.get(type(it), it) for key, it in call["kwargs"].items()})
        if isinstance(result, Mapping):
            caches = {type(it): it for it in result.values() if "Cache" in type(it).__name__}
        # A later call may write into the same memory.
        results.append({name: member_of(result, name.split(".")[1:]).clone() for name in call["expected"]})
    return results


def member_of(value: Any, keys: list[str]) -> Any:
    for key in keys:
        if isinstance(value, Mapping):
            value = {str(name): member for name, member in value.items()}[key]
        else:
            value = value[int(key)] if key.isdecimal() else getattr(value, key)
    return value


def error_of(result: Tensor, expected: Tensor, checked: Tensor) -> float:
    """The relative L2 error of the worst row. `checked` leaves out what the good run lacks, such as padding."""
    if result.shape != expected.shape:
        return math.inf
    is_off = checked & (result != expected) & ~(result.isnan() & expected.isnan())
    if not (is_off.any() and expected.is_floating_point()):
        return math.inf if is_off.any() else 0.0
    errors = torch.atleast_1d(torch.where(is_off, result.double() - expected.double(), 0)).norm(dim=-1)
    sizes = torch.atleast_1d(torch.where(checked & expected.isfinite(), expected.double(), 0)).norm(dim=-1)
    # A row that is nearly zero is held to the size of the others.
    return float((errors / sizes.clamp(min=max(float(sizes.mean()) / 10, 1e-300))).nan_to_num(math.inf, math.inf).max())


def main() -> int:
    case = json.loads((HERE / "case.json").read_text("utf-8"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if case["ran_on_cuda"] and torch.cuda.is_available() else "cpu")
    parser.add_argument("--tolerance", type=float, default=case["tolerance"])
    options = parser.parse_args()

    module = build_model(case).get_submodule(case["module"]).eval()
    load_weights(module, torch.load(HERE / "weights.pt", options.device, weights_only=True), case["from_model"])
    worst, where = -1.0, ""
    calls = torch.load(HERE / "calls.pt", options.device, weights_only=False)
    for call, results in zip(calls, run(module, calls, options.device, case["autocast"]), strict=True):
        for name, result in results.items():
            if (error := error_of(result, *call["expected"][name])) > worst:
                worst, where = error, f"{name} of step {call['step']}"
    differs = worst > options.tolerance
    print(
        f"{case['module'] or 'The model'} {'differs from' if differs else 'agrees with'} the baseline: its worst "
        f"token has a relative L2 error of {worst:.2g}, in {where}, where {options.tolerance:.2g} is allowed."
    )
    return int(differs)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:
        traceback.print_exc()
        sys.exit(2)
