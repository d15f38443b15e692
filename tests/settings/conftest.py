import os

import pynvml
import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("VLLM_") or name == "CUDA_VISIBLE_DEVICES":
            monkeypatch.delenv(name)


@pytest.fixture
def config(tmp_path):
    """Writes text or bytes to a config file and returns its path."""

    def write(content):
        path = tmp_path / "my config.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def driver(monkeypatch):
    """Stands in for NVML: `driver(4)` has the GPUs GPU-a0 to GPU-a3, and `driver(error=...)` fails to start."""

    def install(count=0, error=None):
        def start():
            if error is not None:
                raise pynvml.NVMLError(error)

        monkeypatch.setattr(pynvml, "nvmlInit", start)
        monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: count)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda handle: f"GPU-a{handle}-0000")

    return install
