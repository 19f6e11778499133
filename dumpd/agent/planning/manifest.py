"""Describes a rank and its set-up, so that a report can say how two runs differ."""

import contextlib
import platform
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from dumpd.agent.runtime import adapters
from dumpd.agent.runtime.module_state import attributes_of, tensors_of
from dumpd.agent.runtime.quantized_inputs import may_quantize_inputs
from dumpd.agent.runtime.sites import Site
from dumpd.agent.runtime.torch_private_autograd import computing_dtypes
from dumpd.agent.staging.snapshot import dtype_name
from dumpd.protocol.messages import RELEASE, Identity
from dumpd.protocol.settings import Settings
from dumpd.store.format.records import FORMAT_VERSION, Manifest, ModuleInfo

_LIBRARIES = ("transformers", "vllm", "sglang", "megatron.core", "triton", "flash_attn")


def build_manifest(identity: Identity, settings: Settings, sites: list[Site], selected: list[Site]) -> Manifest:
    # An attribute may hold something of an earlier request, such as its length or its last token.
    with_attributes = set(selected if settings.request_id is None else ())
    return Manifest(
        format=FORMAT_VERSION,
        created=time.time(),
        settings=settings.model_dump(exclude={"enable"}),
        setup=_setup(sites[0].module if sites else None) | ({"forced_eager": True} if settings.eager else {}),
        modules=[_described(site, has_attributes=site in with_attributes) for site in sites],
        engine=adapters.engine_of([site.module for site in sites]),
        **_origin(sites),
        **identity.model_dump(),
    )


def _origin(sites: list[Site]) -> dict[str, Any]:
    """Reads transformers' config, which the models of vLLM and SGLang hold too."""
    with contextlib.suppress(Exception):  # Any object may be called a config.
        for site in sites:
            if (name := getattr(vars(site.module).get("config"), "name_or_path", None)) and isinstance(name, str):
                return {"model": name, "cwd": str(Path.cwd())}
    return {}


def _described(site: Site, *, has_attributes: bool) -> ModuleInfo:
    weights = {each.key: each.shape for each in tensors_of(site.module) if not each.is_buffer}
    attributes = attributes_of(site.module) if has_attributes else {}
    return replace(site.info, weights=weights, attributes=attributes, may_quantize=may_quantize_inputs(site.module))


def _setup(model: Any) -> dict[str, Any]:
    probes: dict[str, Callable[[], Any]] = {
        "dumpd": lambda: RELEASE,
        "python": platform.python_version,
        "torch": lambda: str(torch.__version__),
        **{name: _version_of(name) for name in _LIBRARIES},
        "devices": lambda: sorted({weight.device.type for weight in model.parameters()}),
        "dtypes": lambda: _dtypes_by_share(model),
        "buffer_dtypes": lambda: sorted(
            {dtype_name(each.dtype) for each in model.buffers() if each.is_floating_point()}
        ),
        "training": lambda: bool(model.training),
        "attention": lambda: str(model.config._attn_implementation),
        "causal": lambda: _is_causal(model),
        "deterministic": torch.are_deterministic_algorithms_enabled,
        "tf32_matmul": lambda: _allows_tf32(torch.backends.cuda.matmul),
        "tf32_convolution": lambda: _allows_tf32(getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)),
    }
    setup = {}
    for key, probe in probes.items():
        # A probe fails where the model or the torch release lacks what it asks for.
        with contextlib.suppress(Exception):
            setup[key] = probe()
    return setup


def _dtypes_by_share(model: Any) -> list[str]:
    elements, cast = Counter[str](), computing_dtypes(model)
    for weight in model.parameters():
        elements[dtype_name(cast.get(id(weight), weight.dtype))] += weight.numel()
    return [dtype for dtype, _ in elements.most_common()]


def _is_causal(model: Any) -> bool:
    """Reads the flag `is_causal` that transformers' attention modules have. It raises if no module has one."""
    flags = (vars(module).get("is_causal") for module in model.modules())
    return max(flag for flag in flags if isinstance(flag, bool))


def _version_of(library: str) -> Callable[[], str]:
    return lambda: str(sys.modules[library].__version__)


def _allows_tf32(backend: Any) -> bool:
    # Once the newer setting has been used, reading the older one raises.
    precision = getattr(backend, "fp32_precision", None)
    return bool(backend.allow_tf32 if precision is None else precision == "tf32")
