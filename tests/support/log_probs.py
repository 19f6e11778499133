"""Works out a report's `outputs` from the logits themselves, with torch in float64."""

import pytest
import torch


def expected_outputs(baseline, target, next_ids):
    """Both sides have a row for each token. A next id of -1 is unknown."""
    left, right, next_ids = (
        baseline.double().log_softmax(-1),
        target.double().log_softmax(-1),
        torch.as_tensor(next_ids),
    )
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=each) for each in (left, right)))
    gaps = (right - left)[next_ids >= 0].gather(1, next_ids[next_ids >= 0, None]).abs()
    return {
        "tokens": len(kl),
        "next_tokens": len(gaps),
        "logprob_max_abs": gaps.max().item() if len(gaps) else None,
        "logprob_mean_abs": gaps.mean().item() if len(gaps) else None,
        "kl_mean": kl.mean().item(),
        "kl_max": kl.max().item(),
        "top1_changed": (left.argmax(-1) != right.argmax(-1)).sum().item(),
    }


def assert_outputs(report, baseline, target, next_ids, rel=1e-4):
    expected = expected_outputs(baseline, target, next_ids)
    assert expected["kl_max"] > 0
    found = {key: getattr(report.outputs, key) for key in expected}
    close = {key: value and pytest.approx(value, rel=rel, abs=1e-15) for key, value in expected.items()}
    assert found == close, (found, expected)
