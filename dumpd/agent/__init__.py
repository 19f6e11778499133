"""The part of dumpd that runs inside the model's process.

A tensor goes from `sources` through `session`, `ownership` and `staging` to `output`. `control` starts a capture,
`planning` works out what it keeps, and `runtime` holds what they all need of torch.
"""

# Every Python process under `dumpd run` reads this table. It holds paths, so that reading it imports no adapter.
BUILT_IN_ADAPTERS = {
    "vllm": "dumpd.engines.vllm:VllmAdapter",
    "sglang": "dumpd.engines.sglang:SglangAdapter",
    "megatron": "dumpd.engines.megatron:MegatronAdapter",
    "transformers": "dumpd.engines.transformers:TransformersAdapter",
    "torch": "dumpd.engines.pipelining:PipeliningAdapter",
}
