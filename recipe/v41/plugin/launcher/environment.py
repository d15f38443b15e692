"""The environment in which vLLM's processes start."""

from collections.abc import Mapping

from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.vllm_flags import PLUGIN_NAME
from v41.settings.serve import ServeSettings

_ONE_DAY_SECONDS = str(24 * 60 * 60)

_DEFAULTS = {
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # a spawned process imports everything again
    "VLLM_ENGINE_READY_TIMEOUT_S": _ONE_DAY_SECONDS,  # loading takes as long as the disk does
    "VLLM_MAX_STOP_STRINGS": "32",  # agent frameworks send more than vLLM's default of 4
    # Nothing leaves this machine: no usage reports, no hub, no probing for our own address.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_CPU_DEFAULTS = {
    # vLLM takes a step of five minutes for a hang. That suits a GPU, but a CPU can need longer for a chunk.
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": _ONE_DAY_SECONDS,
}
# OpenMP's spinning threads make a step several times slower once the cores are shared.
_YIELDING_DEFAULTS = {"OMP_WAIT_POLICY": "PASSIVE"}
_WITHHELD = (
    "VLLM_API_KEY",  # the API server gets the key on its standard input, and no other process needs it
    "VLLM_TARGET_DEVICE",  # "cpu" would bypass our platform
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH",  # a dead worker must end the server
)
# The resource tracker's job is to free a killed process's shared memory. It need not complain about that.
_TRACKER_WARNINGS_OFF = "ignore:resource_tracker:UserWarning"


def server_environment(settings: ServeSettings, folder: RunFolder, inherited: Mapping[str, str]) -> dict[str, str]:
    on_cpu = settings.device == "cpu"
    return {
        **_DEFAULTS,
        # Its log then takes our format, unless the user has a logging config of their own.
        **({} if inherited.get("VLLM_LOGGING_CONFIG_PATH") else {"VLLM_CONFIGURE_LOGGING": "0"}),
        **(_CPU_DEFAULTS if on_cpu else {}),
        **(_YIELDING_DEFAULTS if on_cpu or not settings.switches.spin_waits else {}),
        **{name: value for name, value in inherited.items() if name not in _WITHHELD},
        **({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}),  # or vLLM may find a driver and refuse to fork
        **settings.switches.to_environ(),
        "VLLM_PLUGINS": _with_item(inherited.get("VLLM_PLUGINS"), PLUGIN_NAME),
        "PYTHONWARNINGS": _with_item(inherited.get("PYTHONWARNINGS"), _TRACKER_WARNINGS_OFF),
        "PROMETHEUS_MULTIPROC_DIR": str(folder.metrics),  # lets /metrics show the workers' counters
        "TMPDIR": str(folder.path),
    }


def _with_item(items: str | None, item: str) -> str:
    return f"{items},{item}" if items else item
