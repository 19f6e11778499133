"""The part of dumpd that runs inside the model's process."""

# Here, and as text, since every Python process under `dumpd run` reads it and must not import them.
BUILT_IN_ADAPTERS = {
    "vllm": "dumpd.engines.vllm:VllmAdapter",
    "sglang": "dumpd.engines.sglang:SglangAdapter",
    "megatron": "dumpd.engines.megatron:MegatronAdapter",
    "transformers": "dumpd.engines.transformers:TransformersAdapter",
    "torch": "dumpd.engines.pipelining:PipeliningAdapter",
}
