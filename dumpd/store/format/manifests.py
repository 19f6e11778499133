"""Reads a rank's manifest, and checks it once, so that no later reader meets a value that it cannot use."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from dumpd.protocol.names import MAX_RANKS
from dumpd.store.format.files import damaged, read_versioned
from dumpd.store.format.records import MANIFEST_FILE, Manifest


class _Settings(msgspec.Struct):
    """The settings that readers use. Others are left as they are, since a later release may add some."""

    filter: str | None = None
    steps: Annotated[int, msgspec.Meta(gt=0)] | None = None
    ranks: list[Annotated[int, msgspec.Meta(ge=0)]] | None = None
    mode: str = "tensors"
    grads: bool = False
    params: bool = False
    ops: bool = False
    trigger: dict[str, Any] | None = None
    request_id: str | None = None


class _Setup(msgspec.Struct):
    """The facts of the set-up that readers use. Others are only shown."""

    devices: list[str] = []
    dtypes: list[str] = []
    buffer_dtypes: list[str] = []
    training: bool = False
    causal: bool = False
    tf32_matmul: bool = False


class _OpenFields(msgspec.Struct):
    settings: _Settings
    setup: _Setup


def read_manifest(folder: Path) -> Manifest:
    """`folder` is a rank's. Raises an error that names the file if the manifest is damaged."""
    manifest = read_versioned(path := folder / MANIFEST_FILE, Manifest)
    try:
        msgspec.convert({"settings": manifest.settings, "setup": manifest.setup}, _OpenFields)
        _check_place(manifest)
        _check_modules(manifest)
    except ValueError as error:
        raise damaged(path, error) from None
    # The first release did not record the engine. Only the two serving engines' models have a `logits_processor`.
    if manifest.engine is None and any(module.path == "logits_processor" for module in manifest.modules):
        manifest.engine = "sglang" if "sglang" in manifest.setup else "vllm"
    return manifest


def _check_place(manifest: Manifest) -> None:
    for index, size in ((manifest.rank, manifest.size), *manifest.parallel.values()):
        if not 0 <= index < size <= MAX_RANKS:
            raise ValueError(f"no rank can be number {index} of {size}")


def _check_modules(manifest: Manifest) -> None:
    for module in manifest.modules:
        # Otherwise a walk up the tree might never end.
        if module.parent is not None and len(module.parent) >= len(module.path):
            raise ValueError(f"the module {module.path[:80]!r} does not lie inside its parent")
        if any(size < 0 for shape in module.weights.values() for size in shape):
            raise ValueError(f"a weight of the module {module.path[:80]!r} has a negative size")
