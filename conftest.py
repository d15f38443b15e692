"""Rules for the whole test run: where it caches, and which marked tests it leaves out."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--install", action="store_true", help="also run the tests marked `install` (minutes, 8 GB each)")


def pytest_configure(config):
    if not os.environ.get("V41_CACHE_DIR"):
        os.environ["V41_CACHE_DIR"] = str(config.rootpath / ".cache")


def pytest_runtest_setup(item):
    if item.get_closest_marker("install") and not item.config.getoption("--install"):
        pytest.skip("slow; pass --install to run it")
    if item.get_closest_marker("gpu"):
        import torch  # Here, so that a run without such tests does not wait for it.

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
