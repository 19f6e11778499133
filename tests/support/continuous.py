"""Three requests that share the steps of transformers' continuous batching."""

PROMPTS = {"before": [9, 8, 7, 6, 5], "probe": [1, 2, 3, 4, 5, 6, 7], "after": [200, 201, 202]}


def generate_together(model, new_tokens, **options):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    generation = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=8, **options)
    manager = model.init_continuous_batching(generation, continuous_batching_config=batching)
    for name, tokens in PROMPTS.items():
        manager.add_request(tokens, request_id=name, max_new_tokens=new_tokens[name])
    manager.start()
    try:
        results = [manager.get_result(timeout=120) for _ in PROMPTS]
    finally:
        manager.stop(block=True)
    return {result.request_id: result.generated_tokens for result in results}
