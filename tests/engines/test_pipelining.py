"""torch's own pipelines, on two gloo ranks."""

import pytest
import torch
from torch.nn import functional

import dumpd
from tests.support.captures import compared
from tests.support.gloo_jobs import Replica
from tests.support.pipelines import BATCH, Layers, run_pipeline

pytestmark = pytest.mark.models


@pytest.mark.parametrize("trains", [False, True])
def test_the_pass_that_infers_shapes_is_no_step(controller, tmp_path, trains):
    replica = Replica(controller, tmp_path, size=2)
    try:
        assert replica.run(run_pipeline, folder=tmp_path / "stages", trains=trains) == [None, None]
    finally:
        replica.kill()
    with torch.set_grad_enabled(trains), dumpd.record(tmp_path / "whole", model := Layers(range(4)), grads=trains):
        for part in BATCH.chunk(2):
            result = model(part)
            if trains:
                functional.mse_loss(result, torch.ones_like(result)).backward()

    stages = dumpd.load(tmp_path / "stages")
    report = compared(dumpd.load(tmp_path / "whole"), stages)
    assert (stages.steps, report.verdict, report.problems) == (2, "match", [])
