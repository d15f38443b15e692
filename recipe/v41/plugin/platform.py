"""The platform: puts our worker and scheduler in place of vLLM's, and keeps vLLM's kernels out."""

from typing import TYPE_CHECKING, ClassVar

from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.inputs import EngineInput
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams


class V41Platform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "v41"
    device_type = "cpu"  # on GPUs too, so that only the workers open CUDA
    _vocab_size: ClassVar[int]  # kept for `validate_request`, which is given no config

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing: vLLM's kernels need CUDA 13 and a newer card than Volta."""

    @classmethod
    def import_ir_kernels(cls) -> None:
        """Imports nothing, for the same reason as `import_kernels`."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Does nothing: vLLM holds no KV blocks for us."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        vllm_config.parallel_config.worker_cls = "v41.plugin.core.worker.Worker"
        if vllm_config.parallel_config.world_size > 1:
            vllm_config.parallel_config.distributed_executor_backend = "v41.plugin.core.step_output.Executor"
        vllm_config.parallel_config.numa_bind = False  # it would ask us about GPUs; the worker binds itself
        vllm_config.scheduler_config.scheduler_cls = "v41.plugin.core.scheduler.Scheduler"
        vllm_config.cache_config.enable_prefix_caching = False
        vllm_config.cache_config.enable_extensible_kv_cache = False
        cls._vocab_size = vllm_config.model_config.get_vocab_size()

    @classmethod
    def validate_request(cls, processed_inputs: "EngineInput", params: "SamplingParams | PoolingParams") -> None:
        # Late, because vLLM loads the platform while it imports the modules that this one needs.
        from v41.plugin.core.sampling_fields import check_request

        check_request(processed_inputs, params, cls._vocab_size)
