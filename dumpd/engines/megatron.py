"""The adapter for Megatron-Core."""

import sys
from collections.abc import Mapping
from typing import Any

from dumpd.engines.adapter import Adapter

_AXES = {
    "tp": "tensor_model_parallel",
    "pp": "pipeline_model_parallel",
    "dp": "data_parallel",
    "cp": "context_parallel",
    "ep": "expert_model_parallel",
}


class MegatronAdapter(Adapter):
    """Reads the parallel axes and the layers' numbers.

    Megatron's steps are plain calls of the model, whose arguments hold the token ids and the packed bounds.
    """

    def parallel(self, model: Any) -> Mapping[str, tuple[int, int]] | None:
        state = sys.modules.get("megatron.core.parallel_state")
        if state is None or not state.model_parallel_is_initialized():
            return None
        return {
            axis: (getattr(state, f"get_{name}_rank")(), getattr(state, f"get_{name}_world_size")())
            for axis, name in _AXES.items()
        }

    def layer_number(self, layer: Any) -> int | None:
        is_megatrons = any(base.__module__.startswith("megatron.") for base in type(layer).__mro__)
        number = vars(layer).get("layer_number") if is_megatrons else None
        return number - 1 if isinstance(number, int) else None
