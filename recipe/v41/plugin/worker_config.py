"""What a worker needs to know beyond vLLM's own config. It travels as vLLM's `additional_config`."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel


class WorkerConfig(BaseModel):
    model: Path
    device: Literal["cpu", "cuda"]
    chunk: int
    run_folder: Path
