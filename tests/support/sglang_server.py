"""Runs SGLang's own server on a CPU. Spawned workers import this file again, and so get the same mocks."""

import multiprocessing
import os
import sys
from unittest.mock import MagicMock

from tests.support.sglang_runner import mock_missing_packages

mock_missing_packages()
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock()  # It needs torchvision.

if __name__ == "__main__":
    import runpy

    if os.environ.get("FORK_WORKERS"):  # SGLang spawns them, and each then imports it all again.
        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *_, **__: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
