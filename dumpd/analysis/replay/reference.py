"""Loads the model that a capture is replayed on, and gives it the capture's weights in high precision."""

import importlib
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import first_line
from dumpd.store.format.dtypes import epsilon
from dumpd.store.format.records import Manifest

_FACTORY = re.compile(r"([^\W\d][\w.]*):([^\W\d][\w.]*)")
_FORMS = "Give a hub id, a folder that transformers saved, or package.module:factory."


def load_reference(name: str, manifest: Manifest) -> nn.Module:
    try:
        model = _from_factory(*factory) if (factory := factory_of(name)) else _from_transformers(name, manifest)
    except InvalidValueError:
        raise
    except Exception as error:
        reason = first_line(error)
        raise InvalidValueError(
            f"The reference {name!r} cannot be loaded: {type(error).__name__}: {reason}. {_FORMS}"
        ) from None
    if not isinstance(model, nn.Module):
        raise InvalidValueError(f"{name} returned a {type(model).__name__}. It must return a torch.nn.Module.")
    return model


def factory_of(name: str) -> tuple[str, str] | None:
    """The module and the attribute, unless the name is a hub id or a folder."""
    return (found[1], found[2]) if (found := _FACTORY.fullmatch(name)) and not Path(name).exists() else None


def weights_dtype(manifest: Manifest) -> torch.dtype:
    """The floating dtype of most of the captured model's weights.

    8-bit weights count as bfloat16, which they compute in.
    """
    name = next(filter(epsilon, manifest.setup.get("dtypes", ())), "float32")
    dtype: torch.dtype = torch.bfloat16 if name.startswith("float8") else getattr(torch, name)
    return dtype


def mixes_dtypes(manifest: Manifest) -> bool:
    return len(list(filter(epsilon, manifest.setup.get("dtypes", ())))) > 1


def hold_in(model: nn.Module, dtype: torch.dtype, manifest: Manifest) -> None:
    """Rounds the weights to the capture's dtype, and then holds them in `dtype`.

    So their rounding is no module's error.
    """
    captured, setup = weights_dtype(manifest), manifest.setup
    # A model that mixes dtypes keeps its small weights in the finer one.
    is_mixed = mixes_dtypes(manifest)
    rounds_buffers = setup.get("buffer_dtypes") == [str(captured).removeprefix("torch.")]
    for weight in (each for each in model.parameters() if each.is_floating_point()):
        weight.data = (weight.data if is_mixed and weight.ndim < 2 else weight.data.to(captured)).to(dtype)
    for buffer in (each for each in model.buffers() if each.is_floating_point()):
        precise = torch.promote_types(dtype, torch.float32)
        buffer.data = buffer.data.to(captured).to(dtype) if rounds_buffers else buffer.data.to(precise)
    model.eval()


def _from_factory(module: str, path: str) -> object:
    found: Any = importlib.import_module(module)
    for attribute in path.split("."):
        found = getattr(found, attribute)
    return found if isinstance(found, nn.Module) else found()


def _from_transformers(name: str, manifest: Manifest) -> object:
    try:
        import transformers
    except ImportError:
        raise InvalidValueError(f"Loading {name!r} needs transformers. Run: pip install transformers") from None
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # The captured class decides the modules' paths, where it is one of this model's.
    classes = (
        getattr(transformers, each, None)
        for each in (*(m.module_class for m in manifest.modules[:1]), *(config.architectures or ()))
    )
    fitting = (each for each in classes if getattr(each, "config_class", None) is type(config))
    maker: Any = next(fitting, transformers.AutoModel)
    # Eager attention rounds its scores, which a rerun in the capture's dtype has to show.
    attention = {"attn_implementation": "eager"} if manifest.setup.get("attention") == "eager" else {}
    return maker.from_pretrained(name, dtype=torch.float32, trust_remote_code=False, **attention)
