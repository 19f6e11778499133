import pytest
import torch

from dumpd.agent.sources.cuda_graphs.notes import records


@pytest.fixture(autouse=True)
def _no_gradients_or_earlier_graphs():
    records.clear()
    with torch.no_grad():
        yield
