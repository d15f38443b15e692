import tempfile
from contextlib import contextmanager
from pathlib import Path

import anthropic
import pytest

from tests.plugin.agents.scripted_model import ScriptedModel, real_tokenizer, write_checkpoint_with_real_tokenizer
from tests.plugin.agents.scripted_runner import script_environment
from tests.plugin.agents.shared_server import CONTEXT, KEY, OTHER_NAME
from tests.plugin.server.harness import MODEL, TIMEOUT_SECONDS, serving
from tests.vision import PROJECTOR
from v41.plugin.compat.torch_shim import apply_torch_shim


@pytest.fixture(scope="session")
def model():
    return ScriptedModel(real_tokenizer())


@pytest.fixture(scope="session")
def real_tokenizer_dir(tmp_path_factory):
    return write_checkpoint_with_real_tokenizer(tmp_path_factory.mktemp("real-tokenizer"))


@pytest.fixture(scope="session")
def agent_server(model, real_tokenizer_dir):
    """Phase 3 with a key. It says what `model` is told to."""
    with scripted(model, real_tokenizer_dir) as server:
        yield server


@pytest.fixture
def claude(agent_server):
    options = {"max_retries": 0, "timeout": TIMEOUT_SECONDS}
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=agent_server.url, api_key=KEY, http_client=direct, **options) as client:
        yield client


@contextmanager
def scripted(model, checkpoint):
    flags = ["--model", checkpoint, "--device", "cpu", "--tp", 1, "--max-model-len", CONTEXT]
    flags += ["--mmproj", PROJECTOR]
    flags += ["--served-model-name", MODEL, "--served-model-name", OTHER_NAME]
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket
        socket_path = Path(folder, "script")
        env = script_environment(Path(folder), socket_path)
        with model.listening(socket_path), serving(*flags, env=env, key=KEY) as server:
            yield server


@pytest.fixture(scope="session")
def importable_vllm():
    """Tests import most of the plugin only after this: vLLM is slow, and needs the shim."""
    apply_torch_shim()
