"""The entry points that vLLM calls in each of its processes. It is half imported then, so imports here are late."""

import os

from v41.plugin.common.vllm_flags import ARCHITECTURE, PLUGIN_NAME, SPECULATIVE_METHOD
from v41.settings.switches import env_readers, variable_name


def register_platform() -> str | None:
    """Declare our switches and, if VLLM_PLUGINS names us, take over. Any other use of vLLM here is left alone."""
    from vllm import envs

    envs.environment_variables.update(env_readers())
    return "v41.plugin.platform.V41Platform" if PLUGIN_NAME in (envs.VLLM_PLUGINS or ()) else None


def register_model() -> None:
    from vllm import envs
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    from v41.plugin.compat.patches import nap_instead_of_spinning
    from v41.plugin.compat.stubs import DsparkConfig, ModelStub

    # The class, not its name: vLLM would inspect a name in a new interpreter, which lacks the torch shim.
    ModelRegistry.register_model(ARCHITECTURE, ModelStub)
    register_speculative_method(SPECULATIVE_METHOD, DsparkConfig)
    if PLUGIN_NAME in (envs.VLLM_PLUGINS or ()):
        on_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") != ""  # --device cpu hides them all
        if not (on_gpus and env_readers()[variable_name("spin_waits")]()):
            nap_instead_of_spinning(on_gpus)
