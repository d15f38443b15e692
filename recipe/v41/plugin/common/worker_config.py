"""What the workers and the scheduler need beyond vLLM's own config. It travels as vLLM's `additional_config`."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from v41.checkpoint.geometry import Geometry
from v41.checkpoint.watch import WatchedFile
from v41.engine.images import SharedTower
from v41.engine.plan.planner import Plan
from v41.engine.prefix.cache import PrefixCache
from v41.engine.prefix.disk import DiskOptions
from v41.memory.kv.pages import PoolPlan, map_pool


class CacheConfig(BaseModel):
    geometry: Geometry
    user_token: int | None  # it opens a user's message, so the first one ends the system prompt
    disk: DiskOptions | None


class VisionConfig(BaseModel):
    tower: SharedTower
    token: int  # the id of every image position


class WorkerConfig(BaseModel):
    model: Path | None  # as in `ServeSettings`
    draft: Literal["auto"] | Path | None = Field(union_mode="left_to_right")
    vision: VisionConfig | None = None
    dummy_engram: Path | None  # the table's stand-in, if the weights are to be made up
    device: Literal["cpu", "cuda"]
    plan: Plan  # the launcher's; the ranks fit it to their cards, and leave the result in the run folder
    pool: Path
    cache: CacheConfig | None
    model_files: list[WatchedFile]  # the drafter's too, as they were before any rank read them
    state_dir: Path
    state_is_writable: bool
    record_trace: Path | None
    run_folder: Path

    def open_prefix_cache(self, plan: PoolPlan) -> PrefixCache | None:
        if self.cache is None:
            return None
        return PrefixCache(
            self.cache.geometry, plan, map_pool(self.pool, plan).numpy(), self.cache.disk, self.plan.sequences
        )
