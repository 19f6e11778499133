"""The limits of dtypes that numpy lacks."""

import pytest
import torch

from dumpd.store.format.dtypes import epsilon


@pytest.mark.parametrize("name", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_epsilon_is_torchs(name):
    assert epsilon(name) == torch.finfo(getattr(torch, name)).eps
