import pytest

from tests.plugin.server import textless
from tests.plugin.server.harness import fault_environment, plugin_environment, serving
from tests.plugin.server.shared_server import CHUNK, KEY, MAX_MODEL_LEN


@pytest.fixture(scope="session")
def without_text(tmp_path_factory):
    """The environment of a server whose log-probabilities lack their tokens' text."""
    return plugin_environment(tmp_path_factory.mktemp("plugin"), textless)


@pytest.fixture(scope="session")
def server(synth_dir, tmp_path_factory):
    """One server for all API tests: two ranks, a key, and a chunk that splits even a short chat.

    It starts cold, as tests look for the key in its processes' command lines and environments.
    """
    flags = ["--model", synth_dir, "--device", "cpu", "--tp", 2, "--chunk", CHUNK, "--max-model-len", MAX_MODEL_LEN]
    vllm_flags = ["--allowed-origins", '["http://localhost"]', "--fail-on-environ-validation"]
    env = fault_environment(tmp_path_factory.mktemp("faults"))
    with serving(*flags, "--no-thinking", "--", *vllm_flags, env=env, key=KEY, cold=True) as server:
        yield server
