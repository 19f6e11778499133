"""The real `transformers serve`."""

import pytest
import torch

from tests.support.captures import compared, recorded
from tests.support.processes import new_job, wait_until
from tests.support.served_models import complete, load_model, other_users, save_model, tokens_of
from tests.support.transformers_server import transformers_server

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

BATCHING = ["--continuous-batching", "--cb-num-blocks", "32", "--cb-max-batch-tokens", "16"]


@pytest.mark.parametrize("flags", [BATCHING, []], ids=["continuous batching", "generate"])
def test_one_request_among_others_is_captured_alone_and_matches_a_plain_pass(controller, tmp_path, flags):
    model, job, prompt = save_model(tmp_path / "model", "llama"), new_job(), list(range(10, 31))
    with transformers_server(tmp_path, controller, job, model, flags) as url:
        assert controller.job(job).ranks[0].step == 0, "warming up is no step"
        assert controller.client.diagnose(job=job).jobs[0].findings == []
        expected = complete(url, model, prompt, 4)
        with other_users(url, model) as answers, controller.client.capture(job=job, request_id="probe"):
            assert complete(url, model, prompt, 4, "probe") == expected
            count = len(answers)
            wait_until(lambda: len(answers) > count)
        assert controller.client.diagnose(job=job).jobs[0].findings == []
        capture, warnings = controller.finished(job), controller.job(job).warnings

    assert (capture.problems, warnings, tokens_of(capture)) == ([], [], prompt + expected[:-1])
    assert len({tuple(answer) for answer in answers}) <= 2
    report = compared(recorded(tmp_path, load_model(model), torch.tensor([tokens_of(capture)])), capture)
    assert (report.verdict, report.problems) == ("match", [])
