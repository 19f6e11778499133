"""Says where the values of vLLM's layers lie in compiled code."""

from typing import Any

from dumpd.agent.runtime.engine_modules import OpaqueOperator, Product


def runs_as(module: Any) -> str | None:
    """Names the class of vLLM's whose `forward` the module has. A subclass with its own may compute anything."""
    forward = type(module).forward
    is_vllms = getattr(forward, "__module__", "").startswith("vllm.")
    return getattr(forward, "__qualname__", "").removesuffix(".forward") if is_vllms else None


def product_of(layer: Any) -> Product | None:
    kind = runs_as(layer)
    if kind in ("MoERunner", "TransformersMoERunner"):  # On a CPU it is no operator, and only its kernel can be seen.
        return Product(shows_input=False, shows_output=False, holder=layer.routed_experts)
    if kind not in ("ReplicatedLinear", "ColumnParallelLinear", "RowParallelLinear"):
        return None
    if type(layer.quant_method).__name__ != "UnquantizedLinearMethod":  # Its product may be scaled afterwards.
        return Product(shows_input=False, shows_output=False)
    is_split = kind != "ReplicatedLinear" and layer.tp_size > 1
    by_rows = is_split and kind == "RowParallelLinear"
    return Product(
        shows_input=not by_rows or layer.input_is_parallel,
        shows_output=by_rows or not (is_split and layer.gather_output),
        is_summed=by_rows and layer.reduce_results,
        adds_bias=not (layer.skip_bias_add or (by_rows and layer.tp_rank > 0)),
        returns_tuple=layer.return_bias,
    )


def operator_of(layer: Any) -> OpaqueOperator | None:
    match runs_as(layer):
        case "Attention":
            return OpaqueOperator(layer.impl, "forward", _attention_inputs, _attention_output)
        case "MLAAttention":
            return OpaqueOperator(layer, "forward_impl", _latent_inputs, _attention_output)
        case "MoERunner":
            return _experts(layer)
        case "TransformersMoERunner":
            return _transformers_experts(layer)
    return None


def _attention_inputs(layer: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> dict[int, Any]:
    """The module is given each token's heads side by side. With an 8-bit cache it may have quantized the queries."""
    query = query if query.element_size() > 1 else options.get("unquantized_query")
    return {place: each.flatten(1) for place, each in enumerate((query, key, value)) if each is not None}


def _latent_inputs(query: Any, latent: Any, rotary_key: Any, *_: Any, **__: Any) -> dict[int, Any]:
    return {0: query, 1: latent, 2: rotary_key}


def _attention_output(*_: Any, output: Any, output_scale: Any = None, **__: Any) -> Any:
    """With a scale, the kernel has quantized the output for the next product."""
    return output.flatten(1) if output_scale is None else None


def _experts(runner: Any) -> OpaqueOperator:
    """The compiled code around the operator may pad or project the input, and scales, adds and sums the results."""
    config = runner.moe_config
    is_plain = runner.routed_input_transform is None and runner.routed_output_transform is None
    is_plain &= config.hidden_dim == config.hidden_dim_unpadded and type(runner.router).__name__ != "ZeroExpertRouter"
    is_left_partial = config.is_sequence_parallel or config.skip_final_all_reduce or runner._fused_output_is_reduced
    is_summed = max(config.tp_size, config.ep_size) > 1 and not is_left_partial

    def inputs(hidden_states: Any, router_logits: Any, *_: Any) -> dict[int, Any]:
        return {0: hidden_states, 1: router_logits} if is_plain else {}

    def output(result: Any, *_: Any) -> Any:
        routed = result[1] if isinstance(result, tuple) else result
        is_whole = is_summed or (routed is result and runner.routed_scaling_factor == 1)
        return routed if is_plain and is_whole and hasattr(routed, "data_ptr") else None

    return OpaqueOperator(runner, "_forward_impl", inputs, output, is_summed, _inside(runner))


def _transformers_experts(runner: Any) -> OpaqueOperator:
    def inputs(hidden_states: Any, weights: Any) -> dict[int, Any]:
        return {0: hidden_states, 1: runner._moe_state.topk_ids, 2: weights}

    return OpaqueOperator(runner, "_forward_super", inputs, lambda result, *_: result, modules=_inside(runner))


def _inside(runner: Any) -> list[Any]:
    """The router's linear and the shared experts, where the runner calls them itself."""
    shared = getattr(runner._shared_experts, "_layer", None)
    return [each for part in (runner.gate, shared) if part is not None for each in part.modules()]
