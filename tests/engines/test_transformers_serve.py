"""The real `transformers serve`, unmodified."""

import sys
from pathlib import Path

import pytest
import torch

from tests.support.captures import compared, recorded
from tests.support.processes import new_job, wait_until
from tests.support.programs import Program, free_port
from tests.support.served_models import complete, load_model, other_users, save_model, tokens_of

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

BATCHING = ["--continuous-batching", "--cb-num-blocks", "32", "--cb-max-batch-tokens", "16"]


@pytest.mark.parametrize("flags", [BATCHING, []], ids=["continuous batching", "generate"])
def test_one_request_among_others_is_captured_alone_and_matches_a_plain_pass(controller, tmp_path, flags):
    model, port, job, prompt = save_model(tmp_path / "model", "llama"), free_port(), new_job(), list(range(10, 31))
    url, place = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", port]
    command = [Path(sys.executable).with_name("transformers"), "serve", model, *place, "--device", "cpu", *flags]
    with Program([*command, "--dtype", "float32"], controller, job, log=tmp_path / "log", HF_HUB_OFFLINE="1") as server:
        server.wait_for_http(f"{url}/health")
        wait_until(lambda: controller.live_ranks(job) == 1)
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
