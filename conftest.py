"""Rules for the whole test run: where it caches, which marked tests it leaves out, and how workers share the rest."""

import gc
import os

import pytest

SLOWEST_FIRST = (
    *("tests/plugin/server/test_conformance.py", "tests/plugin/server/", "tests/plugin/agents/"),
    *("tests/ops/test_kernels.py", "tests/pocket/", "tests/ops/toolchain/", "tests/memory/", "tests/model/"),
    *("tests/engine/", "tests/checks/validate/", "tests/fuzz/", "tests/packaging/"),
)
"""A parallel run starts with these, so that it does not end with one worker alone on a long group."""


def pytest_addoption(parser):
    parser.addoption("--install", action="store_true", help="also run the tests marked `install` (minutes, 8 GB each)")
    parser.addoption("--soak", action="store_true", help="also run the tests marked `soak` (many minutes)")


def pytest_configure(config):
    config.addinivalue_line("markers", "soak: a long load, or a slow repeat of another test; runs only with --soak")
    if not os.environ.get("V41_CACHE_DIR"):
        os.environ["V41_CACHE_DIR"] = str(config.rootpath / ".cache")
    if config.getoption("numprocesses"):  # the workers inherit this, and between them already use every core
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import stays to the end, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Puts each test in a group, which one worker runs whole, so that what its tests share is made once."""
    if not hasattr(config, "workerinput"):
        return
    servers = {item.path: name for item in items for name in item.fixturenames if name.split("_")[-1] == "server"}
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            group = "gpu" if item.get_closest_marker("gpu") else servers.get(item.path, str(item.path))
            item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in SLOWEST_FIRST])


def pytest_runtest_setup(item):
    for name in ("install", "soak"):
        if item.get_closest_marker(name) and not item.config.getoption(f"--{name}"):
            pytest.skip(f"slow; pass --{name} to run it")
    if item.get_closest_marker("gpu"):
        import torch  # Here, so that a run without such tests does not wait for it.

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
