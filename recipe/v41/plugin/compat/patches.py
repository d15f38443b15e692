"""Every change that v41 makes to vLLM while it runs. Each says when it can go."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.distributed.device_communicators import shm_broadcast
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats

from v41.plugin.compat.border import patch

_CPU_NAP_SECONDS = 0.002  # a step on a CPU takes a hundred milliseconds
_GPU_NAP_SECONDS = 1e-4


def nap_instead_of_spinning(on_gpus: bool) -> None:
    """vLLM's processes spin while they wait for each other. A model on the CPU, or a small host, needs those cores.

    Can go when vLLM has a setting for how long the readers of its queues spin.
    """
    patch(shm_broadcast, "sched_yield", partial(time.sleep, _GPU_NAP_SECONDS if on_gpus else _CPU_NAP_SECONDS))


def patch_figures(prometheus: PrometheusStatLogger, count_requests: Callable[[], int]) -> None:
    """Can go when vLLM counts a request from its arrival, and takes the sources of its own cache's hits."""

    def record(stats: SchedulerStats | None, *arguments: Any, engine_idx: int = 0, **options: Any) -> None:
        if stats is not None:
            cache = stats.prefix_cache_stats
            if from_disk := cache.hits_by_source.get(CacheHitSource.DISK):  # vLLM would count them as the device's
                labels = *prometheus.per_engine_labelvalues[engine_idx], CacheHitSource.DISK.value
                prometheus.counter_prompt_tokens_cached_by_source.labels(*labels).inc(from_disk)
                prometheus.counter_prefix_cache_hits[engine_idx].inc(from_disk)  # type: ignore[union-attr]
                cache = replace(cache, hits=cache.hits - from_disk)
            waiting = max(count_requests() - stats.num_running_reqs, 0)
            stats = replace(stats, prefix_cache_stats=cache, num_waiting_reqs=waiting, num_skipped_waiting_reqs=0)
        type(prometheus).record(prometheus, stats, *arguments, engine_idx=engine_idx, **options)  # type: ignore[misc]

    patch(prometheus, "record", record)
