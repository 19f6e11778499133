"""Settings for the families that the general rules cannot shrink, or whose defaults turn off what is special."""

OVERRIDES = {
    "gpt_neo": lambda depth: {"attention_types": [[["global", "local"], depth // 2]]},
    "mamba2": lambda depth: {"num_heads": 8},
}
