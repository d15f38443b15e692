"""What a worker needs to know beyond vLLM's own config. It travels as vLLM's `additional_config`."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from v41.engine.plan import Plan


class WorkerConfig(BaseModel):
    model: Path
    device: Literal["cpu", "cuda"]
    plan: Plan
    state_dir: Path
    record_trace: Path | None
    run_folder: Path
